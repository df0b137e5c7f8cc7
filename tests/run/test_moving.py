"""Recipes and shell exports that are moved or copied, with their project or without."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.fakes.machine import SWIFTGUARD
from tests.run.projects import batches, with_a_plan

pytestmark = pytest.mark.slow
BOTH = pytest.mark.parametrize("name", ["r.yaml", "t.sh"])


@pytest.fixture
def project(machine):
    with_a_plan(machine)
    assert machine.guard("export r.yaml --output t.sh").returncode == 0
    return machine.folder


def run_from_elsewhere(machine, path, *options):
    machine.folder = machine.state.with_name("elsewhere")
    machine.folder.mkdir(exist_ok=True)
    return machine.plain(*(("sh",) if path.suffix == ".sh" else (*SWIFTGUARD, "replay", *options)), path)


def assert_trained_in(folder, machine, result):
    assert result.returncode == 0, result.stderr
    assert batches(machine) == [6]
    assert [path.parent for path in machine.state.parent.rglob("a")] == [folder]


@BOTH
@pytest.mark.parametrize("place", ["new", "12:30", "it's $(here) *"])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_with_its_project_it_trains_in_the_new_place(machine, project, name, place, carry):
    carry(project, new := project.with_name(place))
    shutil.rmtree(project / "r.files", ignore_errors=True)
    result = run_from_elsewhere(machine, new / name)
    assert_trained_in(new, machine, result)
    assert f"training in {new}\n" in result.stderr
    assert not (project / "r.files").exists()


@BOTH
def test_a_copy_of_it_alone_trains_in_its_workdir(machine, project, name):
    (spool := project.with_name("spool")).mkdir()
    shutil.copy(project / name, spool)
    assert_trained_in(project, machine, run_from_elsewhere(machine, spool / name))


def test_a_recipe_in_the_state_folder_and_an_export_in_a_subfolder_move_too(machine):
    with_a_plan(machine, "--no-rehearse")
    (recipe,) = (path.relative_to(machine.folder) for path in machine.folder.glob(".swiftguard/runs/*/recipe.yaml"))
    machine.guard(f"export {recipe} --output jobs/t.sh")
    new = shutil.move(machine.folder, machine.folder.with_name("new"))
    assert_trained_in(new, machine, run_from_elsewhere(machine, new / recipe))
    for name in (".swiftguard", "a"):
        shutil.rmtree(new / name)
    machine.forget_events()
    assert_trained_in(new, machine, run_from_elsewhere(machine, new / "jobs/t.sh"))


def test_workdir_chooses_another_folder(machine, project):
    other = shutil.copytree(project, project.with_name("other"), ignore=shutil.ignore_patterns("r.*"))
    result = run_from_elsewhere(machine, project / "r.yaml", "--workdir", "../other")
    assert_trained_in(other, machine, result)
    assert f"training in {other}\n" in result.stderr


def test_a_workdir_that_is_not_there_is_named(machine):
    machine.write("r.yaml", "format: 2\ncommand: [swift, sft]\n")
    result = machine.guard("replay --workdir nowhere r.yaml")
    assert result.returncode == 125
    assert "'nowhere' does not exist" in result.stderr


def test_a_project_with_a_colon_in_its_name_gets_its_plan(machine):
    machine.folder = shutil.move(machine.folder, machine.folder.with_name("12:30"))
    with_a_plan(machine)
    recipe = machine.recipe()
    assert_trained_in(machine.folder, machine, machine.plain(*recipe["command"], env=recipe["env"]))


def test_a_colon_on_the_way_to_the_plan_is_an_error(machine, project):
    refused = machine.guard("export r.yaml --output 12:30/t.sh")
    assert refused.returncode == 125
    assert "cannot hold a colon" in refused.stderr
    machine.guard("export r.yaml --output ../jobs/t.sh")
    jobs = shutil.move(project.with_name("jobs"), project.with_name("12:30"))
    result = run_from_elsewhere(machine, jobs / "t.sh")
    assert result.returncode == 125
    assert "cannot hold the colon" in result.stderr


@pytest.mark.parametrize("lost", ["", "sitecustomize.py", "plan.json", "swiftguard_runtime"])
def test_a_script_never_trains_without_its_plan_and_an_export_writes_it_again(machine, project, lost):
    (folder,) = project.glob("r.files/plan-*")
    (folder / lost).rename(project / "lost")
    result = machine.plain("sh", "t.sh")
    assert result.returncode == 125
    assert "r.files" in result.stderr
    assert "Traceback" not in result.stderr
    assert batches(machine) == []
    machine.guard("export r.yaml")
    assert_trained_in(project, machine, machine.plain("sh", "t.sh"))


def test_the_line_of_a_config_export_never_trains_without_its_plan(machine):
    machine.write("r.yaml", "format: 2\ncommand: [swift, sft, --model, m]\nplan: {rows: 1}\n")
    line = machine.guard("export r.yaml --as config --output c.yaml").stderr.split("run it with: ")[1].splitlines()[0]
    assert machine.plain("sh", "-c", line).returncode == 0
    shutil.rmtree(machine.folder / "c.files")
    result = machine.plain("sh", "-c", line)
    assert result.returncode != 0
    assert "c.files/plan-" in result.stderr


@BOTH
def test_a_side_file_that_names_another_follows_it(machine, name):
    inner, outer = (str(machine.folder / "r.files" / name) for name in ("ds-1.json", "c-2.yaml"))
    code = "import sys; print(open(sys.argv[1]).read())"
    files = {inner: "{}", outer: f"deepspeed: {inner}\n"}
    recipe = {"command": [sys.executable, "-c", code, outer], "workdir": str(machine.folder), "files": files}
    machine.write("r.yaml", json.dumps({"format": 2, "written_to": "r.yaml", **recipe}))
    machine.guard("export r.yaml --output t.sh")
    machine.guard("replay r.yaml")
    Path(outer).write_text(f"deepspeed: {inner}\nrate: 5\n")
    new = shutil.move(machine.folder, machine.folder.with_name("a b"))
    found = yaml.safe_load(run_from_elsewhere(machine, new / name).stdout)
    assert found == {"deepspeed": f"{new}/r.files/ds-1.json", "rate": 5}
    (new / "r.files/c-2.yaml").write_text("deepspeed: /tuned/ds-1.json\n")
    assert yaml.safe_load(run_from_elsewhere(machine, new / name).stdout) == {"deepspeed": "/tuned/ds-1.json"}


@BOTH
def test_an_absolute_path_into_the_earlier_workdir_is_named(machine, name):
    machine.guard(f"--no-rehearse --recipe r.yaml swift sft --model m --output_dir {machine.folder}/out")
    machine.guard("export r.yaml --output t.sh")
    warning = f"{machine.folder}/out is used as typed"
    old = machine.folder
    assert warning not in run_from_elsewhere(machine, old / name).stderr
    assert warning in run_from_elsewhere(machine, shutil.copytree(old, old.with_name("new")) / name).stderr


@BOTH
def test_an_edited_workdir_is_what_runs(machine, project, name):
    other = shutil.copytree(project, project.with_name("other"))
    machine.write("r.yaml", yaml.safe_dump(machine.recipe() | {"workdir": str(other)}))
    machine.guard("export r.yaml --output t.sh")
    assert_trained_in(other, machine, run_from_elsewhere(machine, project / name))


def test_a_recipe_with_no_local_input_that_is_filed_away_keeps_its_workdir(machine):
    machine.guard("--no-rehearse --recipe r.yaml swift sft --model m")
    project = machine.folder
    (project / "recipes").mkdir()
    shutil.move(project / "r.yaml", project / "recipes")
    assert f"training in {project}\n" in run_from_elsewhere(machine, project / "recipes/r.yaml").stderr


@BOTH
def test_code_that_is_still_imported_from_the_earlier_workdir_is_named(machine, name):
    old = machine.folder
    with_a_plan(machine, f"--no-rehearse --recipe r.yaml PYTHONPATH={old}/src")
    machine.guard("export r.yaml --output t.sh")
    result = run_from_elsewhere(machine, shutil.copytree(old, old.with_name("new")) / name)
    assert f"{old}/src is used as typed" in result.stderr


def test_a_configs_output_folder_in_the_earlier_workdir_is_named(machine):
    old = machine.folder
    machine.write("c.yaml", f"model: m\noutput_dir: {old}/out\n")
    recipe = {"command": ["swift", "sft", "c.yaml"], "workdir": str(old), "written_to": f"{old}/r.yaml"}
    machine.write("r.yaml", json.dumps({"format": 2, **recipe}))
    result = run_from_elsewhere(machine, shutil.copytree(old, old.with_name("new")) / "r.yaml")
    assert f"{old}/out is used as typed" in result.stderr


def test_a_users_own_folder_below_one_named_files_is_no_side_file(machine):
    with_a_plan(machine, f"--no-rehearse --recipe r.yaml PYTHONPATH={machine.folder}/.files/py")
    assert machine.guard("export r.yaml").returncode == 0
