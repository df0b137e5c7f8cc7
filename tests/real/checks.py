import psutil
import pytest

from examples.tiny import rig
from tests.ports import free_ports

LIMIT = ["--memory-limit", "2600MiB", "--recipe", "r.yaml"]
WARM_MIB = 1500  # leaves a step as much, since a warm process reserves a GiB less
WARM_LIMIT = ["--memory-limit", f"{WARM_MIB}MiB", "--recipe", "r.yaml"]
NO_CHUNKS = ["--keep", "chunked_loss"]  # with it, a long row of the tiny model cannot be kept
ACCEPTED = ["--max-data-loss", "5"]
OOM = "can't allocate memory"

# accelerate counts one rank for DeepSpeed on the CPU, unless it is told the backend, and so does ZeRO-3 as it loads.
# And DeepSpeed would spend minutes on a fresh machine compiling an all-reduce that only its inference uses.
CPU_DEEPSPEED = """
import importlib.util, os, sys

def use_gloo(module):
    module.PartialState._prepare_backend = lambda *_, **__: ("gloo", module.DistributedType.MULTI_CPU)

def compile_nothing(module):
    module.build_shm_op = lambda: None

def join_before_loading(module):
    original = module.Init.__init__
    def init(self, *args, **kwargs):
        module.dist.init_distributed("gloo")
        original(self, *args, **kwargs)
    module.Init.__init__ = init

PATCHES = {
    "accelerate.state": use_gloo,
    "deepspeed.comm.torch": compile_nothing,
    "deepspeed.runtime.zero.partition_parameters": join_before_loading,
}

class Patcher:
    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES or "LOCAL_RANK" not in os.environ:
            return None
        patch = PATCHES.pop(name)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        def patched(module):
            execute(module)
            patch(module)
        spec.loader.exec_module = patched
        return spec

sys.meta_path.insert(0, Patcher())
"""


def sft(data, size, accumulation, *flags):
    return ["swift", "sft", *rig.TEXT, "--dataset", data, *rig.batch(size, accumulation), "--output_dir", "out", *flags]


def changed(recipe):
    return {knob: value for knob, value in recipe["settings"].items() if value != recipe["original"][knob]}


def rows_lost(recipe):
    return recipe["data_loss"]["rows"], recipe["data_loss"]["of"]


def launches(recipe):
    return [(trial["kind"], trial["result"]) for trial in recipe["trials"]]


def assert_same_losses(trainer, unlimited, output_dir="out"):
    steps = rig.logged_steps(trainer.folder / output_dir)
    assert [step for step, _ in steps] == [step for step, _ in unlimited]
    assert [loss for _, loss in steps] == pytest.approx([loss for _, loss in unlimited], abs=1e-3)


def two_ranks():
    return {"NPROC_PER_NODE": "2", "MASTER_PORT": str(free_ports())}


def processes_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]
