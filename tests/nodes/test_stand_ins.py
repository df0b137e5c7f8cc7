"""Two simulated nodes, whose ranks wait for each other for ever."""

import signal

import pytest

from tests.fakes.machine import Card, wait_until

pytestmark = pytest.mark.slow
extended = pytest.mark.extended

FLAGS = "--model m --per_device_train_batch_size 6 --gradient_accumulation_steps 1 --gradient_checkpointing false"
SWIFT = f"NPROC_PER_NODE=1 swift sft {FLAGS} --save_steps 4"
GUARD = "--no-rehearse --recipe r.yaml"
LATE_OOM = {"steps": 12, "heavy_step": 10, "heavy_rank": 1}


def batches(machine):
    return [int(launch["flags"]["per_device_train_batch_size"]) for launch in machine.events("launch")]


def steps(*spans):
    return [step for first, last in spans for step in range(first, last + 1)]


def test_an_oom_on_one_node_resumes_both_from_their_own_checkpoints(nodes):
    nodes.workload(**LATE_OOM)
    assert nodes.guard(f"{GUARD} {SWIFT} --save_on_each_node true") == [0, 0]
    assert batches(nodes[0]) == batches(nodes[1]) == [6, 2]
    assert nodes[0].trained_steps() == steps((1, 9), (9, 12))
    assert nodes[0].recipe()["settings"] == nodes[1].recipe()["settings"]
    assert nodes[0].recipe()["effective_batch"] == 12
    assert "node 1 failed: " in nodes.said[0]
    assert nodes.processes() == []


@extended
@pytest.mark.parametrize("is_shared", [True, False])
def test_resuming_needs_a_checkpoint_that_every_node_has(nodes, is_shared):
    nodes.workload(**LATE_OOM)
    if is_shared:
        nodes.share_a_folder()
    assert nodes.guard(f"{GUARD} {SWIFT}") == [0, 0]
    assert nodes[0].trained_steps() == steps((1, 9), (9 if is_shared else 1, 12))
    assert all("or --save_on_each_node true" in said for said in nodes.said)


@extended
def test_the_strictest_limits_hold_for_both(nodes):
    nodes.workload(row=2000)
    assert nodes.guard(f"{GUARD} {SWIFT}", f"--keep batch_size {GUARD} {SWIFT}") == [0, 0]
    assert set(batches(nodes[0]) + batches(nodes[1])) == {6}
    assert nodes[0].recipe()["settings"]["checkpointing"]


@extended
def test_the_smaller_card_decides_and_the_recipe_is_remembered_only_by_both(nodes):
    nodes[1].install(Card(4096))
    line = f"{GUARD} {SWIFT}"
    assert nodes.guard(line) == [0, 0]
    assert batches(nodes[0])[-1] == batches(nodes[1])[-1] == 3
    assert nodes.guard(line) == [0, 0]
    assert all("remembered" in said for said in nodes.said)
    next(nodes[1].folder.glob(".swiftguard/remembered/*")).unlink()
    assert nodes.guard(line) == [0, 0]
    assert not any("remembered" in said for said in nodes.said)
    assert batches(nodes[0]) == batches(nodes[1])


def test_nodes_with_other_settings_run_as_typed_and_still_end_together(nodes):
    nodes.workload(**LATE_OOM)
    assert nodes.guard(f"{GUARD} {SWIFT}", f"{GUARD} {SWIFT} --max_length 1024") == [1, 1]
    assert batches(nodes[0]) == batches(nodes[1]) == [6]
    assert all("it runs once as typed: node 1 and node 0 differ in max_length" in said for said in nodes.said)


@extended
@pytest.mark.parametrize("guarded", [0, 1])
def test_beside_a_node_without_swiftguard_it_runs_as_typed(nodes, guarded):
    process = nodes[guarded].start(f"--peer-wait 2s {SWIFT}", text=True)
    assert nodes[1 - guarded].plain("env", *SWIFT.split()).returncode == 0
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert f"it runs once as typed: no swiftguard answered on node {1 - guarded} within 2 s" in said


@extended
def test_another_error_ends_both_with_its_code(nodes):
    nodes[1].workload(fault="error")
    assert nodes.guard(f"{GUARD} {SWIFT}") == [1, 1]
    assert batches(nodes[0]) == [6]
    assert "node 1 failed" in nodes.said[0] and "a row has no labels" in nodes.said[0]


@extended
@pytest.mark.parametrize("victim", [0, 1])
def test_after_a_supervisor_is_killed_the_same_commands_go_on(nodes, victim):
    nodes.workload(steps=12, fault="pause", fault_step=7)
    line = f"{GUARD} {SWIFT} --save_on_each_node true"
    running = nodes.start(line)
    for machine in nodes.machines:
        machine.wait_for_pause()
    running[victim].kill()
    assert nodes.finish()[1 - victim] == 125
    assert f"swiftguard on node {victim} was killed" in nodes.said[1 - victim]
    wait_until(lambda: not nodes.processes())
    nodes.workload(steps=12)
    assert nodes.guard(line) == [0, 0]
    assert nodes[0].trained_steps() == steps((1, 6), (5, 12))


@extended
def test_a_node_that_cannot_meet_the_others_does_not_resume_on_its_own(nodes):
    node = nodes[0]
    node.env = {name: value for name, value in node.env.items() if name != "SIMULATED_NETWORK"}
    node.write("train.py", "import simulated_trainer\nsimulated_trainer.script()\n")
    node.write("out/checkpoint-4/rng_state_1.pth", "the other node's")
    line = f"torchrun --nnodes 2 --rdzv_backend etcd train.py {FLAGS} --save_steps 4 --output_dir out"
    node.workload(steps=8, fault="pause", fault_step=7)
    with node.start(line) as killed:
        node.wait_for_pause()
        killed.kill()
    wait_until(lambda: not node.processes())
    node.write("out/checkpoint-4/rng_state_0.pth", "state")
    node.workload(steps=8)
    assert node.guard(line).returncode == 0
    assert node.trained_steps() == steps((1, 6), (1, 8))


@extended
def test_a_signal_to_one_node_stops_both(nodes):
    nodes.workload(fault="pause")
    running = nodes.start(f"{GUARD} {SWIFT}")
    for machine in nodes.machines:
        machine.wait_for_pause()
    running[1].send_signal(signal.SIGTERM)
    first, second = nodes.finish()
    assert first == second != 0
    assert "node 1 was told to stop" in nodes.said[0]


@extended
def test_a_supervisor_for_each_rank_watches_its_own_card(nodes):
    nodes.workload(**LATE_OOM)
    for rank, machine in enumerate(nodes.machines):
        machine.install(Card(), Card())
        machine.env |= {"WORLD_SIZE": "2", "RANK": str(rank), "LOCAL_RANK": str(rank)}
    nodes.share_a_folder()
    nodes[0].write("train.py", "import simulated_trainer\nsimulated_trainer.script()\n")
    assert nodes.guard(f"{GUARD} python train.py {FLAGS} --save_steps 4 --output_dir out") == [0, 0]
    assert nodes[0].trained_steps() == steps((1, 9), (9, 12))
    assert nodes[0].recipe()["settings"]["batch_size"] == 2


@extended
def test_megatron_is_searched_by_trials_that_one_node_ends(nodes):
    nodes.workload(row=2000)
    line = "NPROC_PER_NODE=1 megatron sft --model m --micro_batch_size 4 --output_dir out --num_train_epochs 1"
    assert nodes.guard(f"--recipe r.yaml {line}") == [0, 0]
    assert any(launch["trial"] for launch in nodes[1].events("launch"))
    assert nodes[0].recipe()["settings"]["batch_size"] == nodes[1].recipe()["settings"]["batch_size"] == 2


@extended
def test_a_shell_script_on_each_node(nodes):
    nodes.workload(row=2000)
    for machine in nodes.machines:
        machine.write("train.sh", f"{SWIFT}\n")
    assert nodes.guard(f"{GUARD} bash train.sh") == [0, 0]
    assert batches(nodes[0]) == batches(nodes[1]) != [6]


@extended
def test_nodes_with_different_keys_run_as_typed(nodes):
    for place, machine in enumerate(nodes.machines):
        machine.env["SWIFTGUARD_PEER_KEY"] = f"made-up-key-{place}"
        machine.write("train.sh", f"{SWIFT}\n")
    assert nodes.guard("--peer-wait 4s bash train.sh") == [0, 0]
    assert "no swiftguard answered on node 1" in nodes.said[0]
    assert "has another key" in nodes.said[1]
