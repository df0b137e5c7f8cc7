"""The main jobs on one card. The tests run them on the emulator, and `make gpu-check` on a real card too.

Each takes `card(gib)`, which gives a workspace, and returns that workspace after the run that its recipe describes.
"""

import re

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.core import GIB
from tests.emulator import hollow
from tests.emulator.workspace import TINY, command

MODEL = "qwen2.5-7b"
MIXED = hollow.uneven(200, 400, 2048)
LATE_OOM = [*TINY, *rig.IN_ORDER, "--dataset", "late.jsonl", *rig.batch(12, 1)]


def trains_once(workspace, *words):
    """And the recipe's peak holds."""
    recipe, steps = trains_guarded(workspace, *words)
    if "guard" in recipe:  # its pieces were not the recipe's batches
        succeeded(workspace.plain(*recipe["command"], "--output_dir", "alone", env=recipe["env"]))
    assert_peak_holds(workspace)
    return recipe, steps


def trains_guarded(workspace, *words):
    """Guarded, with no row lost, no OOM in training and every step once."""
    result = succeeded(workspace.guarded("--recipe", "r.yaml", *words))
    recipe, steps = workspace.recipe(), [step for step, _ in rig.logged_steps(workspace.folder / "out")]
    assert [trial["kind"] for trial in recipe["trials"]] == ["rehearsal"], recipe["trials"]
    assert "out of memory" not in result.stderr
    assert steps and steps == list(range(1, len(steps) + 1)), steps
    assert (recipe["evidence"], recipe["data_loss"]["rows"]) == ("worst-case", 0), recipe
    return recipe, len(steps)


def assert_peak_holds(workspace):
    """On a part of a card, the recipe also counts 256 MiB that the run may not use.

    The peak of a plan for speed is a bound: it covers the flags alone, and pieces that these rows may not make.
    """
    promised, real = workspace.recipe()["memory"]["peak_gib"], workspace.peak() / GIB
    set_aside = 0.25 if "SWIFTGUARD_MEMORY_LIMIT" in workspace.env else 0
    assert promised >= 0.98 * real, f"{promised} GiB, but it took {real:.2f}"
    if not workspace.recipe().get("plan", {}).get("regroups"):
        assert promised <= 1.02 * real + set_aside, f"{promised} GiB, but it took {real:.2f}"


def only_the_allocator_changes(workspace, lengths, typed):
    workspace.write_rows("rows.jsonl", lengths)
    typed = [*typed, *workspace.shortened]
    recipe, _ = trains_once(workspace, *typed)
    assert recipe["command"] == typed, recipe["command"]
    assert "expandable_segments:True" in recipe["env"]["PYTORCH_CUDA_ALLOC_CONF"]
    return workspace


def lora_at_batch_32(card):
    workspace = card(80)
    workspace.write_rows("rows.jsonl", hollow.uneven(3200, 400, 1850))
    typed = command(MODEL, "rows.jsonl", 32, 1)
    if workspace.shortened:  # each step takes a card seconds, and the export below shows the recipe's peak
        recipe, steps = trains_guarded(workspace, *typed, "--max_steps", "4")
    else:
        recipe, steps = trains_once(workspace, *typed)
    assert (recipe["settings"]["batch_size"], recipe["effective_batch"]) == (16, 32), recipe["settings"]
    if not workspace.shortened:
        assert steps == 100
        succeeded(workspace.guarded("search", "--state-dir", "fresh", "--recipe", "r.yaml", *typed))
    succeeded(workspace.guarded("export", "r.yaml", "--output", "train.sh"))
    succeeded(workspace.plain("bash", "train.sh"))
    assert len(rig.logged_steps(workspace.folder / "out")) == 2 * steps
    assert_peak_holds(workspace)
    return workspace


def full_fine_tune(card):
    return only_the_allocator_changes(card(80), MIXED, command(MODEL, "rows.jsonl", 8, 1, "--tuner_type", "full"))


def lora_at_batch_2(card):
    return only_the_allocator_changes(card(24), MIXED, command(MODEL, "rows.jsonl", 2, 1))


def long_rows_at_batch_1(card):
    typed = command(MODEL, "rows.jsonl", 1, 4, "--max_length", 4608)
    return only_the_allocator_changes(card(24), hollow.uneven(100, 2400, 9000), typed)


def least_memory(card):
    workspace = card(80)
    workspace.write_rows("rows.jsonl", MIXED[:48])
    typed = command(MODEL, "rows.jsonl", 8, 1, "--tuner_type", "full")
    refused = workspace.guarded("--memory-limit", "48GiB", *typed)
    named = re.search(r"the least memory that would fit, losing no data, is ([\d.]+) GiB", refused.stderr)
    assert refused.returncode == 123 and named, refused.stderr[-3000:]
    trains_once(workspace, "--memory-limit", f"{named[1]}GiB", *typed)
    assert workspace.peak() <= float(named[1]) * GIB <= 1.1 * workspace.peak(), (named[0], workspace.peak() / GIB)
    return workspace


def late_oom_with_the_same_losses(card):
    unlimited, workspace = card(8, shapes=False), card(2, shapes=False)
    succeeded(unlimited.plain(*LATE_OOM))
    assert unlimited.peak() > 2 * GIB
    recipe, _ = trains_once(workspace, *LATE_OOM)
    assert recipe["settings"]["batch_size"] < 12
    losses = (rig.logged_steps(each.folder / "out") for each in (unlimited, workspace))
    gap = max(abs(theirs - mine) for (_, theirs), (_, mine) in zip(*losses, strict=True))
    assert gap < 1e-4, f"the losses differ by {gap}"
    return workspace


ALL = (
    lora_at_batch_32,
    late_oom_with_the_same_losses,
    least_memory,
    long_rows_at_batch_1,
    full_fine_tune,
    lora_at_batch_2,
)
