import json
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from examples.tiny import rig

HOSTILE = ["$(touch pwned)", "`touch pwned`", "it's; touch pwned", "a\ntouch pwned", "*", "", "--x=$HOME\\"]
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['NOTE'], os.getcwd()]))"


def export(folder, *options, **recipe):
    if recipe:
        (folder / "r.yaml").write_text(yaml.safe_dump({"format": 1, "workdir": str(folder), **recipe}))
    argv = [sys.executable, "-m", "swiftguard", "export", "r.yaml", *options]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


def run_line(exported):
    return next(line for line in exported.stderr.splitlines() if "run it with: " in line).partition("run it with: ")[2]


def test_everything_stays_text_in_a_script_which_recreates_its_side_files(tmp_path):
    side, text = tmp_path / "it's gone/ds.json", "\n".join([*HOSTILE, "EOF", "%s"])
    command = [sys.executable, "-c", ECHO, *HOSTILE]
    versions = {"torch": "2\ntouch pwned"}
    export(
        tmp_path, "--output", "t.sh", command=command, env={"NOTE": text}, files={str(side): text}, versions=versions
    )

    printed = subprocess.check_output([tmp_path / "t.sh"], cwd=tmp_path.parent)

    assert json.loads(printed) == [HOSTILE, text, str(tmp_path)]
    assert side.read_text() == text
    assert not list(tmp_path.parent.glob("pwned")) + list(tmp_path.glob("pwned"))


@pytest.mark.parametrize("form", ["shell", "swift"])
def test_a_token_that_was_edited_in_is_left_out(tmp_path, form):
    command = ["swift", "sft", "--model", "m", "--hub_token", "first-t0ken"]
    exported = export(tmp_path, "--as", form, command=command, env={"HF_TOKEN": "second-t0ken"})
    assert exported.returncode == 0
    assert "t0ken" not in exported.stdout + exported.stderr
    assert "--hub_token, HF_TOKEN" in exported.stderr


def test_a_token_in_the_users_own_config_is_left_out(tmp_path):
    (tmp_path / "own.yaml").write_text("model: m\nhub_token: first-t0ken\nENV: {HF_TOKEN: second-t0ken}\n")
    exported = export(tmp_path, "--as", "swift", command=["swift", "sft", "own.yaml"], versions={"ms-swift": "4.6.0"})
    assert yaml.safe_load(exported.stdout) == {"model": "m"}
    assert "t0ken" not in exported.stdout + exported.stderr
    assert "HF_TOKEN, hub_token" in exported.stderr


def test_a_date_may_be_a_key_in_a_config(tmp_path):
    (tmp_path / "own.yaml").write_text("model_kwargs: {2024-01-31: [{2024-02-01: 1}]}\n")
    exported = export(tmp_path, "--as", "swift", command=["swift", "sft", "own.yaml"], versions={"ms-swift": "4.6.0"})
    assert json.loads(yaml.safe_load(exported.stdout)["model_kwargs"]) == {"2024-01-31": [{"2024-02-01": 1}]}


@pytest.mark.parametrize(
    ("version", "name", "words"),
    [("2.6.1", "c.json", ["sft"]), ("3.12.6", "c.yaml", ["sft", "--config"]), ("4.6.0", "c.yaml", ["sft"])],
)
def test_the_config_is_the_one_that_its_version_reads(tmp_path, version, name, words):
    side = str(tmp_path / "r.files/ds.json")
    exported = export(
        tmp_path,
        *("--as", "swift", "--output", f"away/{name}"),
        command=["swift", "sft", "--deepspeed", side, "--max_length", "512"],
        files={side: "{}"},
        versions={"ms-swift": version},
    )
    config = yaml.safe_load((tmp_path / "away" / name).read_text())
    assert config == {"deepspeed": str(tmp_path / "away/c.files/ds.json"), "max_length": 512}
    assert Path(config["deepspeed"]).read_text() == "{}"
    assert f"side file {config['deepspeed']}" in exported.stderr
    assert shlex.split(run_line(exported))[3:] == ["swift", *words, str(tmp_path / "away" / name)]


def with_a_side_file(side, text):
    return {"command": ["swift", "sft", "--deepspeed", str(side)], "files": {str(side): text}}


def test_a_config_export_takes_a_side_file_as_it_was_edited(tmp_path):
    side = tmp_path / "ds.json"
    side.write_text('{"overlap_comm": true, "hub_token": "first-t0ken"}')
    export(tmp_path, "--as", "config", "--output", "to/c.yaml", **with_a_side_file(side, "{}"))
    assert json.loads((tmp_path / "to/c.files/ds.json").read_text()) == {"overlap_comm": True}


def test_a_second_config_export_replaces_the_side_files_of_the_first(tmp_path):
    for text in ("{}", '{"overlap_comm": true}'):
        export(tmp_path, "--as", "config", "--output", "to/c.yaml", **with_a_side_file(tmp_path / "ds.json", text))
    assert (tmp_path / "to/c.files/ds.json").read_text() == text


def test_a_script_that_failed_to_write_its_side_file_writes_it_the_next_time(tmp_path):
    side = tmp_path / "r.files/ds.json"
    export(tmp_path, "--output", "t.sh", command=["cat", str(side)], files={str(side): '{"a": 1}'})
    failed = subprocess.run(
        [tmp_path / "t.sh"], capture_output=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3, 3))
    )
    assert failed.returncode != 0
    assert subprocess.check_output([tmp_path / "t.sh"]) == b'{"a": 1}'


@pytest.mark.parametrize(
    ("options", "command", "said"),
    [
        (["--as", "swift"], ["make", "train"], "--as shell"),
        (["--as", "swift", "--output", "c.txt"], ["swift", "sft"], "Name it c.yaml"),
        (["--output", "r.yaml"], ["swift", "sft"], "the recipe itself"),
        (["--as", "swift", "--output", "own.yaml"], ["swift", "sft", "own.yaml"], "command reads"),
        (["--output", "rows.jsonl"], ["swift", "sft", "own.yaml"], "command reads"),
        ([], "swift sft", "must be a list"),
    ],
)
def test_bad_input(tmp_path, options, command, said):
    (tmp_path / "own.yaml").write_text("dataset: rows.jsonl\n")
    (tmp_path / "rows.jsonl").write_text("{}\n")
    exported = export(tmp_path, *options, command=command, versions={"ms-swift": "4.6.0"})
    assert (exported.returncode, exported.stdout) == (125, "")
    assert said in exported.stderr


@pytest.mark.extended
@pytest.mark.parametrize("env", [pytest.param(env, marks=pytest.mark.trainer(env=env)) for env in ("swift4", "swift3")])
def test_both_exports_train_alike(trainer, env):
    rows = (trainer.folder / "late.jsonl").read_text().splitlines(keepends=True)
    (trainer.folder / "rows.jsonl").write_text("".join(rows[96:120]))
    command = ["rows.jsonl" if word == "late.jsonl" else word for word in rig.LATE_OOM]
    assert trainer.guarded("search", "--memory-limit", "2600MiB", "--recipe", "r.yaml", *command).returncode == 0
    assert trainer.recipe()["settings"]["batch_size"] < 12
    export(trainer.folder, "--as", "shell", "--output", "train.sh")
    config = export(trainer.folder, "--as", "swift", "--output", "train.yaml")

    for argv in (["./train.sh"], ["sh", "-c", run_line(config)]):
        done = trainer.plain(*argv, limit_mib=2600)
        assert done.returncode == 0, done.stderr[-3000:]

    steps = rig.logged_steps(trainer.folder / "out")
    assert [step for step, _ in steps] == [1, 2, 1, 2]
    assert [loss for _, loss in steps[:2]] == pytest.approx([loss for _, loss in steps[2:]], abs=1e-5)
