"""A recipe's `plan`: edited, replayed, and carried into the next recipe."""

import json
import shutil
from dataclasses import fields

import pytest
import yaml

from swiftguard.core import UserError
from swiftguard.runtime.shared.plan import FAST_SAVERS, Budget, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import plans_in
from swiftguard.store.plan_keys import KEYS
from swiftguard.store.recipe import read_recipe, with_command
from tests.fakes.machine import Card
from tests.run.projects import batches, with_a_plan

SFT = "swift sft --model m --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
WHOLE = """format: 2
command: [python, train.py]
plan:
  rows: 2
  weighting: tokens
  keeps_width: true
  eval_rows: 1
  savers: {chunked_loss: 0, tiled_mlp: 4096}
  attention: true
  checkpointing: true
  training: 2
  arguments:
    per_device_train_batch_size: {from: 12, to: 6}
    gradient_accumulation_steps: {from: 1, to: 2}
    gradient_checkpointing: {from: false, to: true}
  sync_each_batch: true
"""


def arguments(batch):
    return {
        "per_device_train_batch_size": {"from": 12, "to": batch},
        "gradient_accumulation_steps": {"from": 1, "to": 12 // batch},
    }


def read(folder, text):
    (folder / "r.yaml").write_bytes(text.encode())
    return read_recipe(folder / "r.yaml").command


@pytest.mark.parametrize("text", [WHOLE, "\ufeff" + WHOLE.replace("\n", "\r\n")], ids=["clean", "BOM and CRLF"])
def test_every_key_is_read_and_written_back(tmp_path, text):
    command = read(tmp_path, text)
    (plan,) = plans_in(command.files).values()
    savers = {"chunked_loss": 0, "tiled_mlp": 4096}
    switches = {"keeps_width": True, "attention": True, "checkpointing": True}
    assert plan.step == Plan("tokens", Budget(rows=2), eval_rows=1, savers=savers, tile=512, training=2, **switches)
    assert with_command({}, command, tmp_path / "r.yaml")["plan"] == yaml.safe_load(WHOLE)["plan"]


def test_a_new_field_of_a_plan_needs_a_key():
    assert {field.name for field in (*fields(Plan), *fields(Budget))} - {"budget"} <= KEYS.keys()


def test_a_fast_plan_is_read_as_it_was_written(tmp_path):
    budget = Budget(((4096, 1 << 40, 900, 0, 0),), overhead=512, regroups=True)
    step = Plan("tokens", budget, packing=True, chunk=2048, spared=(1000, 8000))
    plan = RecipePlan(step.with_switches(dict.fromkeys([*FAST_SAVERS, "tiled_mlp"], True)))
    command = read(tmp_path, yaml.safe_dump({"format": 2, "command": ["a"], "plan": plan.to_data()}))
    assert list(plans_in(command.files).values()) == [plan]


def test_each_training_of_a_script_may_have_a_plan(tmp_path):
    plans = [{"rows": 2}, {"savers": {"chunked_loss": 0}, "training": 2}]
    command = read(tmp_path, json.dumps({"format": 2, "command": ["a"], "plan": plans}))
    assert set(command.env["PYTHONPATH"].split(":")) == plans_in(command.files).keys()
    assert with_command({}, command, tmp_path / "r.yaml")["plan"] == plans


def test_the_runtime_refuses_a_key_that_it_does_not_know():
    with pytest.raises(TypeError, match="packing_size"):
        RecipePlan.from_data({"packing_size": 2})


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("rows: 2", "rows: 0", "line 4, plan.rows: '0' is not a whole number of 1 or more"),
        ("rows: 2", "rows: 1.5", "plan.rows: '1.5' is not a whole number"),
        ("rows: 2", "row: 2", "unknown key 'row'. The nearest is 'rows'"),
        ("plan:", "plans:", "Did you mean 'plan'"),
        ("tokens", "mean", "'mean' is not one of scaled, tokens, labels, rows"),
        ("attention: true", "attention: sdpa", "'sdpa' is not one of true, false"),
        ("chunked_loss: 0", "chunk_loss: 0", "The nearest is 'chunked_loss'"),
        ("chunked_loss: 0", "chunked_loss", "plan.savers.chunked_loss: '' is not a whole number"),
        ("{chunked_loss: 0, tiled_mlp: 4096}", "[chunked_loss]", "plan.savers: it must hold `key: value` pairs"),
        ("{from: 12, to: 6}", "{to: 6}", "`from` is missing"),
        ("{from: 12, to: 6}", "{from: 12, to: six}", "'six' is not a whole number"),
        ("gradient_checkpointing", "learning_rate", "unknown key 'learning_rate'"),
        ("    gradient_accumulation_steps: {from: 1, to: 2}\n", "", "`gradient_accumulation_steps` is missing"),
        ("plan:", "env: {PYTHONPATH: r.files/plan-0123abcd}\nother:", "has no `plan`, but its `env`"),
    ],
)
def test_a_wrong_value_is_named(tmp_path, old, new, said):
    with pytest.raises(UserError) as raised:
        read(tmp_path, WHOLE.replace(old, new, 1))
    assert said in str(raised.value)


@pytest.mark.slow
def test_a_recipe_holds_no_python(machine):
    with_a_plan(machine)
    assert machine.recipe()["plan"] == {"arguments": arguments(6)}
    assert "files" not in machine.recipe()
    (hook,) = machine.folder.glob("r.files/*/sitecustomize.py")
    assert len(hook.read_text().splitlines()) == 5


@pytest.mark.slow
def test_the_plan_in_the_recipe_is_what_runs(machine):
    with_a_plan(machine)
    (copy,) = machine.folder.glob("r.files/*/plan.json")
    copy.write_text("{}")
    assert "differs from the recipe's `plan`" in machine.guard("replay r.yaml").stderr
    machine.write("r.yaml", yaml.safe_dump(machine.recipe() | {"plan": {"arguments": arguments(3)}}))
    assert "say batch_size 6, but its command gives 3" in machine.guard("replay r.yaml").stderr
    assert batches(machine) == [6, 3]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["replay {} r.yaml", "{} sh t.sh", "{} PYTHONPATH={folder} python train.py"])
@pytest.mark.parametrize(("mib", "batch"), [(5800, 6), (3900, 3)])
def test_the_next_recipe_keeps_the_plan_and_needs_no_earlier_file(machine, line, mib, batch):
    with_a_plan(machine)
    machine.guard("export r.yaml --output t.sh")
    machine.install(Card(mib))
    options = "--no-rehearse --recipe next.yaml"
    result = machine.guard(line.format(options, folder=machine.recipe()["env"]["PYTHONPATH"]))
    assert result.returncode == 0, result.stderr
    recipe = machine.recipe("next.yaml")
    assert recipe["plan"] == {"arguments": arguments(batch)}
    shutil.rmtree(machine.folder / "r.files")
    machine.forget_events()
    assert machine.plain(*recipe["command"], env=recipe["env"]).returncode == 0
    assert batches(machine) == [batch]


def test_the_next_recipes_settings_are_those_of_the_plan(machine):
    plan = {"rows": 1, "savers": {"chunked_loss": 0}}
    machine.write("r.yaml", json.dumps({"format": 2, "command": SFT.split(), "plan": plan}))
    assert machine.guard("replay --recipe next.yaml r.yaml").returncode == 0
    recipe = machine.recipe("next.yaml")
    assert recipe["plan"] == plan
    assert recipe["settings"].items() >= {"batch_size": 1, "grad_accum": 8, "chunked_loss": True}.items()


@pytest.mark.slow
def test_a_wrapper_that_sets_pythonpath_gets_the_plan_too(machine):
    with_a_plan(machine)
    machine.write(
        "r.yaml", yaml.safe_dump(machine.recipe() | {"command": ["env", "PYTHONPATH=.", "python", "train.py"]})
    )
    machine.guard("export r.yaml --output t.sh")
    machine.folder = shutil.move(machine.folder, machine.folder.with_name("new"))
    assert machine.plain("sh", "t.sh").returncode == 0
    assert machine.guard("replay r.yaml").returncode == 0
    assert batches(machine) == [6, 6]


@pytest.mark.parametrize("action", ["replay", "export"])
@pytest.mark.parametrize(
    ("recipe", "said"),
    [
        ("command: [python, -uI, train.py]\nplan: {rows: 1}", "python -uI would not load"),
        ("command: [env, -u, PYTHONPATH, swift, sft]\nplan: {rows: 1}", "PYTHONPATH does not lead there"),
        ("command: [swift, sft]\nenv: {PYTHONPATH: r.files/savers-1}", "savers-1/sitecustomize.py is missing"),
    ],
)
def test_side_files_that_python_would_pass_over_are_an_error(machine, action, recipe, said):
    machine.write("r.yaml", f"format: 2\n{recipe}\n")
    result = machine.guard(f"{action} r.yaml")
    assert result.returncode == 125
    assert said in result.stderr


def test_a_typed_plan_that_is_missing_is_an_error(machine):
    result = machine.guard(f"PYTHONPATH=r.files/plan-0123abcd {SFT}")
    assert result.returncode == 125
    assert "is missing or cannot be read" in result.stderr


def test_a_fault_in_the_users_own_sitecustomize_stays_harmless(machine):
    machine.write("own/sitecustomize.py", "raise ValueError('mine')")
    machine.write("r.yaml", "format: 2\ncommand: [swift, sft]\nenv: {PYTHONPATH: own}\nplan: {rows: 1}\n")
    machine.guard("export r.yaml --output t.sh")
    result = machine.plain("sh", "t.sh")
    assert result.returncode == 0
    assert "mine" in result.stderr
