"""The search on pass or fail, on simulated GPUs."""

import pytest

from tests.fakes.machine import Card

SFT = "swift sft --model m --gradient_accumulation_steps 2"
TOO_BIG = f"{SFT} --per_device_train_batch_size 12 --gradient_checkpointing false"
GUARD = "--no-rehearse --recipe r.yaml"


def changes(recipe):
    """Beside the allocator, which goes with any change."""
    changed = {knob: value for knob, value in recipe["settings"].items() if value != recipe["original"][knob]}
    assert changed.pop("expandable_segments")
    return changed


@pytest.mark.parametrize("options", ["--no-rehearse", ""])
def test_a_command_that_fits_runs_as_typed(machine, options):
    plain = machine.plain(*SFT.split())
    result = machine.guard(f"{options} {SFT}")
    launches = machine.events("launch")
    assert (result.returncode, result.stdout) == (0, plain.stdout)
    assert [launch["flags"] for launch in launches] == [launches[0]["flags"]] * 2, "alone, and once under swiftguard"


@pytest.mark.parametrize(
    ("options", "are_trials"), [("--no-rehearse", [False]), ("", [False]), ("--no-step-guard", [True, False])]
)
def test_another_failure_runs_once_as_typed_and_keeps_its_output_and_code(machine, options, are_trials):
    machine.workload(fault="error")
    plain = machine.plain(*SFT.split(), "--max_steps", "3")
    machine.forget_events()
    result = machine.guard(f"{options} {SFT} --max_steps 3")
    assert (result.returncode, result.stdout) == (3, plain.stdout)
    assert [launch["trial"] for launch in machine.events("launch")] == are_trials
    assert "ValueError: a row has no labels" in result.stderr
    assert result.stderr.count("Traceback") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("options", "mib"), [("--no-step-guard", 8192), ("", 3500), ("--no-rehearse", 3500)])
def test_a_command_that_fails_only_as_a_trial_is_trained(machine, options, mib):
    machine.install(Card(mib))
    machine.write("out/labels.json", "{}")
    machine.write(
        "train.py",
        "import simulated_trainer, sys\nopen(sys.argv[2] + '/labels.json').close()\nsimulated_trainer.script()\n",
    )
    result = machine.guard(
        f"{options} --recipe r.yaml python train.py --output_dir out --per_device_train_batch_size 4"
    )
    assert (result.returncode, machine.trained_steps()) == (0, [1, 2, 3, 4, 5, 6]), result.stderr
    assert machine.recipe()["settings"]["batch_size"] == (4 if mib == 8192 else 2)
    assert [trial["result"] for trial in machine.recipe()["trials"]].count("other_error") == 1


def test_search_ends_with_the_error_of_its_trial(machine):
    machine.workload(fault="error")
    result = machine.guard(f"search {SFT}")
    assert (result.returncode, len(machine.events("launch")), result.stderr.count("Traceback")) == (3, 1, 1)


def test_the_batch_is_split_and_the_recipe_runs_alone(machine):
    machine.install(Card(4600))
    result = machine.guard(f"{GUARD} {TOO_BIG}")
    recipe = machine.recipe()
    assert result.returncode == 0, result.stderr
    assert changes(recipe) == {"batch_size": 4, "grad_accum": 6}
    assert {step["rows"] for step in machine.events("step")} == {recipe["effective_batch"]} == {24}
    assert len(recipe["trials"]) == len(machine.events("launch")) - 1
    assert len(list(machine.folder.glob("output/v*"))) == 2, "trials stay out of the output folder"
    assert "--per_device_train_batch_size 4" in result.stderr
    assert machine.plain(*recipe["command"], env=recipe["env"]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "command", "knobs"),
    [
        ({"row": 8000}, f"{SFT} --gradient_checkpointing false", {"checkpointing"}),
        (
            {"eval_row": 2000},
            f"{SFT} --val_dataset v --eval_strategy steps --eval_steps 2 --per_device_eval_batch_size 8",
            {"eval_batch_size"},
        ),
        ({"fragmented": 7000}, SFT, set()),
        ({"image": 3000}, f"MAX_PIXELS=4000000 {SFT} --model Qwen2.5-VL-7B-Instruct", {"max_pixels"}),
        ({"row": 8000}, f"--max-data-loss 100 {SFT} --max_length 8192", {"max_length"}),
        ({"optimizer": 8000}, f"{SFT} --tuner_type full", {"zero_stage", "offload"}),
    ],
    ids=lambda value: "-".join(sorted(value)) if isinstance(value, set) else "",
)
def test_each_knob_is_reached_where_only_it_helps(machine, workload, command, knobs):
    machine.workload(**workload)
    result = machine.guard(f"{GUARD} {command}")
    assert result.returncode == 0, result.stderr
    assert set(changes(machine.recipe())) == knobs, result.stderr
    assert ("the data changes" in result.stderr) == bool(knobs & {"max_pixels", "max_length"})


@pytest.mark.slow
def test_an_oom_at_load_on_two_ranks_ends_at_zero_3(machine):
    machine.install(Card(), Card())
    machine.workload(weights=10_000)
    result = machine.guard(f"{GUARD} NPROC_PER_NODE=2 {SFT} --per_device_train_batch_size 4")
    assert result.returncode == 0, result.stderr
    assert changes(machine.recipe()) == {"zero_stage": 3}
    assert len(machine.events("launch")) == 3


@pytest.mark.slow
def test_rows_that_cannot_be_counted_are_not_given_up(machine):
    machine.workload(row=8000)
    result = machine.guard(f"{GUARD} --keep zero_stage {SFT} --max_length 8192")
    assert result.returncode == 123
    assert "--max-data-loss 100" in result.stderr
    assert not (machine.folder / "r.yaml").exists()


@pytest.mark.slow
def test_a_kept_knob_never_changes(machine):
    machine.install(Card(4600))
    result = machine.guard(f"{GUARD} {TOO_BIG}", env={"SWIFTGUARD_KEEP": "batch_size,max_length"})
    assert result.returncode == 0, result.stderr
    assert changes(machine.recipe()) == {"checkpointing": True}


@pytest.mark.slow
def test_spent_trials_are_not_called_no_fit(machine):
    machine.install(Card(2600))
    result = machine.guard(f"search --no-rehearse --max-trials 2 {TOO_BIG}")
    assert (result.returncode, len(machine.events("launch"))) == (123, 2)
    assert "--max-trials 2 was reached" in result.stderr
    assert "nothing fits" not in result.stderr


@pytest.mark.slow
def test_search_trains_nothing_and_replay_trains_once(machine):
    machine.install(Card(5800))
    result = machine.guard(f"search --recipe r.yaml {TOO_BIG}")
    assert (result.returncode, result.stdout) == (0, "")
    assert machine.recipe()["evidence"] == "first-steps"
    assert not (machine.folder / "output").exists()
    machine.forget_events()
    assert machine.guard("replay r.yaml").returncode == 0
    assert [launch["flags"]["per_device_train_batch_size"] for launch in machine.events("launch")] == ["6"]


def test_a_caught_oom_is_not_a_failure(machine):
    machine.workload(fault="caught_oom")
    assert machine.guard(f"{GUARD} {SFT}").returncode == 0
    assert len(machine.events("launch")) == 1


@pytest.mark.slow
def test_a_rank_that_hangs_after_its_oom_is_ended(machine):
    machine.install(Card(7000))
    machine.workload(hangs_after_oom=True)
    result = machine.guard(f"{GUARD} NPROC_PER_NODE=1 {TOO_BIG}")
    assert result.returncode == 0, result.stderr
    assert changes(machine.recipe())["batch_size"] == 8
    assert not machine.processes()


@pytest.mark.parametrize(("fault", "code", "words"), [("sigkill", 137, "SIGKILL"), ("shm", 1, "/dev/shm")])
@pytest.mark.slow
def test_other_memory_is_named_and_not_searched(machine, fault, code, words):
    machine.workload(fault=fault)
    result = machine.guard(f"{GUARD} {SFT} --per_device_train_batch_size 4")
    assert (result.returncode, len(machine.events("launch"))) == (code, 1)
    assert words in result.stderr.rpartition("swiftguard:")[2]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["nothing", "data", "flag", "card", "limit", "neighbour left"])
def test_a_recipe_is_remembered_until_something_changes(machine, change):
    machine.install(Card(8192, neighbour_mib=2400))
    machine.write("rows.jsonl", "{}\n")
    line = f"{GUARD} {TOO_BIG} --dataset rows.jsonl"
    assert machine.guard(line).returncode == 0
    machine.forget_events()
    if change == "data":
        machine.write("rows.jsonl", "{}\n{}\n")
    machine.install({"card": Card(5792), "neighbour left": Card(8192)}.get(change, Card(8192, neighbour_mib=2400)))
    result = machine.guard({"flag": f"{line} --lora_rank 4", "limit": f"--memory-limit 7GiB {line}"}.get(change, line))
    assert result.returncode == 0
    assert ("using the recipe remembered" in result.stderr) == (change == "nothing")
    assert machine.events("launch")[0]["flags"]["per_device_train_batch_size"] == ("6" if change == "nothing" else "12")


@pytest.mark.slow
def test_a_command_that_hangs_after_its_oom_and_exits_with_0_when_ended_has_failed(machine):
    machine.write(
        "hang.py",
        "import signal, sys, time\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
        "print('torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB', file=sys.stderr)\n"
        "time.sleep(600)\n",
    )
    lines = ("python hang.py --per_device_train_batch_size auto", "python hang.py")
    processes = [machine.start(line) for line in lines]  # side by side, since each has to wait out the silence
    for process in processes:
        process.communicate(timeout=120)
    assert [process.returncode for process in processes] == [143, 143]
