import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from swiftguard.cluster.checking import check_plan
from swiftguard.cluster.plan import Target, read_plan
from swiftguard.core import GIB, Policy, UserError
from swiftguard.report.console import Console

REPOSITORY = Path(__file__).parents[2]
PLAN = """\
format: 1
targets:
  - {name: cpu, gpus: 0, memory_limit: 3GiB}
jobs:
  - name: lora
    command: swift sft --model m
"""
BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{before}'] * 9)}]\n" for before, name in zip("abcdefgh", "bcdefghi", strict=True)
)


def plan_of(folder, text):
    (folder / "plan.yaml").write_text(text)
    return read_plan(folder / "plan.yaml")


def nightly(folder, text, *options, start="from swiftguard.cli import main; main()"):
    (folder / "plan.yaml").write_text(text)
    argv = [sys.executable, "-c", start, "nightly", *options, "plan.yaml"]
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)


def test_defaults_and_paths_are_relative_to_the_plan(tmp_path):
    plan = plan_of(tmp_path, PLAN + "    workdir: sub\n")
    (pair,) = plan.pairs
    assert (plan.output, plan.timeout) == (tmp_path / "nightly", 1800)
    assert (pair.name, pair.target) == ("lora--cpu", Target("cpu", 0, None, 3 * GIB))
    assert pair.job.command.cwd == str(tmp_path / "sub")


@pytest.mark.parametrize(
    "command",
    [
        "[A=1, swift, sft, --save_strategy, no, --lr, 1.10, --system, a | b]",
        "|\n      A=1 swift sft \\\n        --save_strategy no \\\n        --lr 1.10 --system 'a | b'\n",
        ">\n      A=1 swift sft \\\n      --save_strategy no \\\n      --lr 1.10 --system 'a | b'\n",
    ],
)
def test_a_command_keeps_its_words_as_typed(tmp_path, command):
    found = plan_of(tmp_path, PLAN.replace("swift sft --model m", command)).pairs[0].job.command
    assert found.argv == ("swift", "sft", "--save_strategy", "no", "--lr", "1.10", "--system", "a | b")
    assert found.env == {"A": "1"}


def test_a_jobs_limits_replace_the_plans(tmp_path):
    limits = "keep: max_length, offload\nheadroom: 20\nmax_token_loss: 2.5%\n"
    own = "  - {name: own, command: swift sft, keep: [], max_data_loss: 0}\n"
    inheriting, replacing = (pair.job.policy for pair in plan_of(tmp_path, limits + PLAN + own).pairs)
    assert inheriting == Policy(train=False, keep=("max_length", "offload"), headroom=0.2, max_token_loss=0.025)
    assert replacing == Policy(train=False, headroom=0.2, max_token_loss=0.025, max_data_loss=0)


@pytest.mark.parametrize(
    ("plans", "jobs", "required"),
    [
        ("", "", []),
        ("True", "", ["cpu", "L4"]),
        ("", "yes", ["cpu", "L4"]),
        ("true", "false", []),
        ("true", "[]", []),
        ("[cpu]", "l4", ["L4"]),
    ],
)
def test_where_a_job_must_fit(tmp_path, plans, jobs, required):
    text = PLAN.replace("jobs:", "  - {name: L4, gpus: 1}\njobs:") + f"    must_fit: {jobs}\nmust_fit: {plans}\n"
    assert [pair.target.name for pair in plan_of(tmp_path, text).pairs if pair.must_fit] == required


def test_only_takes_the_name_of_a_job(tmp_path):
    plan_of(tmp_path, PLAN + "  - {name: Full, command: x}\n")
    assert [pair.name for pair in read_plan(tmp_path / "plan.yaml", ["full"]).chosen] == ["Full--cpu"]
    with pytest.raises(UserError, match=r"'lroa' is not a job\. The nearest is 'lora'"):
        read_plan(tmp_path / "plan.yaml", ["lroa"])


@pytest.mark.parametrize(
    ("more", "code", "said"),
    [
        ("    must_fit: true\n", 0, "valid: 2 searches, of which 2 must fit"),
        ("  - {name: far, command: ./elsewhere}\n", 0, "warning: far cannot run on this machine"),
        ("  - {name: script, command: bash plan.yaml}\n", 0, "valid: 4 searches"),
        ("  - {name: idle, command: sleep 1}\n", 1, "idle on cpu: sleep is not a training command"),
        ("    effective_batch: 6\n", 1, "lora on many: .* among 4 ranks"),
        ("    workdir: gone\n", 1, "gone does not exist"),
        ("  - {name: z, command: swift sft --model m --deepspeed plan.yaml/z.json}\n", 1, "z on many: .*z.json"),
    ],
)
def test_a_check_finds_what_a_night_would_and_writes_nothing(tmp_path, capsys, more, code, said):
    plan = plan_of(tmp_path, PLAN.replace("jobs:", "  - {name: many, gpus: 2, nodes: 2}\njobs:") + more)
    assert check_plan(plan, Console()) == code
    assert re.search(said, capsys.readouterr().err)
    assert os.listdir(tmp_path) == ["plan.yaml"]


@pytest.mark.slow
@pytest.mark.parametrize(("more", "code"), [("", 0), ("novelty: 1\n", 125), ("output: plan.yaml\n", 125)])
def test_a_check_needs_no_ray(tmp_path, more, code):
    start = "import sys; sys.modules['ray'] = None; import swiftguard.__main__"
    assert nightly(tmp_path, PLAN + more, "--check", start=start).returncode == code


def test_jobs_share_keys_through_a_merge(tmp_path):
    text = PLAN.replace("- name", "- &base\n    env: {USE_HF: 1}\n    name") + "  - {<<: *base, name: 4090}\n"
    job = plan_of(tmp_path, text).pairs[1].job
    assert (job.name, job.command.env) == ("4090", {"USE_HF": "1"})


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("memory_limit", "memory_limt", r"line 3, targets\[0\].memory_limt: unknown key .* nearest is 'memory_limit'"),
        ("jobs:", "job:", "unknown key 'job'. The nearest is 'jobs'"),
        ("model m\n", "model m\n  - {name: LoRA, command: x}\n", r"line 7, jobs\[1\].name: .* duplicate .* line 5"),
        ("model m\n", "model m\n    command: x\n", "line 7: the key 'command' is given twice"),
        ("name: lora", "name: ../../etc/x", r"line 5, jobs\[0\].name: .* inside the output folder"),
        ("name: cpu", "name: /tmp/x", r"targets\[0\].name: .* inside the output folder"),
        ("name: lora", f"name: {'x' * 101}", "over 100 bytes"),
        ("3GiB", "24", r"line 3, targets\[0\].memory_limit: '24' is not a size"),
        ("gpus: 0", "gpus: -1", "not a whole number of 0 or more"),
        ("gpus: 0", "gpus: 0, accelerator: A100", "has none"),
        ("format: 1", "format: 2\nnovelty: 1", "Upgrade"),
        ("format: 1", "timeout: 1h", "`format` is missing"),
        ("format: 1", "format: 1\ntimeout: soon", "line 2, timeout: 'soon' is not a duration"),
        ("--model m", "--model 'm", "quote is not closed"),
        ("--model m", "--model m | tee log", "no shell reads it"),
        ("swift sft --model m", "A=1", "names no program"),
        ("swift sft --model m", "[swift, {a: b}]", r"command\[1\]: it must be plain text"),
        ("model m\n", "model m\n    env: {A-B: 1}\n", "not the name of a variable"),
        ("format: 1", "format: 1\nkeep: [max_lenght]", r"line 2, keep\[0\]: .* nearest is 'max_length'"),
        ("format: 1", "format: 1\nkeep: {max_length: true}", "line 2, keep: it must be plain text"),
        ("format: 1", "format: 1\nheadroom: 100", "line 2, headroom: .* under 100 percent"),
        ("model m\n", "model m\n    max_data_loss: -1\n", r"jobs\[0\].max_data_loss: '-1' is not a percentage"),
        ("model m\n", "model m\n    max_token_loss: all\n", r"jobs\[0\].max_token_loss: 'all' is not a percentage"),
        ("format: 1", "format: 1\nmust_fit: ture", "line 2, must_fit: 'ture' is not a target.* Write true, false"),
        ("model m\n", "model m\n    must_fit: [cpu, gpu]\n", r"line 7, jobs\[0\].must_fit\[1\]: .* nearest is 'cpu'"),
        ("format: 1\n", BOMB, "aliases"),
    ],
)
def test_a_bad_plan_names_the_place(tmp_path, old, new, said):
    with pytest.raises(UserError, match=said):
        plan_of(tmp_path, PLAN.replace(old, new))


def test_a_plan_from_a_pipe_is_relative_to_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader, writer = os.pipe()
    with open(writer, "w") as pipe:
        pipe.write(PLAN)
    with open(reader):
        assert read_plan(Path(f"/dev/fd/{reader}")).output == tmp_path / "nightly"


def test_two_pairs_cannot_share_a_recipe(tmp_path):
    targets = "targets: [{name: c, gpus: 0}, {name: b--c, gpus: 0}]"
    with pytest.raises(UserError, match="would share the recipe a--b--c"):
        plan_of(tmp_path, f"format: 1\n{targets}\njobs: [{{name: a, command: x}}, {{name: a--b, command: x}}]")


@pytest.mark.parametrize("path", ["examples/nightly/plan.yaml", "recipes/plan.yaml"])
def test_the_plans_that_are_shipped_are_valid(path):
    assert read_plan(REPOSITORY / path).pairs


def test_a_bad_plan_starts_nothing(tmp_path):
    done = nightly(tmp_path, PLAN + "  - {name: late, comand: x}\n")
    assert (done.returncode, done.stdout) == (125, "")
    assert "jobs[1].comand" in done.stderr
    assert os.listdir(tmp_path) == ["plan.yaml"]


def test_without_ray_it_names_the_extra(tmp_path):
    done = nightly(tmp_path, PLAN, start="import sys; sys.modules['ray'] = None; import swiftguard.__main__")
    assert done.returncode == 125
    assert "pip install 'swiftguard[cluster]'" in done.stderr


def test_an_address_where_nothing_listens(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        done = nightly(tmp_path, PLAN, "--address", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert done.returncode == 125
    assert "no Ray cluster answers" in done.stderr


@pytest.mark.parametrize("word", ["--help", "true"])
def test_other_commands_do_not_pay_for_these(word):
    argv = [sys.executable, "-X", "importtime", "-m", "swiftguard", word]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"ray", "jinja2", "yaml"}
