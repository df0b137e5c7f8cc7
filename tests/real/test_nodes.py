"""Real ms-swift on two nodes that meet on loopback, and share no folder."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.tiny import rig
from tests.conftest import Trainer
from tests.guard.checks import zero_flags
from tests.ports import free_ports
from tests.real.checks import (
    ACCEPTED,
    CPU_DEEPSPEED,
    LIMIT,
    NO_CHUNKS,
    assert_same_losses,
    changed,
    launches,
    processes_in,
    sft,
    two_ranks,
)

pytestmark = [pytest.mark.trainer(env="swift4"), pytest.mark.extended]
COMMAND = sft("late.jsonl", 6, 1, *rig.IN_ORDER, "--ddp_backend", "gloo")
SCRIPT = ["-m", "swift.cli.sft", *COMMAND[2:]]


@pytest.fixture
def nodes(tmp_path, trainer_name):
    for place in "01":
        tmp_path.joinpath(place).mkdir()
    return [Trainer(tmp_path / place, trainer_name) for place in "01"]


@pytest.fixture
def unlimited(trainer_name, once):
    def train(folder):
        rig.succeeded(Trainer(folder, trainer_name).plain(*COMMAND, env=two_ranks()))

    return rig.logged_steps(once([trainer_name, "two ranks", *COMMAND], train) / "out")


def by_swift(place, port):
    return ["NNODES=2", f"NODE_RANK={place}", "NPROC_PER_NODE=1", f"MASTER_PORT={port}", *COMMAND]


def by_c10d(place, port):
    meeting = ["--rdzv_backend", "c10d", "--rdzv_endpoint", f"127.0.0.1:{port}", "--local_addr", "127.0.0.1"]
    return ["torchrun", "--nnodes", "2", *meeting, *SCRIPT]


def by_accelerate(place, port):
    meeting = ["--machine_rank", place, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return ["accelerate", "launch", "--multi_gpu", "--num_machines", "2", "--num_processes", "2", *meeting, *SCRIPT]


def as_a_rank(place, port):
    ranks = ["WORLD_SIZE=2", f"RANK={place}", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1"]
    return [*ranks, f"MASTER_PORT={port}", "python", *SCRIPT]


def guard(nodes, spelling, options=(), flags=()):
    """Returns the node of rank 0, and what it said."""
    port = free_ports()
    with ThreadPoolExecutor() as pool:
        words = ([*LIMIT, *options, *spelling(place, port), *flags] for place in (0, 1))
        results = list(pool.map(lambda node, argv: node.guarded(*argv), nodes, words))
    for result in results:
        print(*(line for line in result.stderr.splitlines() if "swiftguard" in line[:12]), "", sep="\n")
    said = [rig.succeeded(result).stderr for result in results]
    first, second = (node.recipe() for node in nodes)
    assert (first["settings"], launches(first)) == (second["settings"], launches(second))
    assert (first["world_size"], first["effective_batch"]) == (2, 12)
    assert set(changed(first)) == {"batch_size", "grad_accum"}
    assert [processes_in(node.folder) for node in nodes] == [[], []]
    return next((node, text) for node, text in zip(nodes, said, strict=True) if rig.logged_steps(node.folder / "out"))


def test_a_long_row_on_one_node_is_split_in_the_first_launch(nodes, unlimited):
    first, said = guard(nodes, by_swift)
    assert "launch 2" not in said
    assert_same_losses(first, unlimited)


def test_under_zero_a_step_is_redone_on_both_nodes(nodes, unlimited):
    for node in nodes:
        (node.folder / "sitecustomize.py").write_text(CPU_DEEPSPEED)

    def under_zero(place, port):
        return ["DS_ACCELERATOR=cpu", "PYTHONPATH=.", *by_swift(place, port)]

    first, said = guard(nodes, under_zero, ["--no-rehearse"], zero_flags(2))
    assert "launch 2" not in said
    assert first.recipe()["guard"]["steps_redone"] == 1
    assert_same_losses(first, unlimited)


@pytest.mark.parametrize("spelling", [by_swift, by_c10d, by_accelerate, as_a_rank])
def test_a_change_that_needs_another_launch(nodes, unlimited, spelling):
    first, said = guard(nodes, spelling, ["--no-step-guard"])
    assert "launch 2, training" in said
    assert_same_losses(first, unlimited)


def test_a_late_oom_resumes_from_the_checkpoints_of_each_node(nodes, unlimited):
    flags = ["--save_steps", "4", "--save_on_each_node", "true"]
    first, said = guard(nodes, by_swift, ["--no-rehearse", "--no-step-guard"], flags)
    assert "resuming from step 8" in said
    steps = rig.logged_steps(first.folder / "out")
    assert [step for step, _ in steps].count(8) == 1
    assert dict(steps) == pytest.approx(dict(unlimited), abs=1e-3)


def test_no_node_loses_rows_unless_all_accept_it(nodes):
    port = free_ports()
    flags = ["--dataset", "outlier.jsonl", *rig.batch(1, 6)]
    words = [[*LIMIT, *NO_CHUNKS, *own, *by_swift(place, port), *flags] for place, own in enumerate([ACCEPTED, []])]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda node, argv: node.guarded(*argv), nodes, words))
    assert [result.returncode for result in results] == [123, 123]
    assert [result.stderr.count("--max-data-loss 5") for result in results] == [1, 1]
    assert not rig.logged_steps(nodes[0].folder / "out")
