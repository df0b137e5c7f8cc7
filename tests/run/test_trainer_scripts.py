"""Scripts with several Trainers, with arguments set in code, or with no training. transformers is a stand-in."""

import shutil

import pytest

from tests.fakes.machine import Card
from tests.run.projects import add_transformers
from tests.run.test_resume import kill_at_the_pause, steps

pytestmark = pytest.mark.slow

IMPORTS = "from dataclasses import replace\nfrom transformers.trainer import Trainer, TrainingArguments\n"
PARSES = f"{IMPORTS}from transformers.trainer import HfArgumentParser\nargs = HfArgumentParser.parse()\n"
GUARD = "--no-rehearse --recipe r.yaml"


@pytest.fixture(autouse=True)
def transformers(machine):
    add_transformers(machine)


def trainings(machine):
    """The output folder, batch size and accumulation of each training that was not a trial."""
    names = ("output_dir", "per_device_train_batch_size", "gradient_accumulation_steps")
    launches = [launch["flags"] for launch in machine.events("launch") if not launch["trial"]]
    return [" ".join(flags[name] for name in names) for flags in launches]


def test_a_script_set_in_code_is_resumed_after_swiftguard_was_killed(machine):
    machine.write("train.py", f"{IMPORTS}Trainer(TrainingArguments('out', 3, save_steps=4)).train()")
    machine.workload(steps=12, fault="pause", fault_step=7)
    kill_at_the_pause(machine, "python train.py")
    result = machine.guard("python train.py")
    assert (result.returncode, machine.trained_steps()) == (0, steps((5, 12))), result.stderr
    assert {step["rows"] for step in machine.events("step")} == {3}


def test_a_second_trainer_made_from_the_first_ones_arguments_keeps_its_own_batch(machine):
    machine.install(Card(5800))
    machine.write(
        "train.py",
        f"{IMPORTS}args = TrainingArguments('a', 12)\nTrainer(args).train()\n"
        "Trainer(replace(args, output_dir='b', per_device_train_batch_size=5)).train()",
    )
    result = machine.guard(f"{GUARD} python train.py")
    assert result.returncode == 0, result.stderr
    assert trainings(machine) == ["a 12 1", "a 6 2", "b 5 1"]


@pytest.mark.parametrize(("folder", "resumed_at"), [("b", 5), ("a", 1)], ids=["own folder", "shared folder"])
def test_a_second_trainer_resumes_only_from_a_checkpoint_that_is_surely_its_own(machine, folder, resumed_at):
    machine.workload(heavy_step=6)
    machine.write(
        "train.py",
        f"{IMPORTS}Trainer(TrainingArguments('a', 1)).train()\n"
        f"Trainer(TrainingArguments({folder!r}, 6, save_steps=4)).train()",
    )
    result = machine.guard("--recipe r.yaml python train.py")
    assert result.returncode == 0, result.stderr
    assert trainings(machine) == ["a 1 1", f"{folder} 6 1", "a 1 1", f"{folder} 2 3"]
    assert machine.trained_steps() == steps((1, 6), (1, 5), (1, 6), (resumed_at, 6))


def test_a_further_trainer_that_runs_out_of_memory_is_named(machine):
    machine.install(Card(5800))
    machine.write(
        "train.py", f"{IMPORTS}Trainer(TrainingArguments('a', 12)).train()\nTrainer(TrainingArguments('b', 64)).train()"
    )
    result = machine.guard(f"{GUARD} python train.py")
    assert (result.returncode, trainings(machine)) == (1, ["a 12 1", "a 6 2", "b 64 1"])
    assert "not searched: a further Trainer" in result.stderr


def test_the_users_sitecustomize_runs_under_the_recipe_and_its_export(machine):
    machine.install(Card(5800))
    for name in ("here", "there"):
        machine.write(f"{name}/sitecustomize.py", f"import sys\nsys.place = {name!r}\n")
    machine.write("train.py", f"{IMPORTS}import sys\nprint(sys.place)\nTrainer(TrainingArguments('a', 12)).train()")
    result = machine.guard(f"{GUARD} python train.py", env={"PYTHONPATH": "here"})
    assert (result.returncode, result.stdout.count("here\n")) == (0, 2), result.stderr
    machine.write("run.sh", machine.guard("export r.yaml").stdout)
    machine.forget_events()
    assert machine.plain("sh", "run.sh").stdout.startswith("here\n")
    shutil.rmtree(machine.folder / "here")
    assert machine.plain("sh", "run.sh", env={"PYTHONPATH": "there"}).stdout.startswith("there\n")
    assert machine.guard("replay r.yaml", env={"PYTHONPATH": "there"}).returncode == 0
    assert set(trainings(machine)) == {"a 6 2"}


@pytest.mark.parametrize("flags", ["--do_eval", "--do_predict true", "--eval_only", "--mode score"])
@pytest.mark.parametrize("options", ["", "--no-step-guard"])
def test_a_script_that_only_evaluates_does_so_once_in_its_own_folder(machine, flags, options):
    machine.write(
        "run.py",
        f"{PARSES}import sys\ntrainer = Trainer(args, None)\n"
        "trainer.train() if len(sys.argv) == 3 else trainer.evaluate()",
    )
    result = machine.guard(f"{options} python run.py --output_dir out {flags}")
    assert result.returncode == 0, result.stderr
    assert [event["output_dir"] for event in machine.events("evaluated")] == ["out"]
    assert ("launch 2" in result.stderr) == (bool(options) and flags == "--mode score"), "it cannot be told beforehand"


def test_an_evaluation_that_is_too_large_is_run_to_its_end_only_once(machine):
    machine.workload(eval_row=1000)
    machine.write("run.py", f"{PARSES}Trainer(args, None).evaluate()")
    result = machine.guard("--recipe r.yaml python run.py --output_dir out --per_device_eval_batch_size 8 --do_eval")
    assert result.returncode == 0, result.stderr
    assert [event["output_dir"] for event in machine.events("evaluated")] == ["out"]
    assert machine.recipe()["settings"]["eval_batch_size"] < 8


SECOND = "Trainer(replace(args, output_dir='b', per_device_train_batch_size=5)).train()"
FLAGS = "--output_dir a --per_device_train_batch_size 12"


def unread(code):
    """A module that only a launch can see into."""
    return f"eval(compile({code!r}, 'stages', 'exec'))"


@pytest.mark.parametrize("place", ["train.py", "stages.py"])
def test_a_second_trainer_keeps_its_batch_in_the_run_and_in_the_recipe(machine, place):
    machine.install(Card(5800))
    machine.write("train.py", "import stages")
    machine.write(place, f"{PARSES}Trainer(args).train()\n{SECOND}")
    result = machine.guard(f"{GUARD} python train.py {FLAGS}")
    assert result.returncode == 0, result.stderr
    assert trainings(machine) == ["a 12 1", "a 6 2", "b 5 1"]
    machine.forget_events()
    machine.write("run.sh", machine.guard("export r.yaml").stdout)
    machine.plain("sh", "run.sh")
    assert trainings(machine) == ["a 6 2", "b 5 1"]


def test_a_search_that_never_meets_the_second_trainer_spares_it_too(machine):
    machine.install(Card(5800))
    machine.write("train.py", "import stages")
    machine.write("stages.py", f"{PARSES}Trainer(args).train()\n{SECOND}")
    assert machine.guard(f"search {GUARD} python train.py {FLAGS}").returncode == 0
    machine.write("run.sh", machine.guard("export r.yaml").stdout)
    machine.plain("sh", "run.sh")
    assert trainings(machine) == ["a 6 2", "b 5 1"]


def test_a_launch_whose_flags_reach_an_unread_trainer_is_repeated_without_them(machine):
    machine.install(Card(5800))
    machine.write("train.py", unread(f"{PARSES}Trainer(args).train()\n{SECOND}"))
    result = machine.guard(f"{GUARD} python train.py {FLAGS}")
    assert result.returncode == 0, result.stderr
    assert trainings(machine)[-2:] == ["a 6 2", "b 5 1"]
    machine.forget_events()
    machine.guard("replay r.yaml")
    assert trainings(machine) == ["a 6 2", "b 5 1"]


@pytest.mark.parametrize(("kind", "split"), [("Trainer", "6 2"), ("Contrastive", "12 1")])
def test_a_second_trainer_with_the_same_batch_changes_only_if_it_is_of_the_same_kind(machine, kind, split):
    machine.install(Card(5800))
    second = f"class Contrastive(Trainer): pass\n{kind}(replace(args, output_dir='b')).train()"
    machine.write("train.py", f"{PARSES}Trainer(args).train()\n{second}")
    machine.guard(f"{GUARD} python train.py {FLAGS}")
    assert trainings(machine) == ["a 12 1", "a 6 2", f"b {split}"]


def test_a_flag_that_the_script_ignores_is_set_in_its_trainer(machine):
    machine.install(Card(5800))
    machine.write("train.py", unread(f"{PARSES}Trainer(replace(args, per_device_train_batch_size=12)).train()"))
    result = machine.guard(f"{GUARD} python train.py {FLAGS}")
    assert (result.returncode, trainings(machine)[-1]) == (0, "a 6 2"), result.stderr
    assert "ignored by the trainer: the new batch_size" in result.stderr
    machine.forget_events()
    assert (machine.guard("replay r.yaml").returncode, trainings(machine)) == (0, ["a 6 2"])


MAIN = f"{IMPORTS}def tidy():\n    print('tidied')\ndef main():\n    Trainer(TrainingArguments('a', 12)).train()\n"


@pytest.mark.parametrize("command", ["python run.py", "python -m pkg.train", "bash run.sh", "bash module.sh"])
def test_a_trainer_that_is_built_in_an_imported_module_is_rescued(machine, command):
    machine.install(Card(5800))
    machine.write("pkg/lib.py", MAIN)
    machine.write("pkg/train.py", "from .lib import main\nmain()")
    machine.write("run.py", "from pkg.lib import main; main()")
    machine.write("run.sh", "python run.py")
    machine.write("module.sh", "python -m pkg.train")
    result = machine.guard(f"{GUARD} {command}")
    assert result.returncode == 0, result.stderr
    assert trainings(machine) == ["a 12 1", "a 6 2"]


def test_a_trainer_that_no_source_shows_is_rescued_once_it_has_run_out_of_memory(machine):
    machine.install(Card(5800))
    machine.write("lib.py", MAIN)
    machine.write("run.py", "import lib, sys\ngetattr(lib, sys.argv[1])()")
    result = machine.guard(f"{GUARD} python run.py main")
    assert result.returncode == 0, result.stderr
    assert trainings(machine)[-1] == "a 6 2"


@pytest.mark.parametrize("ending", ["", "raise MemoryError('CUDA out of memory')"])
def test_a_program_that_builds_no_trainer_runs_once_and_leaves_nothing(machine, ending):
    machine.write("lib.py", MAIN)
    machine.write("run.py", f"from lib import tidy\ndef main():\n    tidy()\nmain()\n{ending}")
    result = machine.guard("--recipe r.yaml python run.py")
    assert result.stdout == "tidied\n"
    assert not (machine.folder / "r.yaml").exists()
    assert not (machine.folder / ".swiftguard").exists()


def test_a_setting_that_cannot_be_imposed_is_not_called_nothing_fits(machine):
    machine.install(Card(5800))
    fixed = "TrainingArguments.per_device_train_batch_size = property(lambda _: 64, lambda *_: None)"
    machine.write("stages.py", f"{PARSES}{fixed}\nTrainer(args).train()")
    machine.write("train.py", "import stages")
    result = machine.guard(f"{GUARD} --keep offload python train.py --output_dir a --per_device_train_batch_size 64")
    assert (result.returncode, "swiftguard: nothing fits" in result.stderr) == (123, False), result.stderr
    assert "batch_size may still help: the trainer ignored its flag" in result.stderr
