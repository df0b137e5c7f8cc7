"""What the docs offer as public works, tried only as a user would. README.md says what other tests cover."""

import importlib.metadata
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

import swiftguard
from swiftguard.cli import main
from tests.compatibility import surface
from tests.compatibility.surface import assert_has

STORED = Path(__file__).parent / "format-1"
SFT = "swift sft --model m --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
DEFAULTS = {
    "rehearse": True,
    "fastest": False,
    "memory_limit": None,
    "headroom": 0.1,
    "keep": [],
    "max_data_loss": 0.05,
    "min_length": 512,
    "min_pixels": 200704,
    "max_trials": 12,
}


@pytest.fixture(params=["options", pytest.param("variables", marks=pytest.mark.slow)])
def given(request, machine):
    """Runs a subcommand with some options, spelt in one of the two ways. True is a flag, and a list repeats one."""

    def run(subcommand, rest, options, **others):
        words, env = [], {}
        for name, value in options.items():
            values = value if isinstance(value, list) else [value]
            if request.param == "options":
                words += [f"--{name}" if each is True else f"--{name}={each}" for each in values]
            else:
                env[f"SWIFTGUARD_{name.upper().replace('-', '_')}"] = " ".join(map(str, values))
        return machine.guard(" ".join([subcommand, *words, rest]), env=env, **others)

    return run


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def journal(state):
    (path,) = state.glob("runs/*/journal.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_policy(state, expected):
    policy = journal(state)[0]["policy"]
    policy["keep"].sort()
    assert {name: policy[name] for name in expected} == expected


def test_the_package(machine):
    package = importlib.metadata.distribution("swiftguard")
    assert package.entry_points["swiftguard"].load() is main
    assert any(re.match(r"ray\b.*extra == .cluster.", requirement) for requirement in package.requires)
    assert "swiftguard.pth" in map(str, package.files)
    script = Path(sys.executable).with_name("swiftguard")
    assert output_of(machine.plain(script, "--version")) == f"swiftguard {swiftguard.__version__}\n"


def test_help_names_the_subcommands(machine):
    assert_has(output_of(machine.guard("--help")).split(), " ".join([*surface.OPTIONS, "--version"]))


@pytest.mark.slow
@pytest.mark.parametrize("subcommand", surface.OPTIONS)
def test_help_names_the_options(machine, subcommand):
    text = output_of(machine.guard(f"{subcommand} -h"))
    assert_has(re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE), f"{surface.OPTIONS[subcommand]} --help")
    assert subcommand != "nightly" or re.search(r"default:\s+10m", text)


def test_the_defaults_and_the_files_of_a_run(machine):
    machine.workload(row=2500, heavy_step=5)
    output_of(machine.guard(f"run USE_HF=1 {SFT} --hub_token s3cret-t0ken --save_steps 2"))
    state = machine.folder / ".swiftguard"
    assert_policy(state, DEFAULTS)
    records = journal(state)
    assert_has([record["record"] for record in records], "start real outcome verdict end")
    assert {record["format"] for record in records} == {1}
    (run,), (remembered,) = state.glob("runs/*"), state.glob("remembered/*.json")
    assert re.fullmatch(rf"\d{{8}}[\d.-]+-{remembered.stem}\w?-\d+", run.name)
    output_of(machine.guard("report"))
    assert_has([path.name for path in run.iterdir()], "journal.jsonl launch-1.log recipe.yaml report.html")
    recipe = machine.recipe(run / "recipe.yaml")
    surface.assert_recipe(recipe)
    assert_has(next(trial for trial in recipe["trials"] if trial["kind"] == "real"), "phase step")
    assert (recipe["env"]["USE_HF"], recipe["omitted_secrets"]) == ("1", ["--hub_token"])
    assert (recipe["framework"], recipe["evidence"]) == ("ms-swift", "full-run")


def test_the_options_of_a_search(machine, given):
    knobs = sorted(surface.KNOBS.split())
    options = {"recipe": "r.yaml", "state-dir": "state", "memory-limit": "7GiB", "no-rehearse": True, "keep": knobs}
    options |= {"headroom": 20, "max-data-loss": 1, "min-length": 64, "min-pixels": 3136, "max-trials": 3}
    output_of(given("run", SFT, options))
    expected = {"memory_limit": 7 << 30, "rehearse": False, "keep": knobs, "headroom": 0.2, "max_data_loss": 0.01}
    assert_policy(machine.folder / "state", expected | {"min_length": 64, "min_pixels": 3136, "max_trials": 3})
    assert machine.recipe()["command"] == SFT.split()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "meant"), [("7G", 7 << 30), ("7GB", 7 * 10**9)])
def test_sizes_and_a_search_that_does_not_train(machine, given, size, meant):
    output_of(given("search", f"-- {SFT}", {"memory-limit": size, "fastest": True, "recipe": "r.yaml"}))
    assert_policy(machine.folder / ".swiftguard", {"memory_limit": meant, "fastest": True})
    assert (machine.recipe()["evidence"], machine.trained_steps()) == ("first-steps", [])


@pytest.mark.slow
def test_replay_trains(machine, given):
    machine.write("r.yaml", json.dumps({"format": 1, "command": SFT.split()}))
    output_of(given("replay", "r.yaml", {"state-dir": "state", "max-trials": 3}))
    assert_policy(machine.folder / "state", {"max_trials": 3})
    assert machine.trained_steps() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("sh -c 'exit 7'", 7),
        ("sh -c 'kill -TERM $$'", 128 + 15),
        (f"search {SFT}", 123),
        ("--headroom lots true", 125),
        ("./notes.txt", 126),
        ("no-such-program", 127),
    ],
)
def test_exit_codes(machine, line, code):
    machine.workload(weights=100_000)
    machine.write("notes.txt", "some words\n")
    assert machine.guard(line).returncode == code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "framework", "keys"),
    [
        ("python train.py --per_device_train_batch_size 4", "hf-trainer", surface.EXPLAIN_TRAINING),
        ("true", None, surface.EXPLAIN),
    ],
    ids=["a Trainer script", "no training"],
)
def test_explain(machine, command, framework, keys):
    machine.write("train.py", "from transformers import Trainer\n")
    explanation = json.loads(output_of(machine.guard(f"explain --json {command}")))
    assert_has(explanation, keys)
    assert explanation["framework"] == framework


def test_explain_runs_a_script(machine, given):
    machine.write("train.sh", f"{SFT}\n")
    explanation = json.loads(output_of(given("explain", "bash train.sh", {"json": True, "run-script": True})))
    assert_has(explanation, surface.EXPLAIN_TRAINING)
    assert (explanation["framework"], explanation["effective_batch"]) == ("ms-swift", 8)


def test_diagnose_reads_standard_input(given):
    log = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    diagnosis = json.loads(output_of(given("diagnose", "-", {"json": True}, input=log)))
    assert_has(diagnosis, surface.DIAGNOSE)
    assert (diagnosis["kind"], diagnosis["requested_gib"]) == ("gpu_oom", 2)


def test_export_puts_side_files_beside_its_output(machine, given):
    output_of(given("export", str(STORED / "resumed/recipe.yaml"), {"as": "swift", "output": "train.yaml"}))
    (side_file,) = machine.folder.glob("train.files/*")
    assert machine.recipe("train.yaml")["deepspeed"] == str(side_file)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["", "state", "state/runs/one", "night", "night/results.json"])
def test_what_report_takes(machine, given, what):
    shutil.copytree(STORED / "resumed", machine.folder / "state/runs/one")
    shutil.copytree(STORED / "night", machine.folder / "night")
    output_of(given("report", what, {"state-dir": "state", "output": "page.html"}))
    assert ("a row has no labels" in (machine.folder / "page.html").read_text()) == ("night" in what)


@pytest.mark.slow
def test_the_options_of_a_night(machine, given):
    plan = shutil.copy(STORED / "night/plan.yaml", machine.folder)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name, value in (("wait-for-nodes", "soon"), ("address", f"127.0.0.1:{deaf.getsockname()[1]}")):
            result = given("nightly", plan, {name: value})
            assert (result.returncode, value in result.stderr) == (125, True), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(machine, shell):
    script = output_of(machine.guard("", env={"_SWIFTGUARD_COMPLETE": f"{shell}_source"}))
    assert f"_SWIFTGUARD_COMPLETE={shell}_complete" in script
