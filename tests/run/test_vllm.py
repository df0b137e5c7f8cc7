"""GRPO beside vLLM's stand-in, on a simulated GPU."""

import pytest

pytestmark = pytest.mark.slow

GRPO = "--recipe r.yaml swift rlhf --rlhf_type grpo --model m --use_vllm true --per_device_train_batch_size 4"


def trained(machine, flags):
    result = machine.guard(f"{GRPO} {flags}")
    assert result.returncode == 0, result.stderr
    assert machine.trained_steps() == [*range(1, 7)]
    return machine.recipe()["settings"], machine.events("launch")[-1]["flags"]


@pytest.mark.parametrize("typed", [0.2, 0.9], ids=["no room for the cache", "less is free than its share"])
def test_vllms_own_message_moves_its_share_and_nothing_else(machine, typed):
    machine.workload(weights=2000, vllm=3000)
    settings, flags = trained(machine, f"--vllm_mode colocate --vllm_gpu_memory_utilization {typed}")
    assert 3000 < settings["vllm_memory"] * 8192 < 8192 - 2500
    assert (settings["batch_size"], settings["vllm_sleep"]) == (4, "off")
    assert float(flags["vllm_gpu_memory_utilization"]) == settings["vllm_memory"]


def test_beside_a_server_only_the_trainer_changes_and_the_generation_batch_stays(machine):
    machine.workload(row=8000)
    settings, flags = trained(machine, "--vllm_mode server --vllm_server_host rollout --steps_per_generation 4")
    assert (settings["batch_size"], flags["steps_per_generation"]) == (2, "8")
    assert not {"vllm_memory", "vllm_sleep"} & settings.keys()
    assert not {"vllm_gpu_memory_utilization", "sleep_level"} & flags.keys()
