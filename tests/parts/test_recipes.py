"""Real ms-swift follows a plan with the parts, with no swiftguard to import."""

import pytest

from examples.tiny import build, rig
from swiftguard.runtime.shared.plan import FAST_SAVERS, Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import files_of, runtime_in
from tests.guard.checks import NOTE_THE_SAVERS, assert_same_training, logged, savers_used

FAILS_LATE = """
import importlib.util
from swiftguard_runtime.step.lean_adapters import LeanAdapters

assert importlib.util.find_spec("swiftguard") is None


def lean(self, layer, inputs, usual=LeanAdapters._lean):
    result = usual(self, layer, inputs)
    if self._step.trainer.state.global_step == 2 and result.requires_grad:
        result.register_hook(lambda _: 1 / 0)
    return result


LeanAdapters._lean = lean
"""


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
def test_it_trains_as_typed_though_a_part_fails_in_a_backward_pass(tmp_path, trainer_name):
    def train(name, path, *flags):
        folder = tmp_path / name
        folder.mkdir()
        rig.lay_out(folder)
        build.save_rows(folder / "rows.jsonl", build.with_long_row(12, 0, 400))
        command = ["swift", "sft", *rig.TEXT, *rig.IN_ORDER, "--dataset", "rows.jsonl", *rig.batch(2, 2), *flags]
        env = rig.environment(trainer_name) | {"PYTHONPATH": path}
        return rig.succeeded(rig.run([*command, "--output_dir", "out", "--lora_dropout", "0"], folder, env))

    side = str(tmp_path / "plan")
    plan = Plan(spared=(500, 4000), chunk=64).with_switches(dict.fromkeys(FAST_SAVERS, True))
    for name, text in (files_of(RecipePlan(plan), side) | runtime_in(side) | {"fault.py": FAILS_LATE}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    train("typed", "")
    result = train("planned", side, *NOTE_THE_SAVERS, tmp_path / "fault.py")
    assert max(savers_used(result).items())[1] == ["chunked_loss", "lean_adapters", "spared_layers"]
    assert "fused_layers is left as typed: Liger's kernels need a CUDA device" in result.stderr
    assert "lean_adapters is left as typed: it fails (ZeroDivisionError" in result.stderr
    assert_same_training(tmp_path / "planned", tmp_path / "typed")
    assert logged(tmp_path / "planned", "token_acc") == logged(tmp_path / "typed", "token_acc")
