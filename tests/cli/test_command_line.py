import json
import subprocess
import sys

import pytest

import swiftguard
from tests.fakes.machine import SWIFTGUARD, Card
from tests.fakes.terminal import Terminal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("no-such-program", 127, "command not found"),
        ("./notes.txt", 126, "not executable"),
        ("./lost-interpreter", 127, "#! line"),
        ("", 125, "no command"),
        ("--frobnicate true", 125, "--frobnicate"),
        ("--memory-limit lots true", 125, "not a size"),
        ("--keep colour true", 125, "--keep"),
        ("search true", 125, "nothing to search"),
        ("explain bash notes.txt", 125, "--run-script"),
        ("diagnose missing.log", 125, "missing.log"),
        ("replay notes.txt", 125, "the recipe notes.txt"),
        ("--state-dir notes.txt swift sft --model m", 125, "cannot write"),
    ],
)
def test_bad_input_is_named(machine, line, code, cause):
    machine.write("notes.txt", "some words\n")
    machine.write("lost-interpreter", "#!/no/such/python\n").chmod(0o755)
    result = machine.guard(line)
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("fault", "code"), [(None, 0), ("error", 3)])
def test_a_full_standard_error_keeps_the_exit_code(machine, fault, code):
    machine.workload(fault=fault)
    with open("/dev/full", "w") as full:
        result = machine.guard("--no-rehearse swift sft --model m", capture_output=False, stderr=full)
    assert result.returncode == code


@pytest.mark.parametrize("line", ["export r.yaml", "diagnose r.yaml", "explain true", "report results.json", "--help"])
def test_a_full_standard_output_is_one_line(machine, line):
    machine.write("r.yaml", "format: 1\ncommand: [a]\n")
    machine.write("results.json", '{"format": 1, "date": "2026-01-31T00:00:00+00:00", "results": []}')
    with open("/dev/full", "w") as full:
        result = machine.guard(line, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count("\n")) == (125, 1)
    assert "No space left on device" in result.stderr


@pytest.mark.parametrize("line", ["true", "explain swift sft"])
def test_a_deleted_folder_is_one_line(machine, line):
    script = 'mkdir gone && cd gone && rmdir ../gone && exec "$@"'
    result = machine.plain("sh", "-c", script, "sh", *SWIFTGUARD, *line.split())
    assert (result.returncode, result.stderr.count("\n")) == (125, 1)
    assert "the current folder has been deleted" in result.stderr


@pytest.mark.parametrize("module", ["click", "psutil", "swiftguard.run.controller"])
def test_ctrl_c_during_start_up_is_no_traceback(machine, module):
    start = (
        "import runpy, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda kind, what: kind == 'import' and what[0] == {module!r} and signal.raise_signal(2))\n"
        "runpy.run_module('swiftguard')"
    )
    result = machine.plain(sys.executable, "-c", start, "swift", "sft", "--model", "m")
    assert (result.returncode, result.stderr, machine.events("launch")) == (130, "", [])


def test_options_end_at_the_command(machine):
    assert machine.guard("--headroom 5 echo --help --headroom 7 search").stdout == "--help --headroom 7 search\n"
    assert machine.guard("-- search").returncode == 127


def test_options_are_variables_too(machine):
    variables = {"SWIFTGUARD_NO_REHEARSE": "1", "SWIFTGUARD_STATE_DIR": "state", "SWIFTGUARD_MEMORY_LIMIT": "7GiB"}
    assert (
        machine.guard("--recipe r.yaml swift sft --model m", env=variables | {"SWIFTGUARD_RECIPE": "x"}).returncode == 0
    )
    assert (machine.recipe()["memory"]["limit_gib"], len(machine.events("launch"))) == (7, 1)
    assert {path.name for path in machine.folder.iterdir()} == {"r.yaml", "state", "output"}


def test_an_unknown_command_runs_once_and_is_diagnosed(machine):
    machine.install(Card(1000))
    result = machine.guard("python -c", "import simulated_trainer; simulated_trainer.script()")
    assert (result.returncode, len(machine.events("launch"))) == (1, 1)
    assert "swiftguard: out of GPU memory in the load phase" in result.stderr


@pytest.mark.parametrize(
    ("line", "is_told"),
    [("./tune run", True), ("python tune", True), ("flock . python tune", True), ("echo began", False)],
)
def test_a_python_program_that_is_not_guarded_is_told_so_at_the_start(machine, line, is_told):
    machine.write("tune", "#!/usr/bin/env python\nprint('began')\n").chmod(0o755)
    result = machine.guard(line, capture_output=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert (result.returncode, result.stdout.endswith("began\n")) == (0, True)
    assert ("this command is not guarded" in result.stdout) == is_told


def test_version(machine):
    assert machine.guard("--version").stdout == f"swiftguard {swiftguard.__version__}\n"


@pytest.mark.parametrize(("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(machine, variables, has_colour):
    machine.env |= variables
    terminal = Terminal(machine, "no-such-program")
    terminal.finish()
    assert ("\x1b[" in terminal.screen) == has_colour


@pytest.mark.parametrize(
    ("typed", "offered"), [("se", "search"), ("search --mem", "--memory-limit"), ("--mem", "--memory-limit")]
)
def test_shell_completion(machine, typed, offered):
    words = {"COMP_WORDS": f"swiftguard {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert machine.guard("", env={"_SWIFTGUARD_COMPLETE": "bash_complete", **words}).stdout == f"plain,{offered}\n"


@pytest.mark.parametrize(("stage", "read", "warned"), [("3.0", 3, False), ('"n/a"', 0, True)])
def test_a_zero_stage_is_never_misread_silently(machine, stage, read, warned):
    machine.write("zero.json", f'{{"zero_optimization": {{"stage": {stage}}}}}')
    explanation = json.loads(machine.guard("explain --json swift sft --model m --deepspeed zero.json").stdout)
    assert (explanation["zero_stage"], "not 0, 1, 2 or 3" in str(explanation["warnings"])) == (read, warned)


def test_explain_trains_nothing_and_imports_nothing_heavy(machine):
    line = ["explain", "--json", "MAX_PIXEL=9", "swift", "sft", "--model", "m", "--per_device_train_batch_size", "4"]
    result = machine.plain(sys.executable, "-X", "importtime", "-m", "swiftguard", *line)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"torch", "ray", "jinja2"})
    assert "MAX_PIXEL" in json.loads(result.stdout)["warnings"][0]
    assert not list(machine.folder.iterdir())


@pytest.mark.parametrize(
    ("options", "flags", "rehearsal", "guard"),
    [
        ("", "", "in the real launch", "on: heavy batches are split, and"),
        ("--no-rehearse", "", "none, since --no-rehearse", "on: heavy batches are split, and"),
        ("--no-step-guard", "", "in a launch of its own", "off, since --no-step-guard"),
        ("--keep batch_size", "", "in the real launch", "on: a step that runs out of memory is done again, but no"),
        ("", "--deepspeed zero2", "in the real launch", "on: heavy batches are split, and"),
        ("", "--streaming true", "in a launch of its own", "on: a step that runs out of memory is done again, but no"),
        ("", "--torch_compile true", "in a launch of its own", "off, since"),
    ],
)
def test_explain_says_which_way_a_command_goes(machine, options, flags, rehearsal, guard):
    line = f"{options} swift sft --model m --per_device_train_batch_size 4 {flags}"
    explanation = json.loads(machine.guard(f"explain --json {line}").stdout)
    assert explanation["rehearsal"].startswith(rehearsal)
    assert explanation["step_guard"].startswith(guard)


@pytest.mark.parametrize("option", ["", "--verbose"])
def test_verbose_shows_each_launchs_command(machine, option):
    result = machine.guard(f"{option} --no-rehearse swift sft --model m")
    before_the_end = result.stderr.partition("finished")[0]
    assert (result.returncode, "swift sft --model m" in before_the_end) == (0, bool(option))
