"""The names that the docs offer as public. They are spelt out here, so that a rename in the package fails a test."""

import json

SEARCH_OPTIONS = """--recipe --state-dir --memory-limit --headroom --keep --max-data-loss --min-length --min-pixels
    --max-trials --fastest --no-rehearse"""
OPTIONS = {
    "run": f"{SEARCH_OPTIONS} --resume",
    "search": SEARCH_OPTIONS,
    "replay": f"{SEARCH_OPTIONS} --workdir --resume",
    "explain": f"{SEARCH_OPTIONS} --json --run-script",
    "size": "--json",
    "diagnose": "--json",
    "export": "--as --output",
    "report": "--output --state-dir",
    "status": "--json --state-dir",
    "nightly": "--address --wait-for-nodes --check --only",
}
USUAL_KNOBS = "batch_size grad_accum eval_batch_size max_length max_pixels checkpointing zero_stage"
KNOBS = f"{USUAL_KNOBS} offload expandable_segments vision_checkpointing"
EXPLAIN = """framework world_size batch_size grad_accum effective_batch max_length max_pixels checkpointing zero_stage
    warnings"""
EXPLAIN_TRAINING = f"{EXPLAIN} eval_batch_size task versions origins would_try left_alone"
DIAGNOSE = "kind phase requested_gib capacity_gib step advice message"
RECIPE = """format command env workdir framework world_size effective_batch original settings evidence memory data_loss
    hardware versions date trials"""
STATUS = """run state activity command started host pid exit_code step total_steps last_step_at seconds_per_step
    seconds_left memory_bytes peak_bytes limit_bytes rescues steps_redone restarts"""
RESULT = """job target status recipe last_good_recipe change regressed message log_tail settings original evidence
    command env rows_lost versions peak_bytes limit_bytes run node devices seconds attempts
    date must_fit seconds_per_step tokens_per_second history"""


def assert_has(found, names):
    """Further names may be added."""
    missing = set(names.split()) - set(found)
    assert not missing, f"{sorted(missing)} are missing from {sorted(found)}"


def assert_recipe(recipe):
    assert_has(recipe, RECIPE)
    assert recipe["format"] == 2
    assert_has(recipe["original"], USUAL_KNOBS)
    assert_has(recipe["settings"], USUAL_KNOBS)
    assert_has(recipe["memory"], "peak_gib limit_gib")
    assert_has(recipe["data_loss"], "rows of")
    assert_has(recipe["hardware"][0], "name memory_gib")
    for trial in recipe["trials"]:
        assert_has(trial, "launch kind changes result seconds")


def assert_rehearsed_recipe(recipe):
    """Of a real rehearsal that ran out of memory."""
    assert_recipe(recipe)
    assert_has(recipe["peak_parts_gib"], "weights gradients optimizer activations logits runtime")
    assert_has(recipe["trials"][0], "phase peak_gib rungs")


def assert_night(output, pair):
    """`pair`, as <job>--<target>, got a recipe."""
    results = json.loads((output / "results.json").read_text())
    assert_has(results, "format date results")
    assert results["format"] == 1
    for entry in results["results"]:
        assert_has(entry, RESULT)
    for pattern in (f"recipes/{pair}.yaml", f"nights/*/{pair}", "report.html", "journal.jsonl"):
        assert list(output.glob(pattern)), pattern
