"""SIGTERM and --resume, with real trainers: whatever is logged is logged once, and is that of an unbroken run."""

import re
import shlex

import pytest

from tests.ports import free_ports
from tests.preemption.jobs import Job
from tests.real.checks import processes_in

pytestmark = pytest.mark.trainer(env="swift4")
extended = pytest.mark.extended
EVALUATES = ["--num_train_epochs", 2, "--eval_strategy", "epoch"]


@pytest.fixture
def make(tmp_path):
    """Gives a job, and what its unbroken run logs."""
    jobs = []

    def job_and_log(*flags, **kind):
        jobs.append(Job(tmp_path / "job", *flags, **kind))
        return jobs[-1], Job(tmp_path / "unbroken", *flags, **kind).unbroken()

    yield job_and_log
    for job in jobs:
        if job.process:
            job.process.kill()


def stop(job, *, everyone):
    """Returns the step that was saved."""
    job.terminate(everyone=everyone)
    assert job.finish() == 143, job.said
    saved = re.search(r"stopped by SIGTERM: step (\d+) is saved", job.said)
    assert saved, job.said
    named = re.search(r"the newest checkpoint is (\S+)", job.said)[1]
    assert named.endswith(f"checkpoint-{saved[1]}")
    assert (job.folder / named).is_dir()
    assert processes_in(job.folder) == []
    return int(saved[1])


def finish(job, unbroken, *options, **how):
    job.start(*options, **how)
    assert job.finish() == 0, job.said
    assert job.logged() == unbroken
    assert list(job.folder.rglob("swiftguard-stopped")) == []


def test_a_signal_to_every_process_loses_no_step(make):
    workers = ["--dataloader_num_workers", 1, "--dataloader_persistent_workers", "true"]
    job, unbroken = make(*EVALUATES, *workers, "--logging_steps", 3)
    job.start("--no-rehearse", pace=0.05, pool=2)
    job.wait_until(lambda: job.step() >= 3)
    assert "nothing to resume" in job.said
    stop(job, everyone=True)
    finish(job, unbroken, "--no-rehearse")
    finish(job, unbroken, "--no-rehearse")
    assert "has finished already" in job.said


@extended
def test_a_long_step_and_a_long_evaluation_are_given_up(make):
    job, unbroken = make(*EVALUATES, "--eval_strategy", "steps", "--eval_steps", 6, "--save_strategy", "epoch")
    for what, step, seconds, saved in (("step", 3, 600, 2), ("evaluation", 12, 1, 12), ("evaluation", 24, 1, 24)):
        job.start(slow=[what, step, seconds])
        job.wait_until(lambda: "slow" in job.said)
        assert stop(job, everyone=False) == saved
        assert not any("eval_loss" in entry for entry in job.logged() if entry["step"] == saved)
    finish(job, unbroken)
    assert sorted(path.name for path in job.folder.glob("out/*")) == ["checkpoint-12", "checkpoint-24"]


@extended
@pytest.mark.parametrize("zero", [None, 3])
def test_two_ranks_give_up_a_long_step_together(make, zero):
    job, unbroken = make(
        *EVALUATES, "--gradient_accumulation_steps", 4, "--per_device_train_batch_size", 2, ranks=2, zero=zero
    )
    job.start("--no-rehearse", slow=["step", 2, 1.8])
    job.wait_until(lambda: "slow step 3" in job.said)
    assert stop(job, everyone=True) == 2
    finish(job, unbroken, "--no-rehearse")


@extended
def test_ms_swift_in_a_shell_script_that_saves_only_weights(make):
    flags = ["--save_only_model", "true", "--save_steps", 5, "--save_total_limit", 1, "--dataloader_num_workers", 1]
    job, unbroken = make(*flags, "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2, swift=True)
    (job.folder / "job.sh").write_text(f"set -eo pipefail\n{shlex.join(job.command)} 2>&1 | tee -a log\ntouch after\n")
    for step, everyone in ((4, True), (12, False)):
        job.start(command=["bash", "job.sh"])
        job.wait_until(lambda step=step: job.step() >= step)
        assert stop(job, everyone=everyone) == job.step()
        assert not (job.folder / "after").exists()
    finish(job, unbroken, command=["bash", "job.sh"])
    assert (job.folder / "after").exists()


@extended
def test_a_handler_of_the_scripts_own_stays_in_charge(tmp_path):
    job = Job(tmp_path, "--num_train_epochs", 20)
    job.start("--no-rehearse", handler=True, pace=0.05)
    job.wait_until(lambda: job.step() >= 2)
    job.terminate(everyone=False)
    assert job.finish() == 7
    assert job.said.count("the script's own handler") == 1
    assert list(tmp_path.rglob("checkpoint-*")) == []


@extended
def test_a_rank_does_not_outlive_the_crash_of_another(tmp_path):
    """torchrun ends it with a SIGTERM, and would kill it only 30 s later."""
    job = Job(tmp_path, "--save_strategy", "steps", "--save_steps", 2, ranks=2)
    job.start("--no-rehearse", crash=[1, 3], stuck=[0, 3])
    assert job.finish() == 1
    assert "forcefully" not in job.said
    assert "the newest checkpoint is out/checkpoint-2" in job.said


@extended
def test_a_signal_to_one_node_saves_on_both(tmp_path):
    unbroken = Job(tmp_path / "unbroken", *EVALUATES, ranks=2).unbroken()
    nodes = [Job(tmp_path / str(place), *EVALUATES, "--ddp_backend", "gloo", "--save_on_each_node") for place in (0, 1)]

    def start(**trouble):
        port = str(free_ports())
        for place, node in enumerate(nodes):
            meeting = ["--nnodes", "2", "--node_rank", str(place), "--master_addr", "127.0.0.1", "--master_port", port]
            node.start("--no-rehearse", command=["torchrun", *meeting, *node.command[1:]], **trouble)

    start(pace=0.1)
    nodes[0].wait_until(lambda: nodes[0].step() >= 3)
    saved = stop(nodes[1], everyone=False)
    assert nodes[0].finish() == 143, nodes[0].said
    assert f"step {saved} is saved" in nodes[0].said
    start()
    assert [node.finish() for node in nodes] == [0, 0]
    assert nodes[0].logged() == unbroken
