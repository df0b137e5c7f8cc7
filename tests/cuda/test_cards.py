"""Cards that are shared, unequal, or short of a feature."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from swiftguard.core import GIB, MIB
from swiftguard.emulator import Card
from swiftguard.emulator.cards import NO_PERMISSION
from tests.cuda.scenarios import MIXED, MODEL, trains_once
from tests.emulator.workspace import TINY, command
from tests.fakes.machine import wait_until
from tests.real.checks import changed, launches, two_ranks

pytestmark = pytest.mark.trainer(env="vision")
AS_TYPED = {"expandable_segments": True}
SMALLER_BATCH = {"batch_size", "grad_accum", "expandable_segments"}
SHORT = [*TINY, "--dataset", "short.jsonl", "--per_device_train_batch_size", "4", "--max_steps", "2"]
WATCHED = """
import json
from swiftguard.supervise import Machine
print(json.dumps([gpu.uuid[4:] for gpu in Machine().gpus("1,0")]))
"""
USED = """
import json, torch
print(json.dumps([str(torch.cuda.get_device_properties(device).uuid) for device in (1, 0)]))
"""


@pytest.mark.parametrize("order", [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}], ids=["fastest first", "by bus"])
def test_the_cards_that_are_watched_are_those_that_torch_uses(cards, order):
    workspace = cards(Card(1024, handle_error=NO_PERMISSION), 16, 24)
    used = json.loads(succeeded(workspace.plain("python", "-c", USED, env=order)).stdout)
    assert json.loads(succeeded(workspace.plain(sys.executable, "-c", WATCHED, env=order)).stdout) == used
    assert [uuid[:4] for uuid in used] == (["0002", "0001"] if order else ["0001", "0002"])


@pytest.mark.extended
@pytest.mark.parametrize("has_ranks", [False, True], ids=["a split model", "two ranks"])
def test_two_cards_of_different_sizes(cards, has_ranks):
    workspace = cards(16, 24)
    workspace.write_rows("rows.jsonl", MIXED[:32])
    workspace.env |= two_ranks() if has_ranks else {}
    typed = command("qwen2.5-3b" if has_ranks else MODEL, "rows.jsonl", 8, 1, *["--ddp_backend", "gloo"] * has_ranks)
    recipe, _ = trains_once(workspace, *typed)
    assert (recipe["settings"]["batch_size"], recipe["memory"]["limit_gib"]) == (2, 15.82)


@pytest.mark.extended
def test_a_neighbour_that_holds_part_of_the_card(cards):
    workspace = cards(Card(40 * 1024, neighbour_mib=16 * 1024))
    workspace.write_rows("rows.jsonl", MIXED[:16])
    succeeded(workspace.guarded("--recipe", "r.yaml", *command(MODEL, "rows.jsonl", 8, 1)))
    recipe = workspace.recipe()
    assert (launches(recipe), set(changed(recipe))) == ([("rehearsal", "gpu_oom")], SMALLER_BATCH)
    succeeded(workspace.plain(*recipe["command"], env=recipe["env"]))
    assert recipe["memory"] == {"peak_gib": pytest.approx(workspace.peak() / GIB - 16, rel=0.02), "limit_gib": 23.55}


@pytest.mark.extended
def test_a_neighbour_that_comes_later_takes_nothing_from_the_memory_limit(cards):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", MIXED[:16])
    words = ["search", "--memory-limit", "24GiB", "--recipe", "r.yaml", *command(MODEL, "rows.jsonl", 1, 1)]
    with subprocess.Popen([sys.executable, "-m", "swiftguard", *words], cwd=workspace.folder, env=workspace.env) as run:
        wait_until(lambda: workspace.emulator.peaks()[0] > 10 * GIB, seconds=300)
        workspace.emulator.install(replace(workspace.emulator.cards[0], neighbour_mib=30 * 1024))
    assert (run.returncode, changed(workspace.recipe())) == (0, AS_TYPED)
    assert 17 < workspace.recipe()["memory"]["peak_gib"] < 18


@pytest.mark.extended
def test_a_card_whose_processes_nvml_will_not_list(cards):
    workspace = cards(Card(24 * 1024, processes_error=NO_PERMISSION))
    workspace.write_rows("rows.jsonl", MIXED[:16])
    recipe, _ = trains_once(workspace, *command(MODEL, "rows.jsonl", 8, 1))
    assert set(changed(recipe)) == SMALLER_BATCH


@pytest.mark.extended
@pytest.mark.parametrize("cause", ["the card", "a plugin"])
def test_where_expandable_segments_do_not_work_the_command_runs_without_them(cards, cause):
    workspace = cards(Card(2048, has_virtual_memory=cause != "the card"))
    own_options = "import torch\ntorch.cuda.memory._set_allocator_settings('expandable_segments:False')\n"
    (workspace.folder / "own.py").write_text(own_options * (cause == "a plugin"))
    result = succeeded(workspace.guarded("search", "--recipe", "r.yaml", *SHORT, "--external_plugins", "own.py"))
    assert "expandable_segments does not work here" in result.stderr
    assert (changed(workspace.recipe()), len(workspace.recipe()["trials"])) == ({}, 2)


@pytest.mark.extended
def test_the_memory_limit_covers_what_is_taken_outside_the_allocator_later(cards):
    """As NCCL does with its buffers."""
    workspace = cards(8)
    (workspace.folder / "buffers.py").write_text(
        "import ctypes, functools, torch\n"
        "@functools.cache\ndef take():\n    ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 1 << 30)\n"
        "torch.nn.modules.module.register_module_forward_hook(lambda *_: take())\n"
    )
    typed = [*TINY, "--dataset", "rows.jsonl", *rig.batch(4, 1)]
    around_the_long_row = (workspace.folder / "late.jsonl").read_text().splitlines()[108:120]
    (workspace.folder / "rows.jsonl").write_text("\n".join(around_the_long_row))
    limit = ["--memory-limit", "2300MiB", "--recipe", "r.yaml"]
    succeeded(workspace.guarded(*limit, *typed, "--external_plugins", "buffers.py"))
    assert set(changed(workspace.recipe())) == SMALLER_BATCH
    assert workspace.recipe()["memory"]["peak_gib"] <= workspace.recipe()["memory"]["limit_gib"]
    assert 1536 * MIB < workspace.emulator.peaks()[0] <= 2300 * MIB


NEIGHBOURS = pytest.mark.parametrize(
    "card",
    [Card(80 * 1024), Card(80 * 1024, pid_offset=5_000_000), Card(80 * 1024, processes_error=NO_PERMISSION)],
    ids=["on the host", "in a container", "with no list of processes"],
)
# The neighbour takes more than the limit while torch is imported, more before the context is made, and more after it.
CROWDED = """
import os, struct, time

def neighbour(gib):
    with open(os.environ["EMULATED_GPU"] + "/ledger", "r+b") as ledger:
        ledger.seek(64)
        ledger.write(struct.pack("Q", gib << 30))

neighbour(9)
import torch
time.sleep(1)
neighbour(14)
torch.cuda.init()
weight = torch.nn.Parameter(torch.zeros(4, device="cuda"))
neighbour(16)
torch.optim.SGD([weight]).step()
blocks = []
try:
    while True:
        blocks.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    print(len(blocks) / 4)
"""


@pytest.mark.extended
@NEIGHBOURS
def test_a_neighbour_that_loads_at_the_same_moment_takes_nothing_from_the_cap(cards, card):
    workspace = cards(card)
    (workspace.folder / "crowded.py").write_text(CROWDED)
    result = succeeded(workspace.guarded("--memory-limit", "8GiB", "python", "crowded.py"))
    assert 7 <= float(result.stdout) <= 7.25


@pytest.mark.extended
@NEIGHBOURS
def test_a_neighbour_that_loads_at_the_same_moment_is_not_in_the_recipe(cards, card):
    workspace = cards(card)
    workspace.write_rows("rows.jsonl", MIXED[:16])
    words = ["search", "--memory-limit", "24GiB", "--recipe", "r.yaml", *command(MODEL, "rows.jsonl", 1, 1)]
    with subprocess.Popen([sys.executable, "-m", "swiftguard", *words], cwd=workspace.folder, env=workspace.env) as run:
        wait_until(lambda: list(workspace.folder.glob(".swiftguard/runs/*/launch-1.log")))
        workspace.emulator.install(replace(card, neighbour_mib=14 * 1024))
        wait_until(lambda: workspace.emulator.peaks()[0] > 20 * GIB or run.poll() is not None, seconds=300)
        workspace.emulator.install(replace(card, neighbour_mib=16 * 1024))
    assert run.returncode == 0
    assert changed(workspace.recipe()) == AS_TYPED
    assert workspace.recipe()["peak_parts_gib"]["runtime"] < 1
    assert 17 < workspace.recipe()["memory"]["peak_gib"] < 18


OWN_BUFFER = """
ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 1 << 30)
neighbour(16)
"""


@pytest.mark.extended
def test_in_a_container_a_buffer_of_its_own_is_told_from_a_neighbours(cards):
    workspace = cards(Card(80 * 1024, pid_offset=5_000_000))
    (workspace.folder / "crowded.py").write_text("import ctypes" + CROWDED.replace("neighbour(16)", OWN_BUFFER))
    result = succeeded(workspace.guarded("--memory-limit", "8GiB", "python", "crowded.py"))
    assert 6 <= float(result.stdout) <= 6.25


FROM_STEP_4 = """
import os, struct, torch, transformers

def neighbour(mib):
    with open(os.environ["EMULATED_GPU"] + "/ledger", "r+b") as ledger:
        ledger.seek(64)
        ledger.write(struct.pack("Q", mib << 20))

def step(self, *args, original=transformers.Trainer.get_batch_samples):
    if self.state.global_step == 3:
        torch.cuda.empty_cache()
        neighbour((torch.cuda.mem_get_info()[0] >> 20) - 2500)
    return original(self, *args)

transformers.Trainer.get_batch_samples = step
"""


@pytest.mark.extended
def test_a_rescue_from_a_neighbour_does_not_shrink_the_recipes_batch(cards):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", [600] * 40)
    (workspace.folder / "neighbour.py").write_text(FROM_STEP_4)
    typed = command(MODEL, "rows.jsonl", 8, 1, "--external_plugins", "neighbour.py")
    succeeded(workspace.guarded("--no-rehearse", "--recipe", "r.yaml", *typed))
    recipe = workspace.recipe()
    assert recipe["guard"] == {"steps_split": 2, "steps_redone": 1}
    assert recipe["settings"]["batch_size"] == 8
