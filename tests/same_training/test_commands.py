"""Is the finished training the typed one? Each command runs alone with no limit, and under swiftguard's defaults."""

from typing import NamedTuple

import pytest
import yaml

from examples.tiny.rig import succeeded
from tests.conftest import SWIFTGUARD
from tests.guard.checks import starts
from tests.same_training.comparing import BFLOAT16, FLOAT32, gaps
from tests.same_training.conftest import environment, laid_out, result_in
from tests.warm import Warm

pytestmark = pytest.mark.trainer(env="swift4")

LIMIT_MIB = 2500  # the imports take 450
COMMON = (
    "--output_dir out --use_cpu true --report_to none --disable_tqdm true --logging_steps 1 --save_strategy no "
    "--per_device_train_batch_size 8 --num_train_epochs 2 --optim sgd --learning_rate 0.1 --dataloader_pin_memory false"
)
ADAM = "--optim adamw_torch --learning_rate 0.003"
EVALUATE = "--eval_strategy steps --eval_steps 2 --per_device_eval_batch_size 8"
STOP_EARLY = f"{ADAM} {EVALUATE} --num_train_epochs 4 --save_strategy steps --save_steps 2 --metric_for_best_model loss"
IN_PAIRS = "--per_device_train_batch_size 2 --gradient_accumulation_steps 8 --train_sampling_strategy sequential"


class Case(NamedTuple):
    flags: str
    script: str = "plain.py"
    tolerances: dict = FLOAT32
    only: tuple = ()  # what is compared; by default everything
    options: tuple = ("--memory-limit", f"{LIMIT_MIB}MiB")

    @property
    def command(self):
        """Of a flag that is given twice, only the last is kept."""
        words = f"{COMMON} {self.flags}".split()
        flags = dict(zip(words[::2], words[1::2], strict=True))
        return ["python", self.script, *(word for pair in flags.items() for word in pair)]

    @property
    def env(self):
        return environment("trl") if self.script == "with_trl.py" else environment()


CASES = {
    "control_split": Case(""),
    "control_bf16": Case("--bf16 true", tolerances=BFLOAT16),
    "eval_best_model": Case(f"--case best {STOP_EARLY} --load_best_model_at_end true"),
    "resume_patience": Case(f"--case patience {STOP_EARLY} --grows_at 8"),
    "stream_short_step": Case("--case stream --max_steps 6"),
    "short_last_step": Case("--case augmented"),
    "remembered_edit": Case("--case imported"),
    "supcon": Case("--case supcon"),
    "ramped_term": Case("--case ramp"),
    "neftune": Case("--case neftune --neftune_noise_alpha 5", tolerances=FLOAT32 | {"numbers": 0.02}, only=("noise",)),
    "bf16_second_head": Case("--case second_head --bf16 true", tolerances=BFLOAT16),
    "batch_norm": Case(f"--case batch_norm {EVALUATE}"),
    "fits_module_state": Case("--case token_dropout --mib 0", tolerances={"numbers": 0, "weights": 0}, options=()),
    "trl_moe_bf16": Case("--case moe --mib 4 --bf16 true", "with_trl.py", BFLOAT16),
    "trl_metrics": Case(f"--mib 4 --bf16 false {ADAM}", "with_trl.py"),
    "trl_redo_count": Case(f"--case redo --mib 2 --grows_at 2 --bf16 false {IN_PAIRS}", "with_trl.py"),
    "restarted": Case(f"--case restarted {STOP_EARLY} --logging_steps 3 --mib 0", options=("--memory-limit", "8GiB")),
}
# A router's loss ties the rows of a batch, and TRL has checkpointing on already.
NOTHING_FITS = ("trl_moe_bf16",)


def edit_the_loss(folder):
    path = folder / "losses.py"
    path.write_text(path.read_text().replace("CONTRASTIVE_WEIGHT = 0.0", "CONTRASTIVE_WEIGHT = 1.00"))


@pytest.fixture
def warm(name, once):
    return Warm(once, CASES[name].env)


@pytest.fixture
def typed(name, warm, once):
    def train(folder):
        laid_out(folder)
        if name == "remembered_edit":
            edit_the_loss(folder)
        succeeded(warm.run(CASES[name].command, folder))

    return result_in(once(["alone", name], train))


@pytest.fixture
def guarded(warm):
    return lambda case, folder: warm.run([*SWIFTGUARD, *case.options, "--recipe", "r.yaml", *case.command], folder)


def assert_as_typed(case, typed, folder):
    assert gaps(typed, result_in(folder), **case.tolerances, only=case.only) == []
    (folder / "result.json").unlink()


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*NOTHING_FITS, "restarted")])
def test_it_ends_as_it_does_alone(name, typed, guarded, tmp_path):
    case = CASES[name]
    laid_out(tmp_path)
    if name == "remembered_edit":
        succeeded(guarded(case, tmp_path))
        edit_the_loss(tmp_path)
    result = succeeded(guarded(case, tmp_path))
    assert_as_typed(case, typed, tmp_path)
    assert "swiftguard's own" not in result.stderr


@pytest.mark.parametrize("name", NOTHING_FITS)
def test_where_no_lossless_way_is_left_nothing_is_trained(name, guarded, tmp_path):
    result = guarded(CASES[name], laid_out(tmp_path))
    assert result.returncode == 123
    assert "batch_size was left alone: the check found" in result.stderr
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("name", ["restarted"])
def test_a_restart_keeps_the_running_loss_and_early_stoppings_count(name, typed, guarded, tmp_path):
    (laid_out(tmp_path) / "fail-once").touch()
    result = succeeded(guarded(CASES[name], tmp_path))
    assert "resuming from step 4" in result.stderr
    assert starts(result) == 2
    assert_as_typed(CASES[name], typed, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "ramped_term",
        "short_last_step",
        *(
            pytest.param(name, marks=pytest.mark.extended)
            for name in ("eval_best_model", "stream_short_step", "batch_norm", "trl_metrics")
        ),
    ],
)
def test_the_recipe_of_a_search_trains_the_same_alone(name, typed, warm, tmp_path):
    """A term that begins later is stopped there too, and then there is no memory for the batch."""
    case = CASES[name]
    search = [*SWIFTGUARD, "search", *case.options, "--recipe", "r.yaml", *case.command]
    succeeded(warm.run(search, laid_out(tmp_path)))
    recipe = yaml.safe_load((tmp_path / "r.yaml").read_text())
    limit = None if name == "ramped_term" else LIMIT_MIB
    result = succeeded(warm.run(recipe["command"], tmp_path, recipe["env"], limit))
    assert_as_typed(case, typed, tmp_path)
    assert ("is left as typed" in result.stderr) == (name == "ramped_term")
    assert (tmp_path / "r.yaml").stat().st_size < 6000
