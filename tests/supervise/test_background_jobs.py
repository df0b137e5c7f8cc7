"""What a command leaves running: the user's jobs stay, and the workers of a launch that is started again do not."""

import signal

import pytest

from tests.fakes.machine import Card, wait_until
from tests.fakes.terminal import Terminal

pytestmark = pytest.mark.slow

FLAGS = "--per_device_train_batch_size 4 --gradient_checkpointing false"
SFT = f"swift sft --model m {FLAGS}"
UPLOAD = "until [ -e go ]; do sleep 0.05; done; echo uploaded; echo complained >&2; touch done"
STARTS_A_JOB = "import subprocess\nsubprocess.Popen(['sh', 'upload'], start_new_session={})\n"
TRAINS = "import simulated_trainer\nsimulated_trainer.script()\n"
SCRIPTS = {
    "&": f"sh upload &\n{SFT}",
    "nohup": f"{SFT}\nnohup sh upload &",
    "setsid": f"setsid -f sh upload\n{SFT}",
    "a subshell": f"{SFT}\n({UPLOAD}) &",
    "from its Python": f"python train.py {FLAGS}",
    "no training": f"({UPLOAD}) &",
}


@pytest.fixture(autouse=True)
def project(machine):
    machine.write("upload", UPLOAD)
    machine.write("train.py", STARTS_A_JOB.format(False) + TRAINS)


def run(machine, line):
    """Its output goes to files, since a pipe's reader would wait for the job."""
    with (machine.folder / "out").open("w") as out, (machine.folder / "err").open("w") as err:
        return machine.start(f"--no-rehearse {line}", stdout=out, stderr=err).wait(30)


def assert_the_job_goes_on(machine):
    machine.write("go", "")
    wait_until(lambda: not machine.processes(), 20)
    assert (machine.folder / "done").exists()
    assert (machine.folder / "out").read_text().endswith("uploaded\n")
    assert (machine.folder / "err").read_text().endswith("complained\n")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_shell_scripts_job_outlives_it(machine, script):
    machine.write("t.sh", SCRIPTS[script])
    assert run(machine, "bash t.sh") == 0
    assert_the_job_goes_on(machine)


@pytest.mark.parametrize("has_own_session", [False, True])
@pytest.mark.parametrize(("fault", "code"), [(None, 0), ("error", 3)])
def test_a_trainers_job_outlives_it(machine, has_own_session, fault, code):
    machine.write("train.py", STARTS_A_JOB.format(has_own_session) + TRAINS)
    machine.workload(fault=fault)
    assert run(machine, f"python train.py {FLAGS}") == code
    assert_the_job_goes_on(machine)


def test_the_job_of_a_command_that_does_not_train_outlives_it(machine):
    machine.write("other.py", STARTS_A_JOB.format(True))
    assert run(machine, "python other.py") == 0
    assert_the_job_goes_on(machine)


def test_a_job_can_still_write_to_the_terminal(machine):
    machine.write("other.py", STARTS_A_JOB.format(True))
    terminal = Terminal(machine, "python other.py")
    assert terminal.process.wait(30) == 0
    machine.write("go", "")
    terminal.wait_for("complained")


def test_a_job_still_finds_a_program_that_the_script_has_run(machine):
    machine.write("t.sh", f"{SFT}\n(until [ -e go ]; do sleep 0.05; done; swift export --push_to_hub true) &")
    assert run(machine, "bash t.sh") == 0
    machine.write("go", "")
    wait_until(lambda: not machine.processes(), 20)
    assert (machine.folder / "out").read_text().endswith("swift export --push_to_hub true\n")


def test_only_the_last_launchs_processes_are_left_after_an_oom(machine):
    machine.install(Card(3500))
    assert run(machine, f"python train.py {FLAGS}") == 0
    assert len(machine.events("launch")) > 2
    assert_the_job_goes_on(machine)
    assert (machine.folder / "out").read_text().count("uploaded") == 1


def test_a_launch_that_is_retried_after_another_error_leaves_nothing(machine):
    breaks_at_batch_two = "import sys\nif '2' in sys.argv and '--save_strategy' not in sys.argv: sys.exit(5)\n"
    machine.write("train.py", STARTS_A_JOB.format(True) + breaks_at_batch_two + TRAINS)
    machine.workload(steps=12, heavy_step=10, row=600)
    assert run(machine, "python train.py --per_device_train_batch_size 4 --output_dir output --save_steps 4") == 0
    assert "exit code 5" in (machine.folder / "err").read_text()
    assert_the_job_goes_on(machine)
    assert (machine.folder / "out").read_text().count("uploaded") == 1


def test_the_ranks_of_a_launcher_that_was_killed_are_not_left(machine):
    machine.install(Card(), Card())
    machine.workload(fault="pause")
    process = machine.start(f"--no-rehearse NPROC_PER_NODE=2 {SFT}")
    machine.wait_for_pause(ranks=2)
    rank = next(found for found in machine.processes() if found.pid == machine.events("paused")[0]["pid"])
    rank.parent().kill()
    process.communicate(timeout=30)
    assert not machine.processes()


def test_a_signal_to_stop_ends_the_jobs_too(machine):
    machine.workload(fault="pause")
    process = machine.start(f"--no-rehearse python train.py {FLAGS}")
    machine.wait_for_pause()
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=30)
    assert not machine.processes()
