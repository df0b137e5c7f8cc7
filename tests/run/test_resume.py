"""Late failures and swiftguard's own death, on simulated GPUs."""

import json
import re
import resource

import pytest

from tests.fakes.machine import Card, wait_until

FLAGS = "--per_device_train_batch_size 6 --gradient_accumulation_steps 2 --gradient_checkpointing false --save_steps 4"
SWIFT = f"swift sft --model m {FLAGS}"
SCRIPT = f"python train.py --output_dir output {FLAGS}"
GUARD = "--no-rehearse --recipe r.yaml"


@pytest.fixture(autouse=True)
def late_oom(machine):
    machine.write("train.py", "import simulated_trainer\nsimulated_trainer.script()\n")
    machine.workload(steps=12, heavy_step=10)


def steps(*stretches):
    return [step for first, last in stretches for step in range(first, last + 1)]


def kill_at_the_pause(machine, line):
    process = machine.start(line)
    machine.wait_for_pause()
    # This trainer can reach its pause before swiftguard has heard which folder it writes to.
    log = max(machine.folder.glob(".swiftguard/runs/*/launch-*.log"))
    if "swift sft" in line:
        wait_until(lambda: "output_dir:" in log.read_text())
    else:
        wait_until(lambda: re.search(r'"record": "real".*"output_dir": "', log.with_name("journal.jsonl").read_text()))
    process.kill()
    process.communicate()
    wait_until(lambda: not machine.processes())
    machine.forget_events()
    machine.unpause()


@pytest.mark.slow
@pytest.mark.parametrize("command", [SWIFT, SCRIPT], ids=["swift", "script"])
def test_it_goes_on_from_the_newest_checkpoint(machine, command):
    result = machine.guard(f"{GUARD} {command}")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == steps((1, 9), (9, 12))
    assert {step["rows"] for step in machine.events("step")} == {12}
    assert json.loads(next(machine.folder.glob("output/**/checkpoint-8/*.json")).read_text())["train_batch_size"] == 6
    assert "--resume_from_checkpoint" not in machine.recipe()["command"]
    final = next(machine.folder.glob("output/**/checkpoint-12")).relative_to(machine.folder)
    assert f"the final checkpoint is {final}" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ooms", "stretches"),
    [
        ([("optimizer", 6)], [(1, 6), (5, 12)]),
        ([("save", 8)], [(1, 8), (5, 12)]),
        ([("save", 12)], [(1, 12), (9, 12)]),
        ([("optimizer", 6), ("optimizer", 10)], [(1, 6), (5, 10), (9, 12)]),
        ([("optimizer", 3)], [(1, 3), (1, 12)]),
    ],
    ids=["optimizer", "save", "last save", "again after a newer checkpoint", "before any checkpoint"],
)
def test_a_chance_oom_in_the_optimizer_or_a_save_changes_no_setting(machine, ooms, stretches):
    machine.workload(steps=12, short_of_memory=ooms)
    result = machine.guard(f"{GUARD} {SWIFT}")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == steps(*stretches)
    assert machine.recipe()["settings"] == machine.recipe()["original"]


@pytest.mark.slow
def test_a_chance_oom_does_not_keep_a_later_one_from_being_cured(machine):
    machine.workload(steps=12, heavy_step=10, short_of_memory=[("optimizer", 6)])
    result = machine.guard(f"{GUARD} {SWIFT}")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == steps((1, 6), (5, 9), (9, 12))


@pytest.mark.slow
@pytest.mark.parametrize("oom", [("optimizer", 6), ("save", 8)])
def test_an_oom_that_recurs_before_a_newer_checkpoint_ends_the_run(machine, oom):
    machine.workload(steps=12, short_of_memory=[oom] * 20)
    result = machine.guard(f"{GUARD} --keep offload {SWIFT}")
    assert result.returncode == 123, result.stderr
    assert machine.trained_steps() == steps((1, oom[1]), (5, oom[1]))


@pytest.mark.slow
def test_a_half_written_checkpoint_is_passed_over(machine):
    machine.workload(steps=12, heavy_step=10, torn_checkpoint=8)
    assert machine.guard(f"{GUARD} {SWIFT}").returncode == 0
    assert machine.trained_steps() == steps((1, 9), (5, 12))


@pytest.mark.slow
def test_weights_alone_mean_a_new_start(machine):
    result = machine.guard(f"{GUARD} {SWIFT} --save_only_model true")
    assert machine.trained_steps() == steps((1, 9), (1, 12))
    assert "losing 9 steps" in result.stderr


@pytest.mark.parametrize("command", [SWIFT, SCRIPT], ids=["swift", "script"])
@pytest.mark.slow
def test_checkpoints_of_another_run_are_never_used(machine, command):
    machine.plain(*command.split(), env={"SIMULATED_WORKLOAD": '{"steps": 11}'})
    machine.forget_events()
    machine.workload(steps=12, heavy_step=7)
    assert machine.guard(f"{GUARD} {command}").returncode == 0
    assert machine.trained_steps() == steps((1, 6), (5, 12))


@pytest.mark.slow
def test_a_typed_checkpoint_is_resumed_with_the_new_batch(machine):
    machine.plain(*SCRIPT.split())
    machine.forget_events()
    result = machine.guard(f"{GUARD} {SCRIPT} --resume_from_checkpoint output/checkpoint-8")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == steps((9, 9), (9, 12))
    assert {step["rows"] for step in machine.events("step") if not step["trial"]} == {12}
    assert "--resume_from_checkpoint" not in machine.recipe()["command"]
    assert machine.recipe()["resumed_from"] == str(machine.folder / "output/checkpoint-8")
    assert "leaves out --resume_from_checkpoint output/checkpoint-8" in result.stderr


@pytest.mark.slow
def test_it_stops_with_a_recipe_when_only_another_knob_would_help(machine):
    machine.workload(steps=12, heavy_step=10, row=0, image=1000)
    result = machine.guard(f"{GUARD} --keep offload MAX_PIXELS=4000000 swift sft --model Qwen2.5-VL-7B --save_steps 4")
    assert result.returncode == 123, result.stderr
    assert "a checkpoint does not survive this change" in result.stderr
    assert machine.trained_steps() == steps((1, 9))
    assert machine.recipe()["settings"]["max_pixels"] < 4_000_000


@pytest.mark.slow
def test_after_its_own_death_it_repeats_no_trial_and_resumes(machine):
    machine.install(Card(4000))
    machine.workload(steps=12, fault="pause", fault_step=7)
    kill_at_the_pause(machine, f"{GUARD} {SWIFT}")
    with next(machine.folder.rglob("journal.jsonl")).open("a") as journal:
        journal.write('{"format": 1, "record": "outc')
    result = machine.guard(f"{GUARD} {SWIFT}")
    assert result.returncode == 0, result.stderr
    assert "torn" in result.stderr
    assert (len(machine.events("launch")), machine.trained_steps()) == (1, steps((5, 12)))
    assert machine.recipe()["trials"][0]["result"] == "gpu_oom"


@pytest.mark.slow
@pytest.mark.parametrize(("failures", "first_step"), [(1, 5), (2, 1)])
def test_a_resumed_launch_that_fails_otherwise_gets_a_second_chance(machine, failures, first_step):
    machine.install(Card(4000))
    machine.workload(steps=12, fault="pause", fault_step=7)
    kill_at_the_pause(machine, f"{GUARD} {SWIFT}")
    machine.workload(steps=12, fault="error", fault_step=5)
    assert [machine.guard(f"{GUARD} {SWIFT}").returncode for _ in range(failures)] == [3] * failures
    machine.workload(steps=12)
    result = machine.guard(f"{GUARD} {SWIFT}")
    assert (result.returncode, machine.trained_steps()) == (0, steps((first_step, 12)))
    assert bool(re.search(r"starts anew.*--resume_from_checkpoint \S+/checkpoint-4", result.stderr)) == (failures == 2)
    assert "anew" not in machine.guard(f"{GUARD} {SWIFT}").stderr


@pytest.mark.slow
def test_a_launch_that_fails_otherwise_after_a_late_oom_is_resumed_too(machine):
    machine.workload(steps=12, heavy_step=10, fault="error", fault_step=11)
    assert machine.guard(f"{GUARD} {SWIFT}").returncode == 3
    machine.forget_events()
    machine.workload(steps=12, heavy_step=10)
    assert (machine.guard(f"{GUARD} {SWIFT}").returncode, machine.trained_steps()) == (0, steps((9, 12)))
    assert machine.recipe()["settings"]["batch_size"] < 6


@pytest.mark.slow
def test_a_death_under_a_remembered_recipe_keeps_its_settings(machine):
    machine.install(Card(6000, neighbour_mib=2000))
    machine.workload(steps=12)
    machine.guard(f"{GUARD} {SWIFT}")
    remembered = machine.recipe()
    machine.workload(steps=12, fault="pause", fault_step=7)
    kill_at_the_pause(machine, f"{GUARD} {SWIFT}")
    machine.install(Card(6000))
    assert machine.guard(f"{GUARD} {SWIFT}").returncode == 0
    assert (len(machine.events("launch")), machine.trained_steps()) == (1, steps((5, 12)))
    assert [machine.recipe()[key] for key in ("settings", "trials")] == [remembered["settings"], remembered["trials"]]


@pytest.mark.slow
def test_two_swiftguards_in_one_folder_keep_to_their_own(machine):
    machine.install(Card(), Card())
    machine.workload(steps=12, heavy_step=10, fault="pause", fault_step=9)
    processes = [machine.start(f"--no-rehearse CUDA_VISIBLE_DEVICES={device} {SWIFT}") for device in (0, 1)]
    machine.wait_for_pause(ranks=2)
    machine.unpause()
    for process in processes:
        errors = process.communicate(timeout=60)[1].decode()
        own = errors.partition("output_dir: ")[2].split()[0].rpartition("/")[2]
        assert process.returncode == 0, errors
        assert f"resuming from step 8, output/{own}/checkpoint-8" in errors
    assert len(list(machine.folder.rglob("journal.jsonl"))) == 2


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(machine):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + 20,) * 2)

    machine.workload(steps=12, fault="pause", fault_step=7)
    kill_at_the_pause(machine, f"{GUARD} {SWIFT}")
    journal = next(machine.folder.rglob("journal.jsonl"))
    stored = journal.read_bytes()
    result = machine.guard(f"{GUARD} {SWIFT}", preexec_fn=fill_the_disk)
    assert (result.returncode, journal.read_bytes()) == (125, stored)
    assert "cannot write" in result.stderr
    assert machine.guard(f"{GUARD} {SWIFT}").returncode == 0
    assert machine.trained_steps() == steps((5, 12))


@pytest.mark.slow
def test_one_of_several_ranks_is_never_relaunched_or_given_a_remembered_recipe(machine):
    assert machine.guard(f"{GUARD} {SCRIPT}").returncode == 0
    machine.forget_events()
    rank = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}
    result = machine.guard(SCRIPT, env=rank)
    assert result.returncode == 1
    assert [launch["flags"]["per_device_train_batch_size"] for launch in machine.events("launch")] == ["6"]
    assert "it is one of 2 ranks" in result.stderr
    assert "would give 24" in machine.guard("replay r.yaml", env=rank).stderr
