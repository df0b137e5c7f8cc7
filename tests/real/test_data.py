"""The worst batches and the data knobs, on real ms-swift."""

import json
import random
import shutil
from pathlib import Path

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from tests.compatibility.surface import assert_rehearsed_recipe
from tests.real.checks import ACCEPTED, LIMIT, NO_CHUNKS, changed, launches, sft

pytestmark = pytest.mark.trainer(env="swift4")


def test_a_row_that_cannot_fit_is_dropped_and_nothing_else_changes(trainer):
    guarded = succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, *ACCEPTED, *sft("outlier.jsonl", 4, 1)))
    recipe = trainer.recipe()
    assert changed(recipe) == {"max_length": 512}
    assert recipe["data_loss"] == {"rows": 1, "of": 49, "tokens": 5981, "of_tokens": 6700}
    assert recipe["data_loss_rows"] == ["outlier.jsonl, line 31, 6,000 tokens"]
    assert 4 < recipe["keeps_all_data_gib"] < 6, "6,000 × 49,152 logits, three times over, beside 1.6 GiB"
    assert recipe["data_loss_kinds"] == {"rows_dropped": 1}
    assert_rehearsed_recipe(recipe)
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert "chunked_loss left alone: --keep" in guarded.stderr
    succeeded(trainer.guarded("report", "--output", "page.html"))
    told = [trainer.guarded("export", "r.yaml", "--as", kind).stdout for kind in ("shell", "swift")]
    for words in ("1 of 49 rows", "5,981 of 6,700 tokens", "outlier.jsonl, line 31", "would keep all of the data"):
        assert guarded.stderr.count(words) == 2, "before training, and at exit"
        assert words in (trainer.folder / "page.html").read_text()
        assert all(words in text for text in told)


@pytest.mark.extended
@pytest.mark.parametrize("options", [["--keep", "max_length"], ["--max-token-loss", "50"]], ids=str)
def test_with_its_length_kept_nothing_fits(trainer, options):
    guarded = trainer.guarded(*LIMIT, *NO_CHUNKS, *options, *sft("outlier.jsonl", 4, 1))
    assert guarded.returncode == 123
    assert "dominated by logits" in guarded.stderr
    assert "(predicted" in guarded.stderr
    assert not (trainer.folder / "r.yaml").exists()
    assert not (trainer.folder / "out").exists()


@pytest.mark.extended
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_takes_the_largest_length_that_fits(trainer, side):
    command = sft("outlier.jsonl", 1, 4, "--truncation_strategy", side)
    succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, *ACCEPTED, *command, env=rig.NO_HEAP))
    recipe = trainer.recipe()
    assert set(changed(recipe)) == {"max_length"}
    assert recipe["data_loss_kinds"] == {"rows_truncated": 1}
    assert recipe["data_loss"]["tokens"] == pytest.approx(6000 - recipe["settings"]["max_length"], abs=25)
    assert 0.84 < recipe["memory"]["peak_gib"] / recipe["memory"]["limit_gib"] < 0.905
    assert launches(recipe) == [("rehearsal", "host_oom")]


@pytest.mark.extended
def test_a_long_validation_row_changes_only_the_eval_batch(trainer):
    flags = ["--val_dataset", "validation.jsonl", "--per_device_eval_batch_size", "8"]
    succeeded(trainer.guarded(*LIMIT, *sft("short.jsonl", 8, 1, *flags)))
    assert set(changed(trainer.recipe())) == {"eval_batch_size"}
    assert [(trial["kind"], trial["phase"]) for trial in trainer.recipe()["trials"]] == [("rehearsal", "eval")]


@pytest.mark.extended
def test_a_long_prompt_beside_a_short_one_outweighs_two_long_prompts(trainer):
    rng = random.Random(0)
    rows = [build.chat(rng, 1300, 5), build.chat(rng, 1300, 5), build.chat(rng, 1200, 5), build.chat(rng, 5, 5)]
    build.save_rows(trainer.folder / "prompts.jsonl", rows + build.short_rows(rng, 4))
    succeeded(trainer.guarded(*LIMIT, *sft("prompts.jsonl", 2, 1, *rig.IN_ORDER)))
    assert changed(trainer.recipe()) == {"batch_size": 1, "grad_accum": 2}
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flags", "evidence"),
    [
        (["--lazy_tokenize", "true"], "worst-case"),
        (["--streaming", "true", "--max_steps", "12"], "sampled"),
    ],
    ids=["lazy", "stream"],
)
def test_other_kinds_of_data_set(trainer, flags, evidence):
    guarded = succeeded(trainer.guarded("search", *LIMIT, *rig.LATE_OOM, *flags))
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
    assert trainer.recipe()["evidence"] == evidence
    assert ("only a sample" in guarded.stderr) == (evidence == "sampled")


@pytest.mark.extended
def test_checkpointing_is_switched_on_within_the_launch(trainer):
    flags = ["--gradient_checkpointing", "false", "--attn_impl", "eager", "--keep", "max_length", "--keep", "attention"]
    rng = random.Random(0)
    build.save_rows(trainer.folder / "prompts.jsonl", [build.chat(rng, 3500, 5), *build.short_rows(rng, 3)])
    succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, *flags[4:], *sft("prompts.jsonl", 1, 2, *flags[:4])))
    assert changed(trainer.recipe()) == {"checkpointing": True}
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]


@pytest.mark.extended
@pytest.mark.parametrize(
    "text",
    ["", json.dumps(build.chat(random.Random(0), 3, 3)) + "\n{broken\n"],
    ids=["empty", "broken row"],
)
def test_bad_data_gets_the_trainers_own_error_from_the_typed_command(trainer, text):
    (trainer.folder / "bad.jsonl").write_text(text)
    guarded = trainer.guarded(*LIMIT, *sft("bad.jsonl", 2, 1))
    assert (guarded.returncode, "Traceback" in guarded.stderr, "launch 2" in guarded.stderr) == (1, True, False)
    assert "launch 1, rehearsal and training: as typed" in guarded.stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    "flags",
    [
        ["--packing", "true", "--max_length", "512"],
        ["--padding_free", "true"],
    ],
    ids=["packing", "padding-free"],
)
def test_joined_rows(trainer, flags):
    shutil.copy(Path(__file__).parents[1] / "guard/plugins/no_flash.py", trainer.folder)
    rng = random.Random(0)
    build.save_rows(trainer.folder / "long.jsonl", [build.chat(rng, 5, rng.randint(380, 480)) for _ in range(8)])
    succeeded(trainer.guarded("search", *LIMIT, *sft("long.jsonl", 8, 1, *flags, "--external_plugins", "no_flash.py")))
    assert set(changed(trainer.recipe())) == {"batch_size", "grad_accum"}
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
