"""Just before step 1: check, rehearse, put everything back, and set the guard."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import traceback
from dataclasses import replace
from typing import Any, Callable, Iterator, NoReturn

import torch

from .. import ranks
from ..check.before import Checker
from ..patches import replaced
from ..plan import allocator
from ..plan.meters import plain_optimizer, trained_weights
from ..plan.rehearsal import Rehearsal
from ..plan.switches import Switches
from ..protocol import Attached, Check, Failed, Fault, Guard, Hooks, Reached, Rehearse, RunBatches, Train, Unguarded
from ..redo import oom
from ..redo.snapshot import Snapshot
from ..step.pieces import Origins
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import BrokenData, Source
from .channel import Channel
from .evaluation import EvaluationGuard
from .reporter import Reporter
from .training import TrainingGuard

_DEPTH = 5  # from the trainer to the numbers inside its metrics


class Start:
    def __init__(
        self, adapter: TrainerAdapter, channel: Channel, hooks: Hooks, training: int, undo: contextlib.ExitStack
    ) -> None:
        """`undo` is closed when the training ends. The rehearsal and its findings are for a script's first one."""
        self._adapter, self._trainer, self._channel, self._hooks = adapter, adapter.trainer, channel, hooks
        self._training, self._undo = training, undo
        self._check: Check | None = None
        self._survives_oom = not ranks.are_several()
        self._rehearsal: Rehearsal | None = None

    def prepare(self, begin_callbacks: Callable[[], object]) -> None:
        hooks, why_irreversible = self._hooks, self._adapter.why_irreversible()
        guard, config = hooks.guard, hooks.rehearse if self._training == 1 else None
        if guard and self._training != guard.training:
            guard = replace(guard, check=None, budget=None)
        self._check = guard.check if guard else None
        why_unchecked = why_irreversible or (None if guard or hooks.is_trial else "the run has no guard in its step")
        if self._check is None and why_unchecked:  # a rehearsal may still measure it
            self._check = self._by_rule(why_unchecked)
        if config and not (config.only_in_place and why_irreversible):
            guard = self._rehearse(config, why_irreversible, begin_callbacks)
        elif self._check is None:
            self._make_check()
        if guard is not None:
            self._set_guard(guard, self._check or self._by_rule("the rehearsal failed"))

    def _rehearse(self, config: Rehearse, why_irreversible: str | None, begin_callbacks: Callable[[], object]) -> Guard:
        """Returns only if the training is to follow in this launch."""
        self._channel.send(Attached(self._trainer.args.world_size))
        is_turned = False
        with contextlib.ExitStack() as rehearsing:
            snapshot = None
            try:
                if self._hooks.is_trial:
                    begin_callbacks()  # one that objects to a trial's arguments may well accept the real run's
                snapshot = None if why_irreversible else rehearsing.enter_context(self._undone())
                is_turned = config.turns_allocator and allocator.turn(self._trainer, on=True)
                self._rehearsal = Rehearsal(self._adapter, config, self._hooks.gpus, self._channel.progress)
                rehearsing.callback(self._rehearsal.close)
                self._make_check(self._rehearsal.rows)
                self._survives_oom &= snapshot is not None
                why_throwaway = "it is a trial" if self._hooks.is_trial else why_irreversible
                self._channel.send(self._rehearsal.survey(survives_oom=self._survives_oom, why_throwaway=why_throwaway))
            except Exception as error:
                self._report(error, None, None if ranks.are_several() else snapshot)
            while isinstance(request := self._channel.receive(), RunBatches):
                self._answer(request, snapshot)
        assert isinstance(request, Train)
        self._rehearsal = None
        try:
            self._adapter.apply(request.knobs)
            for name, tokens in request.guard.saves_above.items():
                self._adapter.savers.above[name] = tokens
            if is_turned and not request.knobs["expandable_segments"]:
                allocator.turn(self._trainer, on=False)
        except Exception:
            self._give_up()
        self._channel.send(Reached("training"))
        return request.guard

    def _answer(self, request: RunBatches, snapshot: Snapshot | None) -> None:
        assert self._rehearsal is not None
        try:
            alone = ranks.on_its_own(self._trainer) if self._survives_oom else contextlib.nullcontext()
            with alone, oom.on_the_host_too(self._trainer.args.device, request.limit):
                answer = self._rehearsal.run(request)
            self._channel.send(answer)
        except Exception as error:
            self._report(error, self._rehearsal.runner.stage, snapshot if self._survives_oom else None)

    def _report(self, caught: Exception, stage: str | None, snapshot: Snapshot | None) -> None:
        """With a snapshot, the launch goes on."""
        error = caught.__cause__ if isinstance(caught, BrokenData) and caught.__cause__ else caught
        if isinstance(caught, BrokenData) and self._meets_every_row():
            self._channel.send(Reached("broken data"))
            traceback.print_exception(type(error), error, error.__traceback__)
            raise SystemExit(1)
        text = oom.described(error)
        oom.described(caught)
        try:
            if snapshot is not None:
                self._put_back(snapshot)
                if self._rehearsal is not None:
                    self._rehearsal.start_anew()
                    snapshot = None if self._rehearsal.holds_a_failed_batch() else snapshot
        except Exception:
            snapshot = None
        self._channel.send(Failed(text, stage, survived=snapshot is not None))
        if snapshot is None:
            _wait_to_be_ended()

    def _meets_every_row(self) -> bool:
        """A broken row that the real run may never reach is no reason to withhold that run."""
        args, dataset, config = self._trainer.args, self._trainer.train_dataset, self._hooks.rehearse
        if not (self._hooks.is_trial and config and hasattr(dataset, "__len__")) or args.dataloader_drop_last:
            return False
        steps = config.max_steps if args.max_steps in (-1, config.trial_steps) else args.max_steps
        return bool(steps * self._adapter.effective_batch >= len(dataset) if steps else args.num_train_epochs >= 1)

    def _make_check(self, source: Source | None = None) -> None:
        adapter = self._adapter
        if adapter.is_fsdp:
            self._check, self._survives_oom = self._by_rule("FSDP keeps its gradients to itself"), False
            return
        checker = Checker(adapter, self._channel.progress)
        with contextlib.nullcontext() if adapter.why_irreversible() else self._undone():
            found = checker.check(source)
        if checker.fault:
            self._channel.send(Fault("check", checker.fault))
        self._survives_oom = not any(ranks.from_all(checker.has_collectives))
        self._check = self._told(found)

    def _by_rule(self, reason: str) -> Check:
        return self._told(self._adapter.by_rule(reason))

    def _told(self, check: Check) -> Check:
        reweighs = check.weighting != "scaled" and self._adapter.has_a_short_step()
        why = self._adapter.why_flags_differ()
        check = replace(check, why_flags_differ=why, reweighs_last_step=reweighs, training=self._training)
        check = replace(check, vision_names=self._adapter.vision_names())
        self._channel.send(check)
        return check

    @contextlib.contextmanager
    def _undone(self) -> Iterator[Snapshot]:
        """No callback hears of what happens inside, and nothing of it stays."""
        trainer = self._trainer
        script = vars(sys.modules["__main__"])  # its globals may hold a counter, or a generator of random numbers
        roots = [trainer, self._adapter, plain_optimizer(trainer), *trainer.model.modules()]
        with replaced(trainer.callback_handler, callbacks=[]):
            snapshot = Snapshot([*roots, script], _DEPTH, trained_weights(trainer))
            try:
                yield snapshot
            finally:
                try:
                    self._put_back(snapshot)
                except Exception:
                    if not self._hooks.is_trial:  # of which nothing is kept
                        self._give_up()

    def _put_back(self, snapshot: Snapshot) -> None:
        self._trainer.model.zero_grad()
        snapshot.restore()
        oom.release()
        for card in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.max_memory_reserved(card):  # trainers log their peak
                torch.cuda.reset_peak_memory_stats(card)

    def _give_up(self) -> NoReturn:
        """No step may be taken from here. The supervisor starts the command again, and leaves out the probe."""
        self._channel.send(Fault("probe", traceback.format_exc()))
        self._channel.send(Reached("no way back"))
        _wait_to_be_ended()

    def _set_guard(self, guard: Guard, check: Check) -> None:
        """On all ranks or on none, since it changes when they talk."""
        adapter, trainer = self._adapter, self._trainer
        reason = adapter.why_unguarded()
        if reason or (check.in_lockstep and not guard.budget):
            self._channel.send(Unguarded(reason or "DeepSpeed or its loss has the ranks talk within a step"))
            return
        reporter = Reporter(self._channel, trainer, self._training)
        wrappers: dict[str, Callable[..., Any]] = {}
        with reporter.own_work():
            origins = Origins()
            self._undo.callback(origins.close)
            switches = Switches(adapter, guard, check)
            training = TrainingGuard(adapter, guard, check, origins, reporter, switches)
            wrappers = {"get_batch_samples": training.fetch, "training_step": training.step}
            if not check.in_lockstep:
                weighting = check.weighting if guard.may_split_evaluation else None
                wrappers["prediction_step"] = EvaluationGuard(adapter, weighting, origins, reporter, switches).step
        if all(ranks.from_all(reporter.is_sound)):
            self._undo.enter_context(
                replaced(trainer, **{n: _around(getattr(trainer, n), w) for n, w in wrappers.items()})
            )


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(functools.partial(wrapper, original))


def _wait_to_be_ended() -> NoReturn:
    while True:  # exiting would only make the other ranks fail too, and bury the cause
        time.sleep(60)
