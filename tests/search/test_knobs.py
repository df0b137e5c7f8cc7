"""What holds for every row of the knob table. A new switch is covered as it is; another kind needs a line in OWN."""

from dataclasses import replace

import pytest

from swiftguard.core import GIB, MIB, Failure, Kind, Mode, Phase, Policy, Status
from swiftguard.report.explanation import explain
from swiftguard.runtime.plan.forecast import Forecast
from swiftguard.runtime.shared.knobs import KNOBS, Saves, Settings, Tier
from swiftguard.runtime.shared.plan import FOR_SPEED
from swiftguard.search.asking import search_for
from swiftguard.search.candidates import SWITCHES as SEARCHED
from swiftguard.search.history import History
from tests.search.big_jobs import BESIDE_VLLM, MegatronWorld, TeacherWorld, VllmWorld, megatron_job, vllm_job
from tests.search.executor import reading_of, search
from tests.search.simulation import FRAMES, OTHER_SWITCHES, PER_TOKEN, QWEN, World, job_of

LATE = 40


def rows(longest):
    return [longest if row == LATE else 100 for row in range(48)]


# For each kind of memory, what makes it too much for the device, late in the run.
TOO_MUCH = {
    Saves.TRAINING: {"lengths": rows(9000)},
    Saves.EVALUATION: {"lengths": rows(100), "eval_lengths": (100, 21_000)},
    Saves.STATE: {"lengths": rows(3000), "trained": 3 * GIB},
}
# The knobs that are no plain switch: the typed settings, facts of the job, and facts of the device.
OWN = {
    "batch_size": (Settings(4), {}, {"lengths": rows(3000)}),
    "grad_accum": (Settings(4), {}, {"lengths": rows(3000)}),
    "eval_batch_size": (Settings(eval_batch_size=4), {}, {"lengths": rows(100), "eval_lengths": (100, 9000)}),
    "expandable_segments": (Settings(), {}, {"lengths": rows(6000), "fragmentation": 3 * GIB}),
    "zero_stage": (Settings(), {"ranks": 8, "offload_stages": ()}, TOO_MUCH[Saves.STATE]),
    "offload": (Settings(), {"offload_stages": (2, 3)}, TOO_MUCH[Saves.STATE]),
    "max_pixels": (Settings(), {"pixel_control": QWEN}, {"lengths": rows(100), "images": {LATE: 9000 * PER_TOKEN}}),
    "max_frames": (Settings(), {"frame_control": FRAMES}, {"lengths": rows(100), "videos": {LATE: 36}}),
    "max_length": (Settings(), {}, TOO_MUCH[Saves.TRAINING]),
}
# The knobs of jobs that are never rehearsed, each on a device of its kind.
BISECTED = {
    "recompute": MegatronWorld(megatron_job(tensor_parallel_sizes=()), rows(9000)),
    "tensor_parallel": MegatronWorld(megatron_job(), rows(40_000)),
    "vllm_memory": VllmWorld(vllm_job(), rows(4000)),
    "vllm_sleep": VllmWorld(vllm_job(), rows(4000), vllm_needs=12 * GIB),
    "teacher_offload": TeacherWorld(vllm_job(Settings(teacher_offload="off")), rows(4000), teacher=10 * GIB),
}
# Its OOM comes before any step.
IN_THE_SYNC = VllmWorld(vllm_job(replace(BESIDE_VLLM, sync_in_parts="off")), rows(100), gathered=30 * GIB)


class FsdpWorld(World):
    def measure(self, settings, batch, evaluation=False, plan=None):
        found = super().measure(settings, batch, evaluation, plan)
        whole_gradients = 12 * GIB * (settings.grad_accum > 1 and settings.gradient_sync == "each-step")
        return replace(
            found, peaks=(found.peaks[0] + whole_gradients,), resident=(found.resident[0] + whole_gradients,)
        )


def under_fsdp(batch_size, grad_accum):
    return FsdpWorld(job_of(Settings(batch_size, grad_accum, gradient_sync="each-step")), rows(3000), savers=())


def worlds():
    """For each knob, devices on which it alone helps, although the others are on offer."""
    for name, knob in KNOBS.items():
        if name in BISECTED:
            yield name, BISECTED[name]
            continue
        if name == "sync_in_parts":
            yield name, IN_THE_SYNC
            continue
        if name == "gradient_sync":
            yield name, under_fsdp(1, 2)
            continue
        if name == "streamed_layers":
            yield name, World(job_of(Settings(), offers=OTHER_SWITCHES), rows(3000), weights=20 * GIB, savers=(name,))
            continue
        if name in OWN:
            typed, facts, device = OWN[name]
            yield name, World(job_of(typed, offers=OTHER_SWITCHES, **facts), savers=(), **device)
            continue
        for where in (where for where in TOO_MUCH if where in knob.saves):
            job = job_of(
                Settings(**{name: None if knob.on else False}),
                offers=OTHER_SWITCHES,
                ranks=1 if where is Saves.STATE else 2,
            )
            yield name, World(job, savers=(name,), **TOO_MUCH[where])


CASES = list(worlds())
EVERY_KNOB = pytest.mark.parametrize(("name", "world"), CASES, ids=[name for name, _ in CASES])
BOTH = pytest.mark.parametrize("rehearse", [True, False])
SWITCHES = ("checkpointing", *OTHER_SWITCHES)


def changed(world, settings):
    return settings.changes_from(world.job.settings)


def test_every_knob_has_a_case():
    assert {name for name, _ in CASES} == set(KNOBS) - set(FOR_SPEED)


def test_no_oom_turns_a_part_for_speed():
    turned = {name for knobs in Settings().switches_in_a_step(on_cuda=True) for name in knobs}
    assert turned.union(SEARCHED).isdisjoint(FOR_SPEED)


@pytest.mark.slow
@BOTH
@EVERY_KNOB
def test_where_only_it_helps_it_is_changed_and_no_more_data_is_lost(name, world, rehearse):
    verdict = search(world, Policy(rehearse=rehearse, max_trials=60)).verdict
    assert verdict.status is Status.FINISHED
    assert name in changed(world, verdict.settings)
    assert len(world.rows(verdict.settings)) == len(world.lengths) - (name == "max_length")
    assert {other for other in changed(world, verdict.settings) if KNOBS[other].tier is Tier.CHANGES_DATA} <= {name}
    if name in ("max_pixels", "max_frames"):
        assert not world.fits(replace(verdict.settings, **{name: round(getattr(verdict.settings, name) * 1.25)}))


@BOTH
def test_under_fsdp_no_launch_is_spent_on_accumulating_whole_gradients(rehearse):
    world = under_fsdp(4, 1)
    result = search(world, Policy(rehearse=rehearse))
    assert changed(world, result.verdict.settings).keys() >= {"batch_size", "gradient_sync"}
    assert not any(
        o.trial.settings.grad_accum > 1 and o.trial.settings.gradient_sync == "each-step" for o in result.ooms
    )
    assert result.verdict.loss.rows == 0


@pytest.mark.slow
@BOTH
@EVERY_KNOB
@pytest.mark.parametrize("how", ["kept", "fixed"])
def test_it_is_left_alone(name, world, rehearse, how):
    if how == "fixed":
        world = replace(world, job=replace(world.job, fixed={**world.job.fixed, name: "no binding"}))
    result = search(world, Policy(rehearse=rehearse, keep=(name,) * (how == "kept"), max_trials=60))
    assert result.ooms
    assert not any(name in changed(world, outcome.trial.settings) for outcome in result.outcomes)


@pytest.mark.parametrize(("name", "world"), [case for case in CASES if case[1] is not IN_THE_SYNC])
def test_after_a_checkpoint_it_changes_only_if_that_survives_it(name, world):
    result = search(replace(world, saves_every=2), Policy(rehearse=False, max_trials=60))
    assert result.outcomes[0].checkpoint
    trained = [outcome.trial.settings for outcome in result.outcomes if outcome.trial.mode is Mode.REAL]
    assert any(name in changed(world, settings) for settings in trained) == KNOBS[name].survives_resume
    assert result.verdict.status is (Status.FINISHED if KNOBS[name].survives_resume else Status.CANNOT_RESUME)
    assert name in changed(world, result.verdict.settings)


@pytest.mark.parametrize(
    ("name", "world"), [case for case in CASES if KNOBS[case[0]].changes_memory_model and not case[1].job.unrehearsable]
)
def test_a_prediction_uses_no_measurement_at_another_value(name, world):
    result = search(world, Policy(train=False))
    chosen = result.verdict.settings
    surveyed = next(outcome for outcome in reversed(result.outcomes) if outcome.survey)
    request = search_for(History(world.job, Policy(), [surveyed]), surveyed.trial)
    measured = [o for o in result.outcomes if o.measures and o.trial.settings.zero == chosen.zero]
    others = [reading_of(o) for o in measured if getattr(o.trial.settings, name) != getattr(chosen, name)]
    training, evaluation = Forecast(request, surveyed.survey, world.limit, others).sides(chosen)
    assert not (evaluation if world.eval_lengths else training).has_measurements


@BOTH
@pytest.mark.parametrize("name", [name for name in SWITCHES if Saves.TRAINING in KNOBS[name].saves])
def test_a_switch_is_tried_at_its_place(name, rehearse):
    """It suffices, and so would every later switch, or ZeRO-3."""
    later = list(KNOBS)[list(KNOBS).index(name) + 1 :]
    job = job_of(Settings(), offers=OTHER_SWITCHES, ranks=8)
    savers = [other for other in SWITCHES if other in (name, *later)]
    world = World(job, [3000] * 8, weights=16 * GIB, per_token=3 * MIB, per_logit=0, savers=savers)
    changes = changed(world, search(world, Policy(rehearse=rehearse, max_trials=60)).verdict.settings)
    assert (name if "zero_stage" in later else "zero_stage") in changes
    assert not changes.keys() & {*later}
    assert any(name in step for step in explain(job, Policy())["would_try"])


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_that_breaks_the_trainer_costs_no_other_its_turn(name):
    """Checkpointing suffices; where that is the one to break, ZeRO does."""

    class Breaking(World):
        def at_rest(self, settings):
            return Failure(Kind.OTHER_ERROR, Phase.FORWARD) if getattr(settings, name) else super().at_rest(settings)

    job = job_of(Settings(), offers=OTHER_SWITCHES, ranks=8)
    world = Breaking(job, [3000] * 8, weights=16 * GIB, savers=("checkpointing",))
    verdict = search(world, Policy(rehearse=False, max_trials=60)).verdict
    assert verdict.status is Status.FINISHED
    assert verdict.settings.max_length is None
