"""Real commands under ZeRO and FSDP 2, on two ranks of the CPU: one launch, and no step lost."""

import json

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from tests.guard.checks import FAST, assert_same_training, on, rescues, starts, zero_flags
from tests.real.checks import processes_in, two_ranks
from tests.real.test_fsdp import CPU_FSDP

pytestmark = pytest.mark.extended

STEPS = 6
TAKEN = {"TAKE": "5:forward", "TAKE_STEPS": "2", "TAKE_RANK": "1", "TAKE_ALL_BUT_MIB": "48", **rig.NO_HEAP}
FSDP2 = {"fsdp_version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "cpu_ram_efficient_loading": False}


def preparing(device):
    def prepare(folder):
        (folder / "cpu_fsdp.py").write_text(CPU_FSDP)
        (folder / "fsdp.json").write_text(json.dumps({"fsdp": "full_shard auto_wrap", "fsdp_config": FSDP2}))
        rows = map(json.loads, (folder / "even.jsonl").read_text().splitlines())
        build.save_rows(folder / "even-pairs.jsonl", [{**row, "rejected_response": "w100 w101"} for row in rows])
        imports = "import os, note_weights\nif 'TAKE' in os.environ: import take_memory\n"
        (folder / "plugin.py").write_text(imports)
        (folder / "script.py").write_text(imports + (folder / "train.py").read_text())
        (folder / "fsdp_script.py").write_text("import cpu_fsdp\n" + (folder / "script.py").read_text())

    prepare(device.folder)
    device.room_mib = 900
    return prepare


def command_for(device, trainer, sharding):
    flags = [*FAST, "--max_steps", str(STEPS), "--save_strategy", "no", "--ddp_backend", "gloo"]
    flags += [] if sharding == "fsdp2" else zero_flags(int(sharding[-1]))
    if trainer == "script":
        script = "fsdp_script.py" if sharding == "fsdp2" else "script.py"
        flags += ["--fsdp", "full_shard", "--fsdp_config", json.dumps(FSDP2)] if sharding == "fsdp2" else []
        launcher = (
            f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {two_ranks()['MASTER_PORT']}".split()
        )
        return [*launcher, script, *device.script("even.jsonl", 12, 2, *flags)[2:]]
    flags += ["--external_plugins", "plugin.py", *(["cpu_fsdp.py", "--fsdp", "fsdp.json"] * (sharding == "fsdp2"))]
    if trainer == "dpo":
        return ["swift", "rlhf", "--rlhf_type", "dpo", *device.sft("even-pairs.jsonl", 12, 1, *flags)[2:]]
    return device.sft("even.jsonl", 12, 2, *flags)


def environment(device, sharding):
    return two_ranks() | ({} if sharding == "fsdp2" else device.with_deepspeed(is_oldest="oldest" in sharding))


def digests(folder, rank):
    return list(map(json.loads, (folder / f"weights-{rank}.jsonl").read_text().splitlines()))


def assert_the_same(device, trainer, unlimited):
    assert [step for step, _ in digests(device.folder, 0)] == list(range(1, STEPS + 1))
    if trainer != "script":
        assert_same_training(device.folder, unlimited)
        return
    states = (json.loads((own / "out/trainer_state.json").read_text()) for own in (device.folder, unlimited))
    found, wanted = ([entry["loss"] for entry in state["log_history"] if "loss" in entry] for state in states)
    assert found == pytest.approx(wanted, abs=1e-4)


@on("swift4")
@pytest.mark.parametrize("sharding", ["zero2", "zero3", "fsdp2", "oldest-zero2"])
@pytest.mark.parametrize("trainer", ["sft", "dpo", "script"])
def test_it_starts_once_as_typed_and_loses_no_step_when_memory_is_taken(device, where, trainer, sharding):
    prepare = preparing(device)
    command = command_for(device, trainer, sharding)
    unlimited = device.unlimited(command, environment(device, sharding), prepare)
    result = succeeded(device.guarded(*command, env=environment(device, sharding) | TAKEN))
    assert starts(result) == 1
    assert "swiftguard: warning" not in result.stderr
    assert min(rescues(result)) == "step 5"
    for rank in (0, 1):
        assert digests(device.folder, rank)[:4] == digests(unlimited, rank)[:4]
    assert_the_same(device, trainer, unlimited)
    assert processes_in(device.folder) == []


@on("swift4")
def test_a_recovery_that_stalls_ends_in_a_new_launch_from_the_last_checkpoint(device, where):
    prepare = preparing(device)
    command = command_for(device, "sft", "zero2")
    unlimited = device.unlimited(command, environment(device, "zero2"), prepare)
    env = environment(device, "zero2") | TAKEN | {"STALL": "0"}
    result = succeeded(device.guarded(*command, "--save_strategy", "steps", "--save_steps", "4", env=env))
    assert "the ranks did not recover in time" in result.stderr
    assert starts(result) > 1
    assert_the_same(device, "sft", unlimited)
    assert processes_in(device.folder) == []
