"""Where the nodes of a command meet, and FSDP's knob."""

from dataclasses import replace

import pytest

from swiftguard import frameworks
from swiftguard.core import Command, Meeting, Policy
from swiftguard.search.candidates import Candidates

SCRIPT = "train.py --per_device_train_batch_size 8 --gradient_accumulation_steps 1"
SWIFT = "swift sft --per_device_train_batch_size 8 --gradient_accumulation_steps 1"
FACTORY = "llamafactory-cli train --per_device_train_batch_size 8"
ACCELERATE = "accelerate launch --num_machines 2 --num_processes 8 --machine_rank 1 --main_process_ip head"
RANK = "WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head"
FACTORY_NODE = "FORCE_TORCHRUN=1 NPROC_PER_NODE=4 MASTER_ADDR=head MASTER_PORT=29500"
SECOND = Meeting("head", 29500, 2, 1, 4)


@pytest.mark.parametrize(
    ("line", "meeting"),
    [
        (f"NNODES=2 NODE_RANK=1 NPROC_PER_NODE=4 MASTER_ADDR=head {SWIFT}", SECOND),
        (f"{FACTORY_NODE} NNODES=2 NODE_RANK=1 {FACTORY}", SECOND),
        (f"{FACTORY_NODE} NNODES=2 NODE_RANK=1 RDZV_ID=a {FACTORY}", replace(SECOND, place=None)),
        (f"{FACTORY_NODE} MIN_NNODES=1 MAX_NNODES=2 {FACTORY}", None),
        (f"NNODES=2 {SWIFT}", Meeting("127.0.0.1", 29500, 2, 0, 1)),
        (f"torchrun --nnodes 2 --node-rank 1 --nproc-per-node 4 --master-addr head {SCRIPT}", SECOND),
        (f"PET_NODE_RANK=1 torchrun --nnodes 2:2 --nproc_per_node 4 --rdzv_endpoint head:29500 {SCRIPT}", SECOND),
        (f"torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint [::1] {SCRIPT}", Meeting("::1", 29400, 2, None, 1)),
        (f"{ACCELERATE} --multi_gpu {SCRIPT}", SECOND),
        (f"{ACCELERATE} --use_deepspeed --deepspeed_multinode_launcher standard {SCRIPT}", SECOND),
        (f"{RANK} python {SCRIPT}", Meeting("head", 29500, 8, 5, 4, 1)),
        (f"NPROC_PER_NODE=4 MASTER_ADDR=head {SWIFT}", None),
    ],
)
def test_where_they_meet(work, line, meeting):
    job = work.job(line)
    assert (job.meeting, job.unsearchable) == (meeting, None)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"deepspeed --hostfile hosts {SCRIPT}", "swiftguard torchrun --nnodes"),
        (f"{ACCELERATE} --use_deepspeed {SCRIPT}", "--deepspeed_multinode_launcher standard"),
        (f"{ACCELERATE} --config_file cpu.yaml {SCRIPT}", "MPI starts"),
        (f"torchrun --nnodes 1:4 --rdzv_backend c10d {SCRIPT}", "may change"),
        (f"torchrun --nnodes 2 --rdzv_backend etcd {SCRIPT}", "etcd"),
        (f"NNODES=2 NODE_RANK=2 {SWIFT}", "not the rank of one"),
        (f"FORCE_TORCHRUN=1 NNODES=2 NODE_RANK=0 {FACTORY}", "Set MASTER_PORT"),
        (f"FORCE_TORCHRUN=1 NNODES=2 RDZV_ID=a {FACTORY}", "Set MASTER_PORT"),
        (f"{FACTORY_NODE} RDZV_ID=a MIN_NNODES=1 MAX_NNODES=2 {FACTORY}", "may change"),
        (f"NNODES=2 MASTER_PORT=0 {SWIFT}", "no fixed port"),
        (f"{RANK} TORCHELASTIC_RUN_ID=a python {SCRIPT}", "one of 8 ranks"),
        (f"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 MASTER_ADDR=head python {SCRIPT}", "one of 4 ranks"),
    ],
)
def test_why_they_cannot(work, line, reason):
    work.write("cpu.yaml", "distributed_type: MULTI_CPU\n")
    work.write("hosts", "a slots=2\nb slots=2\n")
    job = work.job(line)
    assert job.meeting is None
    assert reason in job.unsearchable


@pytest.mark.parametrize(
    "line",
    [SWIFT, FACTORY, "trl sft", f"python {SCRIPT}", f"torchrun --standalone {SCRIPT}", f"accelerate launch {SCRIPT}"],
)
def test_a_command_is_moved_onto_two_nodes_with_its_effective_batch(work, line):
    job = work.reread(work.read(line).retarget(gpus=4, port=1234, side_dir=work.side, meeting=SECOND))
    assert (job.meeting, job.world_size, job.effective_batch) == (SECOND, 8, 8)


@pytest.mark.parametrize("line", [SWIFT, FACTORY])
def test_exported_nodes_do_not_outlive_a_move_onto_one(work, line):
    exported = {"NNODES": "2", "NODE_RANK": "1"}
    training = frameworks.read(Command(tuple(line.split())), exported, 4, {})
    moved = training.retarget(gpus=4, port=1234, side_dir=work.side)
    assert frameworks.read(moved, exported, 4, {}).job.world_size == 4


def test_fsdp_begins_to_accumulate_only_with_its_gradients_sharded(work):
    training = work.read(f"torchrun --nproc_per_node 2 {SCRIPT} --fsdp full_shard")
    typed = training.job.settings
    tried = [settings for chain in Candidates(training.job, Policy()).chains(typed) for settings in chain]
    assert {settings.gradient_sync for settings in tried if settings.grad_accum > 1} == {"each-batch"}
    chosen = replace(typed.with_batch(2), gradient_sync="each-batch")
    assert work.reread(training.render(chosen, work.side)).settings == chosen
    assert work.job(f"torchrun --nproc_per_node 2 {SCRIPT}").settings.gradient_sync is None
