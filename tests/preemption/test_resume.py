"""Which run `--resume` goes on from, on simulated GPUs. With no probe, only the trainer's own checkpoints count."""

import shutil
import signal

import pytest

from tests.fakes.fixtures import machine  # noqa: F401
from tests.fakes.machine import Card

pytestmark = pytest.mark.slow
SWIFT = "swift sft --model m --dataset rows.jsonl --per_device_train_batch_size 6 --save_steps 4"
RESUME = f"--resume --no-rehearse {SWIFT}"


@pytest.fixture
def stopped(machine):  # noqa: F811
    """Gives a machine on which this line got a SIGTERM before step 7, and what swiftguard said then."""

    def stop(line=RESUME, **workload):
        machine.write("rows.jsonl", "{}\n")
        machine.workload(steps=12, fault="pause", fault_step=7, **workload)
        process = machine.start(line)
        machine.wait_for_pause()
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=60)[1].decode()
        assert process.returncode == 143, said
        machine.forget_events()
        machine.workload(steps=12, **workload)
        return machine, said

    return stop


def first_step(host, line):
    host.forget_events()
    result = host.guard(line)
    assert result.returncode == 0, result.stderr
    return next(iter(host.trained_steps()), None)


def test_one_line_starts_goes_on_and_knows_when_it_has_finished(stopped):
    host, said = stopped()
    assert "nothing to resume" in said
    assert "checkpoint-4 (`swiftguard --resume`" in said
    assert first_step(host, RESUME) == 5
    assert first_step(host, RESUME) is None
    shutil.rmtree(host.folder / "output")
    assert first_step(host, RESUME) == 1


def test_it_keeps_the_settings_that_were_found(stopped):
    host, _ = stopped(f"{RESUME} --gradient_checkpointing false", heavy_step=2)
    assert first_step(host, f"{RESUME} --gradient_checkpointing false") == 5
    (launch,) = host.events("launch")
    assert int(launch["flags"]["per_device_train_batch_size"]) < 6


@pytest.mark.parametrize("change", ["flag", "data"])
def test_another_training_starts_afresh(stopped, change):
    host, _ = stopped()
    if change == "data":
        host.write("rows.jsonl", "{}\n{}\n")
    assert first_step(host, f"{RESUME} --lora_rank 4" if change == "flag" else RESUME) == 1


def test_other_cards_addresses_and_options_make_no_other_training(stopped):
    host, _ = stopped(f"--no-rehearse MASTER_ADDR=localhost {SWIFT}")
    host.install(Card(16384))
    assert first_step(host, f"--resume --no-rehearse --headroom 5 MASTER_ADDR=127.0.0.1 {SWIFT}") == 5


def test_a_failure_names_the_checkpoint_and_a_later_run_that_got_nowhere_does_not_hide_it(stopped):
    host, _ = stopped()
    host.workload(steps=12, fault="error", fault_step=10)
    failed = host.guard(RESUME)
    assert failed.returncode == 3
    assert "checkpoint-8" in failed.stderr.splitlines()[-1]
    assert host.guard(RESUME).returncode == 3
    host.workload(steps=12, fault="error", fault_step=1)
    assert "starts anew" in host.guard(f"--no-rehearse {SWIFT}").stderr
    host.workload(steps=12)
    assert first_step(host, RESUME) == 9


def test_a_run_that_still_lives_is_not_started_again(machine):  # noqa: F811
    machine.write("rows.jsonl", "{}\n")
    machine.workload(steps=12, fault="pause", fault_step=7)
    process = machine.start(RESUME)
    machine.wait_for_pause()
    second = machine.guard(RESUME)
    machine.unpause()
    process.communicate(timeout=60)
    assert second.returncode == 125
    assert "still running" in second.stderr
    assert machine.trained_steps() == list(range(1, 13))


def test_a_typed_checkpoint_gives_way_to_a_newer_one(stopped, machine):  # noqa: F811
    machine.write("rows.jsonl", "{}\n")
    machine.workload(steps=2)
    machine.plain(*SWIFT.split(), "--save_steps", "2")
    line = f"{RESUME} --resume_from_checkpoint {next(machine.folder.glob('output/*/checkpoint-2'))}"
    host, _ = stopped(line)
    assert first_step(host, line) == 5


def test_a_script_goes_on_with_its_second_training(stopped, machine):  # noqa: F811
    first = f"SIMULATED_WORKLOAD='{{\"steps\": 4}}' {SWIFT} --output_dir first"
    machine.write("job.sh", f"set -e\n{first}\n{SWIFT}\n")
    host, _ = stopped("--resume --no-rehearse bash job.sh")
    assert first_step(host, "--resume --no-rehearse bash job.sh") == 5
