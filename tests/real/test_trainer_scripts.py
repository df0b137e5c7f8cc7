"""Plain transformers.Trainer scripts, with and without flags."""

import json
import shutil

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.real.checks import LIMIT, NO_CHUNKS, WARM_LIMIT, changed, launches, rows_lost, two_ranks

pytestmark = pytest.mark.trainer(env="swift4")

FLAGS = ["--model_name_or_path", "tiny", "--output_dir", "out", "--use_cpu", "true", "--report_to", "none"]
FLAGS += ["--num_train_epochs", "1", "--logging_steps", "1"]
IN_CODE = """
from train import DataArguments, build_trainer
from transformers import TrainingArguments

args = TrainingArguments("out", per_device_train_batch_size=12, num_train_epochs=1, use_cpu=True, report_to="none")
trainer = build_trainer(DataArguments("tiny", "late.jsonl"), args)
trainer.train()
trainer.save_state()
"""


@pytest.fixture(autouse=True)
def script(trainer):
    shutil.copy(rig.BUILD.with_name("train.py"), trainer.folder)


def state(trainer):
    return json.loads((trainer.folder / "out/trainer_state.json").read_text())


def test_torchrun_in_a_shell_script(trainer):
    (trainer.folder / "train.sh").write_text(
        f"""#!/bin/bash
set -e
source {rig.ENVS}/swift4/bin/activate
echo started >> history.txt
batch=6
torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {two_ranks()["MASTER_PORT"]} train.py \\
    {" ".join(FLAGS)} --train_file late.jsonl --ddp_backend gloo \\
    --per_device_train_batch_size $batch &> train.log
"""
    )
    guarded = succeeded(trainer.guarded(*LIMIT, "bash", "train.sh", env={"PATH": "/usr/bin:/bin"}))
    assert (trainer.folder / "history.txt").read_text() == "started\n"
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
    assert trainer.recipe()["effective_batch"] == 12
    assert state(trainer)["global_step"] == 12
    assert "line 8: --per_device_train_batch_size $batch" in guarded.stderr


@pytest.mark.warm
def test_a_script_that_ignores_the_resume_flag_is_resumed(trainer):
    command = ["python", "train.py", *FLAGS, "--train_file", "late.jsonl", *rig.batch(12, 1), "--save_steps", "1"]
    guarded = succeeded(trainer.guarded("--no-rehearse", "--no-step-guard", *WARM_LIMIT, *command))
    assert "resuming from step" in guarded.stderr
    assert [entry["step"] for entry in state(trainer)["log_history"] if "loss" in entry] == list(range(1, 13))
    assert guarded.stdout.count("'loss'") == 12


@pytest.mark.extended
def test_the_scripts_own_length_flag_is_lowered(trainer):
    command = [
        "python",
        "train.py",
        *FLAGS,
        "--train_file",
        "outlier.jsonl",
        *rig.batch(1, 4),
        "--max_seq_length",
        "8192",
    ]
    succeeded(trainer.guarded("search", *LIMIT, *NO_CHUNKS, *command))
    recipe = trainer.recipe()
    assert "max_length" in changed(recipe)
    assert recipe["command"][recipe["command"].index("--max_seq_length") + 1] == str(recipe["settings"]["max_length"])
    assert rows_lost(recipe) == (1, 49)


@pytest.mark.extended
def test_arguments_set_in_code(trainer):
    (trainer.folder / "in_code.py").write_text(IN_CODE)
    succeeded(trainer.guarded(*LIMIT, "python", "in_code.py"))
    recipe = trainer.recipe()
    assert (recipe["original"]["batch_size"], recipe["effective_batch"]) == (12, 12)
    assert (state(trainer)["global_step"], recipe["guard"]["steps_split"]) == (12, 12), "each is regrouped"
    succeeded(trainer.plain(*recipe["command"], env=recipe["env"], limit_mib=2600))
    assert (state(trainer)["global_step"], state(trainer)["train_batch_size"]) == (12, recipe["settings"]["batch_size"])


@pytest.mark.warm
def test_a_probe_that_fails_does_not_cost_the_run(trainer):
    strict = """
def fussy(self, *args, original=Trainer.training_step, **kwargs):
    assert self.state.epoch is not None and getattr(self, "began", False), "not in my own loop"
    return original(self, *args, **kwargs)

class Began(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        Trainer.began = True

transformers.trainer.DEFAULT_CALLBACKS.append(Began)
Trainer.training_step = fussy
"""
    path = trainer.folder / "train.py"
    path.write_text(path.read_text().replace("@dataclass", f"import transformers\n{strict}\n@dataclass"))
    guarded = succeeded(
        trainer.guarded(*LIMIT, "python", "train.py", *FLAGS, "--train_file", "short.jsonl", *rig.batch(12, 1))
    )
    (warning,) = (line for line in guarded.stderr.splitlines() if "swiftguard: warning" in line)
    assert "(AssertionError: not in my own loop)" in warning
    assert state(trainer)["global_step"] == 4


@pytest.mark.extended
@pytest.mark.parametrize("is_reached", [True, False])
def test_a_broken_row_ends_the_run_only_if_the_run_would_reach_it(trainer, is_reached):
    broken = """
class Rows(list):
    def __getitem__(self, index):
        if index == 47:
            raise KeyError("row 47 has no text")
        return super().__getitem__(index)

Trainer._get_train_sampler = lambda self, *_: range(len(self.train_dataset))
"""
    path = trainer.folder / "train.py"
    text = path.read_text().replace("@dataclass", f"{broken}\n@dataclass")
    path.write_text(text.replace("train_dataset=[", "train_dataset=Rows([").replace("in encoded],", "in encoded]),"))
    steps = [] if is_reached else ["--max_steps", "2"]
    guarded = trainer.guarded(*LIMIT, "python", "train.py", *FLAGS, "--train_file", "short.jsonl", *steps)
    assert guarded.returncode == int(is_reached)
    assert "row 47 has no text" in guarded.stderr
    assert "launch 2" not in guarded.stderr


STAGES = """
import json, sys
from dataclasses import replace
from train import DataArguments, build_trainer
from transformers import TrainerCallback, TrainingArguments

class Watch(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if "scratch" not in args.output_dir:
            split = [args.per_device_train_batch_size, args.gradient_accumulation_steps]
            with open("stages.jsonl", "a") as file:
                print(json.dumps([args.output_dir, state.global_step, state.max_steps, *split]), file=file)

def stage(data, args):
    trainer = build_trainer(DataArguments("tiny", data), args)
    trainer.eval_dataset = trainer.train_dataset
    trainer.add_callback(Watch)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    return trainer
"""
BUILT = 'TrainingArguments("{}", per_device_train_batch_size={}, num_train_epochs=1, use_cpu=True, report_to="none")'


def write_stages(trainer, main):
    (trainer.folder / "stages.py").write_text(STAGES + main)


def stages(trainer):
    """For each training of a real run: its folder, first step, last step, batch size and accumulation."""
    return [tuple(json.loads(line)) for line in (trainer.folder / "stages.jsonl").read_text().splitlines()]


@pytest.mark.extended
def test_arguments_set_in_code_change_for_their_own_trainer_only(trainer):
    (trainer.folder / "site").mkdir()
    (trainer.folder / "site/sitecustomize.py").write_text("import sys\nsys.was_customised = True\n")
    write_stages(
        trainer,
        f"""
assert sys.was_customised
args = {BUILT.format("out", 12)}
stage("late.jsonl", args)
stage("short.jsonl", replace(args, output_dir="second", per_device_train_batch_size=16))
""",
    )
    guarded = succeeded(trainer.guarded("--no-step-guard", *LIMIT, "python", "stages.py", env={"PYTHONPATH": "site"}))
    recipe = trainer.recipe()
    size, accumulation = recipe["settings"]["batch_size"], recipe["settings"]["grad_accum"]
    assert (size * accumulation, recipe["effective_batch"]) == (12, 12)
    assert stages(trainer) == [("out", 0, 12, 12, 1), ("out", 0, 12, size, accumulation), ("second", 0, 3, 16, 1)]
    assert "eval_batch_size" not in changed(recipe), "the script never evaluates"
    assert "to evaluate" not in guarded.stderr


@pytest.mark.extended
def test_the_second_trainer_is_guarded_in_its_step(trainer):
    write_stages(
        trainer,
        f"""
stage("short.jsonl", {BUILT.format("first", 16)})
stage("late.jsonl", {BUILT.format("out", 12)})
""",
    )
    guarded = succeeded(trainer.guarded(*LIMIT, "python", "stages.py"))
    assert stages(trainer) == [("first", 0, 3, 16, 1), ("out", 0, 12, 12, 1)]
    assert "is done again" in guarded.stderr
    assert "swiftguard: warning" in guarded.stderr, "its recipe does not cover that Trainer"


@pytest.mark.extended
def test_the_second_trainer_is_rescued_and_resumed_alone(trainer):
    write_stages(
        trainer,
        f"""
stage("short.jsonl", {BUILT.format("first", 16)})
stage("late.jsonl", replace({BUILT.format("out", 12)}, save_steps=1))
""",
    )
    succeeded(trainer.guarded("--no-step-guard", *LIMIT, "python", "stages.py"))
    first, second = stages(trainer)[::2], stages(trainer)[1::2]
    assert set(first) == {("first", 0, 3, 16, 1)}
    assert second[0] == ("out", 0, 12, 12, 1)
    assert all(step > 0 and size < 12 == size * accumulation for _, step, _, size, accumulation in second[1:])
    assert trainer.recipe()["original"]["batch_size"] == 12


@pytest.mark.extended
def test_flags_and_the_checkpoint_do_not_reach_a_second_trainer(trainer):
    write_stages(
        trainer,
        """
from transformers import HfArgumentParser
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
stage("late.jsonl", args)
stage("short.jsonl", replace(args, output_dir="second", per_device_train_batch_size=16))
""",
    )
    command = ["python", "stages.py", *FLAGS[2:], *rig.batch(12, 1), "--save_steps", "1"]
    succeeded(trainer.guarded("--no-rehearse", "--no-step-guard", *LIMIT, *command))
    *_, (_, step, _, size, accumulation), second = stages(trainer)
    assert step > 0
    assert size < 12 == size * accumulation
    assert second == ("second", 0, 3, 16, 1)


@pytest.mark.extended
def test_an_evaluation_that_is_set_in_code_is_rehearsed(trainer):
    write_stages(
        trainer,
        f"""
trainer = build_trainer(DataArguments("tiny", "short.jsonl"), {BUILT.format("out", 2)})
trainer.eval_dataset, trainer.args.eval_strategy = trainer.train_dataset[:5], "epoch"
trainer.train()
""",
    )
    assert "5 to evaluate" in succeeded(trainer.guarded("search", *LIMIT, "python", "stages.py")).stderr


WITHOUT_ARGUMENTS = """
import json, transformers
from datasets import Dataset
from trl import SFTTrainer

def on_the_cpu(args, original=transformers.TrainingArguments.__post_init__):  # TRL's defaults are for a GPU
    args.use_cpu, args.bf16, args.num_train_epochs = True, False, 2
    original(args)

transformers.TrainingArguments.__post_init__ = on_the_cpu
rows = Dataset.from_dict({"text": [f"count {n} " * 120 for n in range(8)]})
trainer = SFTTrainer("./tiny", train_dataset=rows)
trainer.train()
json.dump(trainer.state.log_history[-1], open("end.json", "w"))
"""


@pytest.mark.extended
def test_a_trl_script_without_a_config_is_rescued_and_its_recipe_trains_alike(trainer):
    def end():
        last = json.loads((trainer.folder / "end.json").read_text())
        return last["step"], last["train_loss"]

    (trainer.folder / "tune.py").write_text(WITHOUT_ARGUMENTS)
    succeeded(trainer.plain("python", "tune.py"))
    typed = pytest.approx(end(), rel=1e-3)
    succeeded(trainer.guarded(*LIMIT, *NO_CHUNKS, "python", "tune.py"))
    assert end() == typed
    recipe = trainer.recipe()
    assert recipe["settings"]["batch_size"] < 8
    succeeded(trainer.plain(*recipe["command"], env=recipe["env"], limit_mib=2600))
    assert end() == typed
