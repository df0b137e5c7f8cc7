"""`--fastest` where the guard can regroup a step's rows."""

from dataclasses import replace

import pytest

from swiftguard.core import Mode, Policy
from swiftguard.knobs import Settings
from tests.search.executor import search
from tests.search.simulation import World, job_of


def world_where_regrouping_takes(seconds):
    world = World(job_of(Settings(4, 2, checkpointing=True)), [200] * 64, survives_oom=True)
    measure = world.measurement

    def measurement(trial, number):
        outcome = measure(trial, number)
        return replace(outcome, timings=(seconds,) * 3, overhead=300) if trial.work.budget else outcome

    world.measurement = measurement
    return world


@pytest.mark.parametrize(("seconds", "regroups"), [(5, True), (50, False)])
def test_it_regroups_only_where_that_was_timed_to_be_faster(seconds, regroups):
    result = search(world_where_regrouping_takes(seconds), Policy(fastest=True))
    settings, budget = result.verdict.settings, result.proof.budget
    assert (settings.batch_size, settings.grad_accum, settings.checkpointing) == (8, 1, False)
    assert bool(budget and budget.regroups) == regroups
    assert result.launches == (1 if regroups else 2), "a larger fixed batch needs a new data loader"
    assert sum(outcome.trial.mode is Mode.TIMING for outcome in result.outcomes) == 3


def test_a_kept_batch_is_not_regrouped():
    result = search(world_where_regrouping_takes(5), Policy(fastest=True, keep=("batch_size",)))
    assert (result.verdict.settings.batch_size, result.proof.budget) == (4, None)
