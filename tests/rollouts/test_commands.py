"""GRPO and GKD at batch 1 with logits that do not fit: one launch under the prefix, and then the recipe alone."""

import shutil
from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace, command
from tests.guard.checks import logged, starts, zero_flags
from tests.real.checks import CPU_DEEPSPEED, OOM, changed, two_ranks

pytestmark = pytest.mark.extended

SCRIPTS = Path(__file__).with_name("scripts")
LONGEST = 3000
LIMIT_MIB = 2800
COMMON = [*rig.batch(1, 2), *f"--fp16 false --max_steps 2 --max_completion_length {LONGEST} --output_dir out".split()]
SWIFT = ["swift", "rlhf", *rig.TEXT, "--dataset", "short.jsonl", "--external_plugins", "swift_plugin.py"]
GRPO = [*SWIFT, *COMMON, "--rlhf_type", "grpo", "--reward_funcs", "noted", "--num_generations", "2"]
TRL = ["trl_grpo.py", *COMMON, "--num_generations", "2", "--use_cpu", "true", "--bf16", "false", "--logging_steps", "1"]
COMMANDS = {
    "grpo": [*GRPO, "--beta", "0"],
    "grpo-reference": [*GRPO, "--beta", "0.1"],
    "gkd": [*SWIFT, *COMMON, "--rlhf_type", "gkd", "--lmbda", "1", "--teacher_model_type", "llama"],
    "trl": ["python", *TRL, "--beta", "0.1", "--report_to", "none"],
}
COMMANDS["vllm"] = [*COMMANDS["grpo"], "--use_vllm", "true", "--vllm_mode", "colocate", "--sleep_level", "1"]
COMMANDS["gkd"] += ["--teacher_model", "teacher"]


def case(env, name, stage=0):
    return pytest.param(name, stage, id=f"{env}-{name}-stage{stage}", marks=pytest.mark.trainer(env=env))


def norms(folder):
    found = [norm for (norm,) in logged(folder, "grad_norm")]
    shutil.rmtree(folder / "out")
    return found


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        case("swift4", "grpo"),
        case("swift4", "grpo-reference", 3),
        case("swift4", "gkd", 2),
        case("swift4", "trl"),
        case("swift4", "vllm"),
        case("swift3", "grpo-reference"),
    ],
)
def test_it_takes_one_launch_and_its_recipe_trains_alone(trainer, name, stage):
    folder = trainer.folder
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    (folder / "patch").mkdir()
    (folder / "patch/sitecustomize.py").write_text(CPU_DEEPSPEED)
    succeeded(trainer.plain("python", "teacher.py"))
    env = {"LONGEST": str(LONGEST), "PYTHONPATH": "patch:.", "DS_ACCELERATOR": "cpu", **rig.NO_HEAP}
    env |= two_ranks() if stage else {}
    typed = [*COMMANDS[name], *(zero_flags(stage) if stage else ())]
    succeeded(trainer.plain(*typed, env=env))
    wanted = norms(folder)
    assert len(wanted) == 2

    result = succeeded(trainer.guarded("--memory-limit", f"{LIMIT_MIB}MiB", "--recipe", "r.yaml", *typed, env=env))
    recipe = trainer.recipe()
    assert starts(result) == 1
    assert changed(recipe) == {"chunked_loss": True}
    assert norms(folder) == pytest.approx(wanted, rel=1e-4)

    alone = succeeded(trainer.plain(*recipe["command"], env=env | recipe["env"], limit_mib=LIMIT_MIB))
    assert OOM not in alone.stderr
    assert norms(folder) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.trainer(env="vision")
def test_a_teacher_that_leaves_no_room_for_the_update_is_offloaded(tmp_path):
    """Weights, gradients and Adam's state take 13.7 GiB, and the teacher 5.7."""
    workspace = EmulatedWorkspace(tmp_path, Card(19 * 1024))
    workspace.write_rows("rows.jsonl", hollow.uneven(2, 200, 400))
    flags = "--rlhf_type gkd --lmbda 0 --tuner_type full --teacher_model ./qwen2.5-3b --teacher_model_type qwen2"
    typed = command("qwen-1.8b", "rows.jsonl", 1, 1, *flags.split(), task="rlhf")
    succeeded(workspace.guarded("--recipe", "r.yaml", *typed))
    assert workspace.recipe()["settings"]["teacher_offload"] == "on"
