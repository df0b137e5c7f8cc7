"""FSDP 1 and 2 on two ranks, on the CPU."""

import json

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.core import Command
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import with_plan
from swiftguard.store.files import write_side_files
from tests.real.checks import LIMIT, assert_same_losses, changed, launches, sft, two_ranks

pytestmark = [pytest.mark.trainer(env="swift4"), pytest.mark.extended]

# torch's FSDP runs on the CPU, but accelerate offers it only for accelerators.
CPU_FSDP = """
import accelerate.state, accelerate.utils, torch

original = accelerate.state.AcceleratorState.__init__

def init(self, *args, fsdp_plugin=None, **kwargs):
    original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):  # each call sets the type anew
        self.distributed_type, self.fsdp_plugin = accelerate.utils.DistributedType.FSDP, fsdp_plugin
        self.device = torch.device("cpu")  # FSDP 1 takes cpu:0 for another

accelerate.state.AcceleratorState.__init__ = init
"""


def command_for(trainer, version):
    options = {
        "fsdp_version": version,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "cpu_ram_efficient_loading": False,
    }
    options |= {"sync_module_states": False} if version == 1 else {"reshard_after_forward": True}
    (trainer.folder / "fsdp.json").write_text(json.dumps({"fsdp": "full_shard auto_wrap", "fsdp_config": options}))
    (trainer.folder / "cpu_fsdp.py").write_text(CPU_FSDP)
    flags = [
        "--tuner_type",
        "full",
        "--ddp_backend",
        "gloo",
        "--fsdp",
        "fsdp.json",
        "--external_plugins",
        "cpu_fsdp.py",
    ]
    return sft("late.jsonl", 6, 1, *rig.IN_ORDER, *flags, "--save_strategy", "no", "--gradient_checkpointing", "false")


@pytest.mark.parametrize("version", [2, 1])
def test_a_long_row_is_rescued_with_the_same_losses(trainer, version):
    command = command_for(trainer, version)
    succeeded(trainer.plain(*command, "--output_dir", "unlimited", env=two_ranks()))
    said = succeeded(trainer.guarded(*LIMIT, *command, env=two_ranks())).stderr
    print(*(line for line in said.splitlines() if line.startswith("swiftguard")), sep="\n")
    recipe = trainer.recipe()
    assert launches(recipe) == [("rehearsal", "host_oom")]
    assert set(changed(recipe)) == {"batch_size", "grad_accum", "gradient_sync"}
    assert_same_losses(trainer, rig.logged_steps(trainer.folder / "unlimited"))


ASKS_FOR_NO_SYNC = """
from unittest.mock import MagicMock
from accelerate import Accelerator, DistributedType

for kind in (DistributedType.FSDP, DistributedType.MULTI_GPU):
    accelerator, model = MagicMock(distributed_type=kind, is_fsdp2=False), MagicMock()
    with Accelerator.no_sync(accelerator, model):
        print(model.no_sync.called)
"""


def test_the_side_file_keeps_fsdp_alone_from_holding_its_gradients_back(trainer):
    command = with_plan(
        Command(("python", "-c", ASKS_FOR_NO_SYNC)), {}, trainer.folder, RecipePlan(sync_each_batch=True)
    )
    write_side_files(command.files)
    assert succeeded(trainer.plain(*command.argv, env=command.env)).stdout.split() == ["False", "True"]
