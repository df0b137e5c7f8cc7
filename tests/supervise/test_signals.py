import contextlib
import os
import signal
import sys

import psutil
import pytest

from swiftguard.core import Command
from swiftguard.supervise import Launch, PassThrough, Signals, launch
from swiftguard.supervise.devices import Monitor
from tests.fakes.machine import Card, wait_until
from tests.fakes.terminal import Terminal

COUNTER = """
import signal, sys
wanted = {int(sys.argv[1])}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
signal.sigwait(wanted)
print("twice" if signal.sigtimedwait(wanted, 0.5) else "once")
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(
    "number",
    [
        signal.SIGTERM,
        *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)),
    ],
)
def test_a_signal_arrives_once(machine, send, number):
    process = machine.start("python -c", COUNTER, str(int(number)))
    process.stdout.readline()
    send(process.pid, number)
    assert (process.communicate(timeout=60)[0], process.returncode) == (b"once\n", 7)


def test_a_run_that_stops_cleanly_on_sigterm_makes_no_recipe(machine):
    handler = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))"
    machine.write("train.py", f"{handler}\nimport simulated_trainer\nsimulated_trainer.script(fault='pause')\n")
    process = machine.start("--no-rehearse --recipe r.yaml python train.py --per_device_train_batch_size 1")
    machine.wait_for_pause()
    process.terminate()
    assert process.wait(60) == 0
    assert not (machine.folder / "r.yaml").exists()


SLOW_STEPS = """
import signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for step in range(4):
    print(f"Train: {step * 25}%|#| {step}/4 [00:01<00:01,  1.00it/s]", file=sys.stderr, flush=True)
    time.sleep(1)
"""


@pytest.mark.slow
def test_a_trainer_that_is_told_to_stop_may_finish_a_long_step(monkeypatch):
    monkeypatch.setattr(launch, "_GRACE_SECONDS", 0.1)
    with Signals() as signals:
        running = Launch(Command((sys.executable, "-c", SLOW_STEPS)), os.environ, PassThrough(), Monitor(), signals)
        wait_until(lambda: running.pump() or running.scanner.step == 3)
        signal.raise_signal(signal.SIGTERM)
        running.wait()
    assert running.tree.exit_code == 0


def test_ctrl_c_arrives_once(machine):
    terminal = Terminal(machine, "python -c", COUNTER, "2")
    terminal.wait_for("ready")
    terminal.type("\x03")
    assert terminal.finish() == 7
    assert "once" in terminal.screen


def test_a_command_in_a_group_of_its_own_still_gets_ctrl_c(machine):
    terminal = Terminal(machine, "python -c", "import os; os.setsid()" + COUNTER, "2")
    terminal.wait_for("ready")
    terminal.type("\x03")
    assert terminal.finish() == 7
    assert "once" in terminal.screen


@pytest.mark.parametrize("mode", ["--no-rehearse", "search"])
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL)],
)
@pytest.mark.slow
def test_no_rank_is_left_and_nothing_is_retried(machine, mode, send, number):
    machine.install(Card(), Card())
    machine.workload(fault="pause")
    process = machine.start(f"{mode} NPROC_PER_NODE=2 swift sft --model m --per_device_train_batch_size 4")
    machine.wait_for_pause(ranks=2)
    send(process.pid, number)
    process.communicate(timeout=60)
    if number == signal.SIGKILL:
        wait_until(lambda: not machine.processes())
    assert process.returncode != 0
    assert not machine.processes()
    assert len(machine.events("launch")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("command", ["NPROC_PER_NODE=2 swift sft --model m", "NPROC_PER_NODE=2 sh t.sh"])
def test_no_rank_is_left_when_everything_named_swiftguard_is_killed(machine, command):
    machine.install(Card(), Card())
    machine.workload(fault="pause")
    machine.write("t.sh", "swift sft --model m\n")
    process = psutil.Process(machine.start(f"--no-rehearse {command}", stdout=None, stderr=None).pid)
    machine.wait_for_pause(ranks=2)
    family = [process, *process.children(recursive=True)]
    named = [member for member in family if "swiftguard" in " ".join(member.cmdline())]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # all at once
        for member in named:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
    assert wait_until(lambda: not machine.processes(), seconds=20)
