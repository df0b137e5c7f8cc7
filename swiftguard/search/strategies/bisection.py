"""The search on pass or fail alone: short trials for an early OOM, the real run itself for a late one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from swiftguard.core import SHORT_TRIAL_STEPS, Mode, Outcome, Phase, Status, Trial, Verdict
from swiftguard.runtime.shared.knobs import DATA_KNOBS, KNOBS, SAVERS, Saves, Settings
from swiftguard.search import vllm
from swiftguard.search.candidates import SWITCHES, Found
from swiftguard.search.history import STATIC_PHASES, History, may_cure
from swiftguard.search.strategies.rehearsal import Rehearsal

_DATA_STEP = 2**0.25  # neighbouring limits differ by a fifth, which five trials resolve over a 64-fold range
_FEW_TRIALS = 5  # with fewer left, a setup yields to a later one that saves all that it does
_UNKNOWN_PIXELS = 16_384 * 28 * 28
_UNKNOWN_LENGTH = 32_768
_TRAINING_PHASES = (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD)
_AFTER_THE_SHARE = frozenset([*KNOBS][[*KNOBS].index("vllm_memory") + 1 :])


def bisect(history: History, base: Settings) -> Trial | Verdict:
    policy = history.policy
    if history.trials_are_useless and not policy.train:
        return Verdict(Status.FAILED, history.original, failure=history.outcomes[-1].failure)
    if policy.train and not history.is_ruled_out(base):
        return Trial(Mode.REAL, base, "as typed")
    is_real = policy.train and (history.trials_are_useless or _failed_late(history))
    bisection = Bisection(history, base, Mode.REAL if is_real else Mode.SHORT)
    found = bisection.lossless()
    if found is None and history.can_rehearse and _data_may_help(history, base):
        return Rehearsal(history).plan()  # only the probe can count what a lower cap loses, and find the least loss
    found = found or bisection.lossy()
    if not isinstance(found, Settings):
        return found or (Rehearsal(history).no_fit() if history.can_rehearse else history.giving_up(Status.NO_FIT))
    passed, loss = history.passes(found)[Mode.SHORT], history.loss_of(found)
    return Verdict(Status.FITS, found, "first-steps", passed.peak, passed.limit, loss=loss)


def _data_may_help(history: History, base: Settings) -> bool:
    floors: dict[str, Any] = dict.fromkeys(DATA_KNOBS, 1)
    least_data = replace(history.candidates.leanest(base), **floors)
    return any(map(history.candidates.allows, DATA_KNOBS)) and not history.known_to_oom(least_data)


class Bisection:
    def __init__(self, history: History, base: Settings, mode: Mode) -> None:
        self._history = history
        self._candidates = replace(history.candidates, frozen=history.candidates.frozen | _uncalled_for(history, base))
        self._mode = mode
        self._may_refine = history.trials_left > 0
        self._evaluation_is_suspect = any(failure.phase in (None, Phase.EVAL) for _, failure in history.ooms)
        self._base = base if base.expandable_segments else base.with_allocator_of(history.baseline)

    def lossless(self) -> Found:
        setups = self._candidates.setups(self._base)
        if self._base.has("vllm_memory"):
            earlier = [setup for setup in setups if _AFTER_THE_SHARE.isdisjoint(setup.changes_from(self._base))]
            setups = list(dict.fromkeys([*earlier, *map(self._with_a_share, setups)]))
        for setup in setups:
            found = self._settle(setup)
            short_of_trials = self._history.trials_left < _FEW_TRIALS and setup != self._base
            yields = short_of_trials and _is_outdone(setup, setups) and not self._passed(self._leanest(setup))
            if found is not None and not (isinstance(found, Trial) and yields):
                return found
        return None

    def _with_a_share(self, setup: Settings, phases: Iterable[Phase | None] = (None, *Phase)) -> Settings:
        """vLLM's share, if that is ruled out, goes to the middle of those that are neither too small nor too large."""
        if not (setup.has("vllm_memory") and self._candidates.allows("vllm_memory")):
            return setup

        def is_open(settings: Settings) -> bool:
            lean = self._leanest(settings)
            return not (self._history.known_to_oom(lean, phases) or self._history.failed_otherwise(lean))

        left = [] if is_open(setup) else list(filter(is_open, (replace(setup, vllm_memory=s) for s in vllm.SHARES)))
        return left[len(left) // 2] if left else setup

    def lossy(self) -> Found:
        shardings = [self._with_a_share(s, STATIC_PHASES) for s in self._candidates.shardings(self._base)]
        shardings = [s for s in shardings if not self._fails_at_any_size(s)]
        if not shardings:
            return None
        # Sharding did not suffice alone, so it is used only if the data knobs do not either.
        for sharding in dict.fromkeys([shardings[0], shardings[-1], *shardings]):
            lean = self._leanest(sharding)
            pixels = [replace(lean, max_pixels=cap) for cap in self._pixel_caps()]
            lowest = pixels[-1] if pixels else lean
            for chain in (pixels, [replace(lowest, max_length=length) for length in self._lengths()]):
                found = self._search(chain, from_the_end=self._mode is Mode.SHORT)
                if isinstance(found, Settings):
                    return self._settle(sharding.with_values_of(found, DATA_KNOBS)) or found
                if found is not None:
                    return found
        return None

    def _settle(self, base: Settings) -> Found:
        """The best settings that differ from `base` in micro-batch, switches and eval batch only."""
        start = self._with_eval_batch(base)
        chains = self._candidates.chains(start)
        if self._history.trials_left < _FEW_TRIALS:  # too few to try the savers one by one
            chains = [
                c for c in chains if c is chains[-1] or not self._adds_a_saver(c, base) or any(map(self._passed, c))
            ]
        chains.append([self._leanest(start)])  # for an OOM whose phase is unknown, and may be evaluation
        batch_is_suspect = any(f.phase not in (*STATIC_PHASES, Phase.EVAL) for _, f in self._history.ooms)
        if not base.is_modelled_like(self._base, Saves.BATCHES) and batch_is_suspect and self._mode is Mode.SHORT:
            found = self._search(chains[-1])
            if not isinstance(found, Settings):
                return found
        elif not self._history.is_ruled_out(start) and not self._training_is_too_large():
            chains.insert(0, [start])
        for needs_headroom in (True, False):
            for chain in chains:
                late_chain = any(name in SWITCHES for name in chain[0].changes_from(base)) and self._mode is Mode.SHORT
                found = self._search(chain, from_the_end=late_chain, needs_headroom=needs_headroom)
                if found is not None:
                    return found
        return None

    def _adds_a_saver(self, chain: Sequence[Settings], base: Settings) -> bool:
        return not chain[0].changes_from(base).keys().isdisjoint(SAVERS)

    def _training_is_too_large(self) -> bool:
        """An OOM that gives no sizes rules out no allocator, but is more often what it seems."""
        training = (failure for _, failure in self._history.ooms if failure.phase in _TRAINING_PHASES)
        has_no_sizes = any(failure.reserved_unused is None for failure in training)
        return has_no_sizes or self._history.known_to_oom(self._base, _TRAINING_PHASES)

    def _with_eval_batch(self, base: Settings) -> Settings:
        """Evaluation is bisected alongside training, in the same trials."""
        sizes = [replace(base, eval_batch_size=size) for size in self._candidates.eval_batch_sizes(base)]
        open_sizes = [settings for settings in sizes if not self._history.known_to_oom(settings, [Phase.EVAL])]
        if len(open_sizes) in (0, len(sizes)):
            return next(iter(open_sizes), sizes[-1])
        proven = {o.trial.settings.eval_batch_size for o in self._history.valid if o.passed and o.trial.evaluate}
        best = next((n for n, settings in enumerate(open_sizes) if settings.eval_batch_size in proven), None)
        if best is None:
            return open_sizes[(len(open_sizes) - 1) // 2]
        return open_sizes[best // 2 if self._may_refine else best]

    def _search(self, chain: Sequence[Settings], *, from_the_end: bool = False, needs_headroom: bool = False) -> Found:
        """The first settings of `chain` that pass, given that memory falls along it."""
        chain = [s for s in chain if not self._history.is_ruled_out(s)]
        chain = [s for s in chain[:-1] if not self._too_large(s)] + chain[-1:]
        tight = [n for n, settings in enumerate(chain) if self._is_tight(settings)]
        if needs_headroom and tight:
            chain = chain[tight[-1] + 1 :]
        elif tight and self._passed(chain[-1]) and not from_the_end:
            return chain[-1]  # nothing has headroom, so take what has the most
        if not chain:
            return None
        best = next((n for n, settings in enumerate(chain) if self._passed(settings)), None)
        if best is None:
            from_the_end |= len(self._history.ooms) > 1 and self._mode is Mode.SHORT
            if needs_headroom and tight and not self._may_refine:
                return None
            return self._trial(chain[-1 if from_the_end else (len(chain) - 1) // 2])
        return self._trial(chain[(best - 1) // 2]) if best and self._may_refine else chain[best]

    def _trial(self, settings: Settings) -> Trial:
        history = self._history
        evaluate = self._evaluation_is_suspect or not history.policy.train
        failure = history.last_oom
        if failure is None:
            return Trial(self._mode, settings, "as typed", evaluate=evaluate)
        where = f" in the {failure.phase.value} phase" if failure.phase else ""
        passed = any(outcome.passed and outcome.trial.mode is Mode.SHORT for outcome in history.outcomes[-1:])
        reason = "narrowing down after a pass" if passed else f"after an OOM{where}"
        return Trial(self._mode, settings, reason, evaluate=evaluate)

    def _passed(self, settings: Settings) -> Outcome | None:
        return self._history.passed(settings, Mode.SHORT) if self._mode is Mode.SHORT else None

    def _is_tight(self, settings: Settings) -> bool:
        outcome = self._passed(settings)
        if outcome is None or not outcome.peak or not outcome.limit:
            return False
        if settings.vllm_sleep not in (None, "off"):  # the peak may be vLLM's share, which no batch adds to
            return False
        if replace(settings, eval_batch_size=self._base.eval_batch_size).trains_like(self._history.original):
            return False
        return outcome.peak > outcome.limit * (1 - self._history.policy.headroom)

    def _too_large(self, settings: Settings) -> bool:
        """Whether the size of a failed request rules these settings out, even if all memory shrank with the batch."""
        for outcome, failure in self._history.ooms:
            failed, limit = outcome.trial.settings, outcome.limit or failure.capacity
            is_split_alike = failed.rows_per_step == settings.rows_per_step
            comparable = is_split_alike and failed.with_batch(settings.batch_size).trains_like(settings)
            if comparable and limit and failure.requested and failure.phase in _TRAINING_PHASES:
                in_use = limit - (failure.free if failure.free is not None and limit == failure.capacity else limit)
                needed = in_use - (failure.reserved_unused or 0) + failure.requested
                if max(needed, failure.requested) * settings.batch_size / failed.batch_size > limit:
                    return True
        return False

    def _leanest(self, base: Settings) -> Settings:
        """Evaluation is left alone unless it may be to blame, and so is a switch where it broke a trial."""
        size = self._candidates.eval_batch_sizes(base)[-1 if self._evaluation_is_suspect else 0]
        plain, *switched = (replace(chain[-1], eval_batch_size=size) for chain in self._candidates.chains(base))
        return next((lean for lean in reversed(switched) if not self._history.failed_otherwise(lean)), plain)

    def _fails_at_any_size(self, sharding: Settings) -> bool:
        lean = self._leanest(sharding)
        return self._history.known_to_oom(lean, STATIC_PHASES) or self._history.failed_otherwise(lean)

    def _pixel_caps(self) -> list[int]:
        control = self._history.job.pixel_control
        if control is None:
            return []
        return _thinned(
            self._candidates.caps("max_pixels", self._base.max_pixels or control.default or _UNKNOWN_PIXELS)
        )

    def _lengths(self) -> list[int]:
        policy = self._history.policy
        if policy.max_data_loss < 1 or (policy.max_token_loss is not None and policy.max_token_loss < 1):
            return []  # pass or fail cannot count the rows lost, and a loss that cannot be counted exceeds the budget
        longest = self._base.max_length or self._history.job.model_max_length or _UNKNOWN_LENGTH
        return _thinned(self._candidates.caps("max_length", longest))


def _uncalled_for(history: History, base: Settings) -> set[str]:
    """The switches that cost a launch and can cure no OOM so far. Later setups would stack on them for nothing."""
    on = {name: base.switched_on(name) for name in SWITCHES if KNOBS[name].needs_restart}
    return {name for name in on if not any(may_cure(on[name], base, failure) for _, failure in history.ooms)}


def _is_outdone(setup: Settings, setups: Sequence[Settings]) -> bool:
    if setup == setups[-1]:
        return False
    may_sleep_instead = setup.vllm_sleep != setups[-1].vllm_sleep
    return may_sleep_instead or setup.zero in ((1, False), (2, True), (0, True))


def _thinned(values: range) -> list[int]:
    """A geometric selection that begins at the floor, largest first."""
    chosen: dict[int, None] = {}
    wanted = float(values.start)
    while (position := round((wanted - values.start) / values.step)) < len(values):
        chosen[values[position]] = None
        wanted *= _DATA_STEP
    return list(reversed(chosen))


def _failed_late(history: History) -> bool:
    """Whether the real run failed at a place that a short trial does not reach."""
    short_passes = {o.trial.settings for o in history.valid if o.passed and o.trial.mode in (Mode.SHORT, Mode.CONFIRM)}
    return any(
        (failure.step or 0) >= SHORT_TRIAL_STEPS
        or failure.phase is Phase.SAVE
        or outcome.checkpoint is not None
        or history.job.resume_from is not None
        or any(map(outcome.trial.settings.trains_like, short_passes))
        for outcome, failure in history.ooms
        if outcome.trial.mode is Mode.REAL
    )
