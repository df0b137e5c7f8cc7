"""The examples in examples/scenarios that run on the CPU, each through its own shell script."""

import json
import shutil
from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.runtime.shared.plan import IN_STEP_SAVERS
from swiftguard.search.candidates import Candidates
from swiftguard.store.runs import StateFolder, read_run
from tests.real.checks import ACCEPTED, LIMIT, NO_CHUNKS, OOM, changed, launches, rows_lost

SCENARIOS = Path(__file__).parents[2] / "examples/scenarios"


def run(trainer, scenario, options=LIMIT, env=None):
    shutil.copy(SCENARIOS / scenario / "train.sh", trainer.folder)
    return succeeded(trainer.guarded(*options, "bash", "train.sh", env=env)), trainer.recipe()


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_large_images(trainer):
    _, recipe = run(trainer, "large-images", [*LIMIT, "--memory-limit", "3600MiB"])
    assert changed(recipe) == {"attention": "sdpa", "chunked_loss": True}
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert "MAX_PIXELS" not in recipe["env"]
    assert recipe.keys().isdisjoint({"data_loss_kinds", "files"})
    assert recipe["checked"]["attention"] < 1e-4
    assert len(rig.logged_steps(trainer.folder / "out")) == 2
    succeeded(trainer.plain(*recipe["command"], env=recipe["env"], limit_mib=3600))


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_large_images_with_their_attention_kept(trainer):
    guarded, recipe = run(trainer, "large-images", [*LIMIT, "--keep", "attention"])
    assert changed(recipe).keys() - IN_STEP_SAVERS == {"max_pixels"}
    assert recipe["env"]["MAX_PIXELS"] == str(recipe["settings"]["max_pixels"])
    assert rows_lost(recipe) == (0, 16)
    assert launches(recipe) == [("rehearsal", "host_oom"), ("rehearsal", "passed")]
    assert "2 of 16 images are scaled down" in guarded.stderr
    assert f"export MAX_PIXELS={recipe['settings']['max_pixels']}" in guarded.stderr
    assert len(rig.logged_steps(trainer.folder / "out")) == 2
    (checkpoint,) = trainer.folder.glob("out/*/checkpoint-2")
    assert json.loads((checkpoint / "args.json").read_text())["max_pixels"] == recipe["settings"]["max_pixels"]
    caps = json.loads((checkpoint.parent / "swiftguard-caps.json").read_text())
    assert caps["env"]["MAX_PIXELS"] == recipe["env"]["MAX_PIXELS"]


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_one_long_pair(trainer):
    _, recipe = run(trainer, "one-long-pair")
    assert (changed(recipe), rows_lost(recipe)) == ({"chunked_loss": True}, (0, 24))


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_one_long_pair_with_its_loss_kept(trainer):
    _, recipe = run(trainer, "one-long-pair", [*LIMIT, *NO_CHUNKS, *ACCEPTED])
    assert set(changed(recipe)) == {"max_length"}
    assert rows_lost(recipe) == (1, 24)
    assert launches(recipe) == [("rehearsal", "host_oom")]
    length = recipe["settings"]["max_length"]
    assert 512 < length < 900, "a pair of 900 tokens takes 1 GiB of logits"
    answer = "w101 " * (length - 25)
    messages = [{"role": "user", "content": "w100"}, {"role": "assistant", "content": answer}]
    (trainer.folder / "longest.jsonl").write_text(
        json.dumps({"messages": messages, "rejected_response": answer + "w7"})
    )
    succeeded(trainer.plain(*recipe["command"], "--dataset", "longest.jsonl", env=recipe["env"], limit_mib=2600))


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_spikes(trainer):
    guarded, recipe = run(trainer, "spikes", env={"VENV": str(rig.ENVS / "swift4"), "PATH": "/usr/bin:/bin"})
    assert set(changed(recipe)) == {"batch_size", "grad_accum", "eval_batch_size"}
    assert (recipe["effective_batch"], recipe["data_loss"]["rows"]) == (24, 0)
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert [step for step, _ in rig.logged_steps(trainer.folder / "out")] == [1, 2, 3, 4, 5, 6]
    assert (trainer.folder / "history.txt").read_text().count("\n") == 1
    assert OOM not in (trainer.folder / "train.log").read_text()
    assert "finished: batch_size 12 →" in guarded.stderr
    # The probe may not import the planner, so each has its own list of the batch sizes.
    record = read_run(StateFolder(trainer.folder / ".swiftguard").runs()[-1])
    space, survey = Candidates(record.job, record.policy), record.outcomes[0].survey
    assert set(survey.train.worst) == set(space.batch_sizes(record.job.settings, upward=True))
    assert set(survey.eval.worst) == set(space.eval_batch_sizes(record.job.settings))
