"""What is already there, where a recipe, an export or a page is to go."""

import os
import shutil
import stat
import time

import pytest
import yaml

from swiftguard.core import UserError
from swiftguard.store import files
from swiftguard.store.files import write_atomically
from swiftguard.store.runs import StateFolder
from tests.fakes.machine import Card, wait_until

SFT = "swift sft --model m --per_device_train_batch_size 2"
GUARD = "--no-rehearse --recipe r.yaml"
EARLIER = "format: 1\ncommand: [swift, sft]\n"
ONLY_THE_BATCH = "--keep max_length --keep zero_stage --keep offload --keep expandable_segments"


@pytest.mark.parametrize(("mode", "kept"), [(0o666, 0o640), (0o777, 0o740)])
def test_a_link_stays_and_its_file_keeps_its_permissions(tmp_path, mode, kept):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text("old")
    file.chmod(0o640)
    link.symlink_to("file")
    write_atomically(link, "new", mode)
    assert (link.is_symlink(), file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (True, "new", kept)


def test_a_pipe_with_no_reader_is_named_and_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_READER_SECONDS", 0)
    os.mkfifo(tmp_path / "p")
    with pytest.raises(UserError, match="nothing reads the pipe"):
        write_atomically(tmp_path / "p", "text")
    assert (tmp_path / "p").is_fifo()


def test_a_pipe_gets_one_recipe(machine):
    machine.install(Card(2200))
    os.mkfifo(pipe := machine.folder / "r.yaml")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert machine.guard(f"{GUARD} {SFT}").returncode == 0
        text = reader.read()
    assert (pipe.is_fifo(), text.count("format: 2"), yaml.safe_load(text)["evidence"]) == (True, 1, "full-run")


@pytest.mark.parametrize("command", ["swift sft train.yaml", SFT, "bash train.sh"])
def test_only_a_recipe_is_replaced_by_one(machine, command):
    config = machine.write("train.yaml", "model: m\n")
    machine.write("train.sh", SFT)
    result = machine.guard(f"--recipe train.yaml {command}")
    assert (result.returncode, config.read_text(), machine.events("launch")) == (125, "model: m\n", [])
    assert "train.yaml is not a recipe" in result.stderr


def test_a_run_that_finishes_replaces_the_earlier_recipe(machine):
    machine.write("r.yaml", EARLIER).chmod(0o600)
    assert machine.guard(f"{GUARD} {SFT}").returncode == 0
    assert machine.recipe()["evidence"] == "full-run"
    assert stat.S_IMODE((machine.folder / "r.yaml").stat().st_mode) == 0o600


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [EARLIER, None])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_fit_that_the_real_run_disproves_leaves_what_was_there(machine, earlier, is_killed):
    path = machine.write("r.yaml", earlier) if earlier else machine.folder / "r.yaml"
    line = f"{GUARD} {ONLY_THE_BATCH} {SFT}"
    machine.install(Card(2200))
    machine.workload(heavy_step=6, fault="pause" if is_killed else None, fault_step=5)
    if is_killed:
        process = machine.start(line)
        machine.wait_for_pause()
        process.kill()
        process.communicate()
        wait_until(lambda: not machine.processes())
        machine.unpause()
    result = machine.guard(line)
    assert (result.returncode, path.read_text() if path.exists() else None) == (123, earlier)
    assert ("the earlier recipe r.yaml is kept" in result.stderr) == bool(earlier)


def test_a_page_replaces_only_a_page(machine):
    machine.guard(f"{GUARD} {SFT}")
    assert [machine.guard(f"report --output {name}").returncode for name in ("page", "page", "r.yaml")] == [0, 0, 125]
    assert machine.recipe()["format"] == 2


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("is_from_before", [False, True])
def test_the_state_folder_is_the_users_alone(machine, is_from_before):
    if is_from_before:
        machine.write(".swiftguard/.gitignore", "*\n").parent.chmod(0o755)
    machine.guard(f"{GUARD} {SFT}")
    assert mode_of(machine.folder / ".swiftguard") == 0o700


def test_a_state_folder_with_other_uses_closes_only_its_own_parts(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "rows.jsonl").touch()
    StateFolder(tmp_path).make_private()
    assert mode_of(tmp_path) == 0o755
    assert mode_of(tmp_path / "runs") == 0o700
    assert mode_of(tmp_path / "remembered") == 0o700


@pytest.mark.slow
def test_a_recipe_that_another_run_wrote_meanwhile_outlasts_a_disproved_fit(machine):
    machine.install(Card(2200))
    machine.workload(heavy_step=6, fault="pause", fault_step=1)
    process = machine.start(f"{GUARD} {ONLY_THE_BATCH} {SFT}")
    machine.wait_for_pause()
    path = machine.write("r.yaml", EARLIER)
    machine.unpause()
    process.communicate()
    assert process.returncode == 123
    assert path.read_text() == EARLIER


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [EARLIER, None])
def test_two_runs_that_finish_with_one_recipe_both_keep_theirs(machine, earlier):
    if earlier:
        machine.write("r.yaml", earlier)
    machine.workload(fault="pause", fault_step=1)
    slower = machine.start(f"{GUARD} {SFT} --output_dir slower", text=True)
    machine.wait_for_pause()
    machine.workload()
    assert machine.guard(f"{GUARD} {SFT} --output_dir faster").returncode == 0
    machine.unpause()
    said = slower.communicate()[1]
    assert slower.returncode == 0
    assert machine.recipe()["command"][-1] == "faster"
    assert "r.yaml was written by another run meanwhile" in said
    assert machine.recipe(said.split("the recipe is ")[1].strip())["command"][-1] == "slower"


def test_a_folder_that_stays_locked_is_written_to_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TURN_SECONDS", 0.2)
    with files.taking_turns(tmp_path / "r.yaml"):
        started = time.monotonic()
        with files.taking_turns(tmp_path / "r.yaml"):
            assert time.monotonic() - started >= 0.2


@pytest.mark.parametrize("name", ["file/r.yaml", "file/new/r.yaml", "r" * 300], ids=["file", "deeper", "long"])
def test_an_unwritable_recipe_is_named_before_any_launch(machine, name):
    machine.write("file", "")
    result = machine.guard(f"--recipe {name} {SFT}")
    assert result.returncode == 125
    assert f"cannot write {name}" in result.stderr
    assert machine.events("launch") == []


def with_a_side_file(machine):
    machine.install(Card(2200))
    machine.write("ds.json", '{"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 2}')
    return f"{GUARD} {SFT} --deepspeed ds.json"


@pytest.mark.slow
@pytest.mark.parametrize(("action", "code"), [("run", 0), ("search", 125)])
def test_a_recipe_that_cannot_be_written_goes_to_the_runs_folder(machine, action, code):
    machine.write("r.files", "in the way")
    result = machine.guard(f"{action} {with_a_side_file(machine)}")
    (path,) = machine.folder.glob(".swiftguard/runs/*/recipe.yaml")
    (side_file,) = machine.recipe(path)["files"]
    assert result.returncode == code
    assert f"The recipe is in {path.relative_to(machine.folder)} instead" in result.stderr
    assert os.path.isfile(side_file)


@pytest.mark.slow
def test_no_command_is_printed_whose_side_file_is_missing(machine):
    machine.workload(fault="pause", fault_step=5)
    process = machine.start(with_a_side_file(machine), text=True)
    wait_until(lambda: (machine.folder / "r.yaml").exists())
    shutil.rmtree(machine.folder / "r.files")
    machine.write("r.files", "in the way")
    machine.write(next(machine.folder.glob(".swiftguard/runs/*")) / "recipe.files", "in the way")
    machine.unpause()
    said = process.communicate()[1]
    assert process.returncode == 0
    assert "to run it without swiftguard" not in said


def test_a_fit_that_cannot_be_remembered_is_trained(machine):
    machine.install(Card(2200))
    machine.write(".swiftguard/remembered", "in the way")
    result = machine.guard(f"{GUARD} {SFT}")
    assert result.returncode == 0
    assert "the next run will search again" in result.stderr
