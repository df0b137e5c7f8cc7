"""A simulated device and trainer for the planner. It answers trials as the supervisor and the probe would."""

from collections import Counter
from dataclasses import dataclass, field, replace

from swiftguard.core import (
    GIB,
    MIB,
    SHORT_TRIAL_STEPS,
    Command,
    Failure,
    FrameControl,
    Job,
    Kind,
    MeasureRequest,
    Mode,
    Outcome,
    Phase,
    PixelControl,
    Trial,
)
from swiftguard.runtime.shared.cost import divisors
from swiftguard.runtime.shared.knobs import KNOBS, SAVERS, Saves, Settings, Tier
from swiftguard.runtime.shared.protocol import Check, Measure, Parts, Row, Split, Survey

PER_TOKEN = 28 * 28
QWEN = PixelControl("MAX_PIXELS", PER_TOKEN, PER_TOKEN, 16_384 * PER_TOKEN)
LAYERS = 28
RUNTIME = 500 * MIB
_MODELLED = ("checkpointing", "vision_checkpointing", "offload", "expandable_segments")
OTHER_SWITCHES = tuple(
    name
    for name, value in vars(Settings()).items()
    if (value is False or KNOBS[name].on) and name not in _MODELLED and not KNOBS[name].is_optional
)
FRAME = 256 * PER_TOKEN  # pixels, at the floor
FRAMES = FrameControl("FPS_MAX_FRAMES", 768, 1, 4)


def job_of(settings, *, ranks=1, offers=(), **facts):
    """Its framework has a binding for only those of OTHER_SWITCHES that it `offers`."""
    facts["fixed"] = {name: "no binding" for name in OTHER_SWITCHES if name not in offers} | facts.get("fixed", {})
    sharding = {"zero_stages": (0, 1, 2, 3), "offload_stages": (2, 3)} if ranks > 1 else {}
    job = Job(Command(("swift", "sft")), "ms-swift", settings, world_size=ranks, data_parallel=ranks, **sharding)
    needs_restart = facts.get("packing", False) or facts.get("truncation") == "split"
    swift = {"on_cuda": True, "truncation_flag": "truncation_strategy", "length_needs_restart": needs_restart}
    return replace(job, **swift | facts)


@dataclass
class World:
    job: Job
    lengths: list  # the text of each row, in the order of the run
    limit: int = 24 * GIB
    weights: int = 4 * GIB
    trained: int = 100 * MIB
    per_token: int = 2 * MIB
    per_logit: int = 1 * MIB
    per_pair: int = 0  # of tokens, for attention that is not fused
    images: dict | None = None  # row number to pixels
    videos: dict | None = None  # row number to frames
    eval_lengths: tuple = ()
    saves_every: int | None = None
    fragmentation: int = 0
    gives_sizes: bool = True  # in its OOM messages
    has_probe: bool = True
    survives_oom: bool = False  # in a rehearsal. With it comes a guard that can split
    hidden: int = 0  # memory that reads as resident, and that a batch uses up before it takes more
    drift: tuple = (0,)  # what each launch in turn reads above the true peak
    savers: tuple = ("checkpointing", *OTHER_SWITCHES)  # the switches that have an effect
    has_fast_parts: bool = False  # that pass the check
    speed_takes: float = 1  # times the memory that it should, in a rehearsal
    speed_fails_in_the_run: bool = False
    head: dict = field(default_factory=dict)  # its sizes, as the survey names them

    def saved(self, size, settings, where):
        """A switch with no model of its own leaves an eighth of the memory that its row says it saves."""
        on = [name for name in self.savers if name != "checkpointing" and getattr(settings, name)]
        return size // 8 ** sum(where in KNOBS[name].saves for name in on)

    def rows(self, settings, lengths=None, *, cut=None):
        rows = []
        for index, text in enumerate(self.lengths if lengths is None else lengths):
            area = min((self.images or {}).get(index, 0), settings.max_pixels or 1 << 60) if lengths is None else 0
            frames = min((self.videos or {}).get(index, 0), settings.max_frames or 1 << 60) if lengths is None else 0
            images, clips = (area,) * bool(area) + (FRAME,) * frames, ((frames, frames),) * bool(frames)
            area = sum(images)
            length = text + area // PER_TOKEN
            if length > (settings.max_length or length):
                if self.job.truncation == "delete":
                    continue
                length = length if area else settings.max_length
            length = length if area else min(length, cut or length)
            rows.append(Row(index, length, 0, length, images=images, labels=length, clips=clips))
        return rows

    def parts(self, settings):
        def share(size, stage):
            return size // self.job.world_size if settings.zero_stage >= stage else size

        is_streamed = settings.streamed_layers and "streamed_layers" in self.savers
        return Parts(
            weights=0 if is_streamed or (settings.offload and settings.zero_stage == 3) else share(self.weights, 3),
            gradients=0 if settings.offload else share(self.trained, 2),
            optimizer=0 if settings.offload else self.saved(share(4 * self.trained, 1), settings, Saves.STATE),
            runtime=RUNTIME,
        )

    def resident(self, settings):
        parts = self.parts(settings)
        return parts.weights + parts.gradients + parts.optimizer + parts.runtime

    def measure(self, settings, batch, evaluation=False, plan=None):
        longest = max(row.length for row in batch)
        tokens = sum(row.length for row in batch) if plan and plan.packing else len(batch) * longest
        activations = whole = self.per_token * tokens + self.per_pair * tokens * longest
        activations //= 8 if evaluation or (settings.checkpointing and "checkpointing" in self.savers) else 1
        if plan and not evaluation:
            activations += (whole - activations) * plan.layers_spared(LAYERS, tokens) // LAYERS
            activations = int(activations * self.speed_takes)
            settings = replace(settings, chunked_loss=settings.chunked_loss or "chunked_loss" in plan.savers)
        side = Saves.EVALUATION if evaluation else Saves.TRAINING
        activations, logits = (self.saved(size, settings, side) for size in (activations, self.per_logit * tokens))
        resident = self.resident(settings)
        taken = max(0, activations + logits - self.hidden)
        return Measure(tuple(batch), evaluation, (resident + taken,), (resident,), (min(logits, taken),), 0.1)

    def failure(self, settings, peak, phase, step=None):
        stranded = 0 if settings.expandable_segments else self.fragmentation
        if peak + stranded <= self.limit:
            return None
        if not self.gives_sizes:
            return Failure(Kind.GPU_OOM, phase, step)
        if peak > self.limit:
            return Failure(Kind.GPU_OOM, phase, step, requested=MIB, free=0, reserved_unused=0)
        return Failure(Kind.GPU_OOM, phase, step, requested=stranded + MIB, free=2 * MIB, reserved_unused=stranded)

    def at_rest(self, settings):
        parts = self.parts(settings)
        load = self.failure(settings, parts.weights + RUNTIME, Phase.LOAD)
        return load or self.failure(settings, self.resident(settings), Phase.OPTIMIZER)

    def train(self, settings, first_step=0, last_step=None, evaluate=True):
        """The failure, if any, and the peak."""
        peak = self.resident(settings)
        if failure := self.at_rest(settings):
            return failure, None
        steps = chunks(self.rows(settings), settings.rows_per_step)
        for step, rows in list(enumerate(steps))[first_step:last_step]:
            peak = max(peak, *(self.measure(settings, batch).peaks[0] for batch in chunks(rows, settings.batch_size)))
            if failure := self.failure(settings, peak, Phase.FORWARD, step or None):
                return failure, None
        for batch in chunks(self.rows(settings, self.eval_lengths), settings.eval_batch_size) if evaluate else ():
            peak = max(peak, self.measure(settings, batch, True).peaks[0])
            if failure := self.failure(settings, peak, Phase.EVAL, len(steps[:last_step])):
                return failure, None
        return None, peak

    def fits(self, settings):
        return bool(self.rows(settings)) and self.train(settings)[0] is None

    def split(self, rows, sizes):
        worst = {n: (tuple(max(chunks(rows, n), key=lambda b: len(b) * max(r.length for r in b))),) for n in sizes}
        counts = Counter((row.length, row.images) for row in rows)
        shapes = {(row.length, row.images): row for row in rows}
        shapes = {key: replace(row, count=counts[key], labels=counts[key] * row.labels) for key, row in shapes.items()}
        areas = Counter(area for row in rows for area in row.images)
        return Split(
            len(rows), worst, tuple(shapes[key] for key in sorted(shapes, reverse=True)), tuple(rows[:8]), areas
        )

    def survey(self, launch, number):
        trial = Trial(Mode.SURVEY, launch, work=MeasureRequest(launch))
        if not self.has_probe:
            return Outcome(trial, number, unprobed="no probe")
        if failure := self.failure(launch, self.parts(launch).weights + RUNTIME, Phase.LOAD):
            return Outcome(trial, number, failure, 1, limit=self.limit)
        eval_rows = self.rows(launch, self.eval_lengths)
        evaluation = self.split(eval_rows, range(1, launch.eval_batch_size + 1)) if eval_rows else None
        train = self.split(self.rows(launch), divisors(launch.rows_per_step))
        survey = Survey(train, evaluation, self.parts(launch), pixels_per_token=PER_TOKEN, **self.head)
        survey = replace(survey, eager_attention=bool(self.per_pair), survives_oom=self.survives_oom)
        survey = replace(survey, why_throwaway=None, steps=len(self.lengths)) if self.survives_oom else survey
        return Outcome(trial, number, limit=self.limit, survey=survey, check=self.check())

    def check(self):
        found = Check("scaled" if self.survives_oom else None, True, differences={"pieces": 0, "flags": 0})
        return replace(found, savers=dict.fromkeys(SAVERS, "")) if self.has_probe else None

    def measurement(self, trial, number):
        work, settings = trial.work, trial.settings
        turned = [KNOBS[name] for name in settings.changes_from(work.launch)]
        assert not any(knob.needs_restart and knob.tier is not Tier.CHANGES_DATA for knob in turned), turned
        if trial.mode is Mode.SIZING:
            left_out = self.parts(settings).gradients + self.parts(settings).optimizer
            outcome = replace(self, limit=self.limit + left_out).measurement(
                replace(trial, mode=Mode.MEASUREMENT), number
            )
            return replace(outcome, trial=trial, limit=self.limit)
        shaped = replace(work.launch, max_pixels=min(filter(None, (work.pixels, work.launch.max_pixels)), default=None))
        shaped = replace(shaped, max_frames=work.frames or work.launch.max_frames)
        failure, measures = self.at_rest(settings), []
        for batches, lengths, phase in (
            (work.batches, None, Phase.FORWARD),
            (work.eval_batches, self.eval_lengths, Phase.EVAL),
        ):
            rows = {row.index: row for row in self.rows(shaped, lengths, cut=work.cut)}
            for batch in batches:
                measures.append(
                    self.measure(settings, [rows[row.index] for row in batch], phase is Phase.EVAL, trial.plan)
                )
                failure = failure or self.failure(settings, measures[-1].peaks[0], phase)
        if failure:
            return Outcome(trial, number, failure, limit=self.limit)
        outcome = Outcome(
            trial, number, limit=self.limit, parts=self.parts(settings), step_peak=self.resident(settings)
        )
        drift = self.drift[(number - 1) % len(self.drift)]
        measures = [replace(measure, peaks=(measure.peaks[0] + drift,)) for measure in measures]
        return replace(outcome, peak=max(measure.peaks[0] for measure in measures), measures=tuple(measures))

    def launch(self, trial, number, checkpoint):
        real = trial.mode is Mode.REAL
        span = (checkpoint or 0, None) if real else (0, SHORT_TRIAL_STEPS)
        failure, peak = self.train(trial.settings, *span, evaluate=real or trial.evaluate)
        if real and failure and self.saves_every:
            checkpoint = max(checkpoint or 0, (failure.step or 0) // self.saves_every * self.saves_every) or None
        checkpoint = checkpoint or None if real and failure else None
        found = {"peak": peak, "limit": self.limit, "checkpoint": checkpoint}
        has_loaded = not (failure and failure.phase is Phase.LOAD)
        return Outcome(trial, number, failure, int(bool(failure)), check=self.check() if has_loaded else None, **found)


def chunks(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]
