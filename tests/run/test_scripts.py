"""Shell scripts, taken over at their training command, on a simulated GPU."""

import json
import os
import signal
import sys

import pytest

from tests.fakes.machine import Card, wait_until
from tests.fakes.terminal import Terminal

FLAGS = "--per_device_train_batch_size 2 --gradient_accumulation_steps 3"
SFT = f"sft --model m {FLAGS}"
ACTIVATE = ". $VENV/bin/activate"
SHAPES = {
    "array": f'{ACTIVATE}; words=(swift {SFT}); "${{words[@]}}"',
    "absolute path": f"$VENV/bin/swift {SFT}",
    "absolute path, exported PYTHONPATH": f"export PYTHONPATH=.; $VENV/bin/python train.py {FLAGS}",
    "PYTHONPATH prefix": f"{ACTIVATE}; PYTHONPATH=. python train.py {FLAGS}",
    "versioned python": f"{ACTIVATE}; PYTHONPATH=. python3.{sys.version_info.minor} train.py {FLAGS}",
    "PYTHONPATH unset": f"{ACTIVATE}; unset PYTHONPATH; python3 -u train.py {FLAGS}",
    "isolated python": f"{ACTIVATE}; python -I train.py {FLAGS}",
    "exec": f"{ACTIVATE}; export PYTHONPATH=.; exec swift {SFT}",
    "env": f"{ACTIVATE}; env PYTHONPATH=. A=1 swift {SFT}",
    "wrappers": f"{ACTIVATE}; time timeout 60 nice stdbuf -oL swift {SFT}",
    "tee": f"{ACTIVATE}; set -euxo pipefail; swift {SFT} 2>&1 | tee log",
    "logged by exec": f"{ACTIVATE}; exec > >(tee log) 2>&1; swift {SFT}",
    "function and eval": f'train() {{ eval "swift {SFT}"; }}; ({ACTIVATE}; train)',
    "looked up": f'{ACTIVATE}; command -v swift >/dev/null || exit 9; "$(dirname "$(which swift)")/swift" {SFT}',
    "dash inside": f"sh -c '{ACTIVATE}; swift {SFT}'",
    "PATH replaced": f"PATH=$VENV/bin:/usr/bin; torchrun --nproc_per_node 1 train.py {FLAGS}",
    "late background": f"{ACTIVATE}; (sleep 6; swift {SFT}) &> log &",
}


@pytest.fixture(autouse=True)
def project(machine):
    machine.env["VENV"] = str(machine.environment)
    machine.write("train.py", "import simulated_trainer\nsimulated_trainer.script()\n")


def run(machine, text, line="--no-rehearse --recipe r.yaml bash train.sh"):
    machine.write("train.sh", text).chmod(0o755)
    return machine.guard(line)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_training_command_is_taken_over(machine, shape):
    machine.env["PATH"] = "/usr/bin:/bin"
    result = run(machine, SHAPES[shape])
    assert result.returncode == 0, result.stderr
    assert machine.recipe()["effective_batch"] == 6
    assert len(machine.events("launch")) == 1
    assert "left running" not in result.stderr
    assert "swiftguard-" not in (machine.folder / "r.yaml").read_text()


@pytest.mark.parametrize("start", ["sh train.sh", "./train.sh", "bash -c '. ./train.sh'"])
@pytest.mark.slow
def test_ways_to_start_a_script(machine, start):
    result = run(
        machine, f"#!/bin/sh\necho preparing\nswift {SFT}\ntouch after\n", f"explain --json --run-script {start}"
    )
    assert json.loads(result.stdout)["effective_batch"] == 6
    assert not (machine.folder / "after").exists()


@pytest.mark.slow
def test_a_script_with_hidden_output_is_rescued_and_runs_once(machine):
    machine.install(Card(2200))
    machine.env["PATH"] = "/usr/bin:/bin"
    result = run(
        machine,
        f"{ACTIVATE}\nmkdir sub; cd sub\necho ran >> ../count\nmicro=2\n"
        "swift sft --model m \\\n  --per_device_train_batch_size $micro --gradient_accumulation_steps 3 &> log\n",
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert (machine.folder / "count").read_text() == "ran\n"
    assert "finished: batch_size 2 → 1, grad_accum 3 → 6" in result.stderr
    assert "the final checkpoint is sub/output/" in result.stderr
    assert "line 6: --per_device_train_batch_size $micro  →  --per_device_train_batch_size 1" in result.stderr
    assert "'loss'" in (machine.folder / "sub/log").read_text()
    assert machine.guard("replay r.yaml").returncode == 0


@pytest.mark.slow
def test_a_script_that_never_trains_behaves_as_it_would_have(machine):
    machine.write("helper.py", "import sys\nprint('TrainingArguments', sys.argv[1:], sys.stdin.read())\n")
    machine.env["BASH_ENV"] = str(machine.write("own.sh", "GREETING=hello\n"))
    text = (
        'set -ux\necho "$GREETING" last; echo "$_"\nfalse | true; echo "${PIPESTATUS[@]}"\nfalse; echo $?\n'
        "command -v swift; command -v deepspeed || echo none; type -t python\nswift export --merge_lora true\n"
        "echo piped | python helper.py 'a b'\n"
        "python -c 'import os; print(os.getpid())' > pid & wait; [ $! = $(cat pid) ] 2>&- && echo same\nexit 5\n"
    ).replace("python -c", "set +x; python -c")
    result, plain = run(machine, text), machine.plain("bash", "train.sh")
    assert (result.returncode, result.stdout) == (5, plain.stdout)
    traced, _, note = result.stderr.partition("swiftguard: ")
    assert sorted(traced.splitlines()) == sorted(plain.stderr.splitlines())
    assert "reached no training command" in note


@pytest.mark.slow
def test_two_trainings_get_a_recipe_each(machine):
    result = run(machine, f"swift {SFT}\nswift pt --model m --gradient_accumulation_steps 5\n")
    assert result.returncode == 0
    assert [machine.recipe(name)["effective_batch"] for name in ("r.yaml", "r-2.yaml")] == [6, 5]


@pytest.mark.parametrize(("ending", "code"), [("", 3), ("wait $!; exit $(($? + 1))", 4)])
@pytest.mark.slow
def test_a_background_training_is_waited_for(machine, ending, code):
    machine.workload(fault="error", step_seconds=0.3)
    result = run(machine, f"nohup swift {SFT} > log 2>&1 &\n{ending}\n")
    assert result.returncode == code
    assert ("in the background" in result.stderr) == (not ending)


@pytest.mark.slow
def test_a_background_training_under_nohup_survives_a_hangup(machine):
    machine.workload(fault="pause")
    machine.write("train.sh", f"nohup swift {SFT} > log 2>&1 &\n")
    process = machine.start("--no-rehearse bash train.sh")
    while b"launch 1" not in process.stderr.readline():
        assert process.poll() is None
    machine.wait_for_pause()
    os.killpg(process.pid, signal.SIGHUP)
    machine.unpause()
    assert process.wait(60) == 0
    assert machine.trained_steps()[-1] == 6


@pytest.mark.parametrize("ending", ["", pytest.param("&", marks=pytest.mark.slow)])
def test_ctrl_c_stops_the_script_too(machine, ending):
    machine.workload(fault="pause")
    machine.write("train.sh", f"swift {SFT} {ending}\nwait\ntouch after\n")
    terminal = Terminal(machine, "--no-rehearse bash train.sh")
    machine.wait_for_pause()
    terminal.type("\x03")
    assert terminal.finish() == 130
    assert not (machine.folder / "after").exists()
    assert not machine.processes()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_swiftguard_leaves_nothing_of_a_script(machine, number):
    machine.workload(fault="pause")
    machine.write("train.sh", f"NPROC_PER_NODE=1 swift {SFT} &> log\n")
    process = machine.start("--no-rehearse bash train.sh")
    while b"launch 1" not in process.stderr.readline():
        assert process.poll() is None
    machine.wait_for_pause()
    process.send_signal(number)
    process.communicate(timeout=60)
    wait_until(lambda: not machine.processes())
    assert process.returncode != 0
    assert len(machine.events("launch")) == 1


@pytest.mark.slow
def test_a_search_stops_the_script_at_its_training(machine):
    result = run(machine, f"swift {SFT}\ntouch after\n", "search --recipe r.yaml bash train.sh")
    assert (result.returncode, machine.recipe()["evidence"], machine.trained_steps()) == (0, "first-steps", [])
    assert not (machine.folder / "after").exists()


@pytest.mark.parametrize(("text", "cause"), [(f"swift {SFT}\r\n", "CRLF"), (f"\ufeffswift {SFT}\n", "BOM")])
def test_what_the_shell_would_misread_is_named(machine, text, cause):
    result = run(machine, text)
    assert (result.returncode, cause in result.stderr) == (125, True)
