"""Two supervisors in one process, which meet in a dict."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from swiftguard.core import Command, Kind, Meeting, Policy
from swiftguard.frameworks import CheckpointLayout
from swiftguard.nodes import peers, terms
from swiftguard.nodes.headway import Headway
from swiftguard.nodes.messages import Report
from swiftguard.nodes.peers import Lost, Peers, Silent
from swiftguard.run.channel import Channel
from swiftguard.run.resuming import RunCheckpoints
from swiftguard.run.several_nodes import SeveralNodes
from swiftguard.runtime.attach import channel as probe_channel
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Reached, Resolved
from swiftguard.store.runs import RealLaunch, RunFolder
from swiftguard.supervise import Capture, Launch, Signals, launch
from swiftguard.supervise.devices import Monitor
from tests.fakes.machine import wait_until
from tests.search.simulation import job_of

SETTINGS = Settings(batch_size=8)
JOB = replace(job_of(SETTINGS, ranks=2), meeting=Meeting("head", 29500, 2, 0, 1))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 256.00 MiB."


class DictStore(dict):
    def exchange(self, values, keys, will):
        self.update(values)
        return {key: self[key] for key in keys if key in self}

    def close(self):
        pass


class Pair:
    def __init__(self):
        self.store = DictStore()
        self.peers = [Peers(self.store, "job", 2, place) for place in (0, 1)]
        self.teams = [SeveralNodes(own, Signals(), Mock()) for own in self.peers]

    def both(self, act):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(act, (0, 1)))

    def meet(self):
        self.both(lambda place: self.teams[place].meet(JOB, Policy(), 60))
        return self


@pytest.fixture
def pair():
    pair = Pair()
    yield pair
    pair.both(lambda place: pair.peers[place].leave(0))


def showing(step):
    return Mock(scanner=SimpleNamespace(step=step))


def test_nodes_of_two_versions_part_at_once(pair):
    def meet(place):
        if place == 0:
            with pytest.raises(Lost, match="different versions"):
                pair.teams[0].meet(JOB, Policy(), 60)
        else:
            own = terms.terms_of(JOB, Policy())
            for word in ({"terms": replace(own, facts={**own.facts, terms._VERSION: "other"})}, {"digest": ""}):
                pair.peers[1].gather(lambda: time.sleep(0.005), 60, **word)

    pair.both(meet)
    assert not pair.teams[0].has_met  # so it runs as typed, on its own


def test_a_node_whose_ranks_wait_hears_that_another_is_at_work(pair):
    first, second = pair.meet().teams
    second.is_any_at_work(True)
    wait_until(lambda: first.is_any_at_work(False), 20)
    second.is_any_at_work(False)
    wait_until(lambda: not first.is_any_at_work(False), 20)


def test_a_word_that_all_have_heard_is_not_read_again_all_through_the_launch(pair):
    pair.meet()
    wait_until(lambda: (pair.store["job/0/1"], pair.store["job/1/1"]) == ("", ""), 20)


def test_the_last_node_to_leave_says_so_since_node_0_waits_for_that(pair):
    first, second = pair.meet().peers
    with ThreadPoolExecutor() as pool:
        pool.submit(first.leave, 0)
        wait_until(second.loss)
        second.leave(0)
        assert json.loads(pair.store["job/1/beat"])["exit_code"] == 0


def test_time_in_which_this_node_was_suspended_is_not_the_others_silence(pair, monkeypatch):
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=time.sleep)
    monkeypatch.setattr(peers, "time", clock)
    pair.meet()
    pair.store.exchange = lambda *_: {}
    woke, seconds = time.monotonic() + 3600, 0
    clock.monotonic = lambda: woke + seconds
    while not (loss := pair.peers[0].loss()):
        seconds += 1
        assert seconds < 100
    assert seconds > 20
    assert isinstance(loss, Silent)
    assert str(loss) == "node 1 gave no sign of life for 45 s"
    del pair.store.exchange


@pytest.mark.parametrize(
    ("step", "loss", "is_ended"),
    [(5, Silent("silent"), False), (None, Silent("silent"), True), (5, Lost("dead"), True)],
)
def test_silence_alone_does_not_end_a_launch_that_trains(pair, monkeypatch, step, loss, is_ended):
    pair.meet()
    monkeypatch.setattr(pair.peers[0], "loss", lambda: loss)
    process = showing(step)
    pair.teams[0].watch(process)
    assert process.end_soon.called == is_ended


@pytest.mark.parametrize(
    ("own", "elsewhere", "step_seconds", "patience"), [(1, None, 1, 45), (1, None, 100, 300), (None, 1, 1, 600)]
)
def test_a_launch_counts_as_training_for_a_while_after_its_last_step(own, elsewhere, step_seconds, patience):
    headway = Headway(0)
    headway.note(own, elsewhere, step_seconds)
    headway.note(own, None, step_seconds + 40)
    assert headway.may_be_training(step_seconds + patience - 1)
    assert not headway.may_be_training(step_seconds + patience + 1)


@pytest.mark.parametrize("has_finished", [True, False])
def test_a_node_that_is_lost_after_its_training_does_not_cost_the_last_save(pair, has_finished):
    first, second = pair.meet().peers
    if has_finished:
        with pytest.raises(Lost):
            second.gather(lambda: None, 0, report=Report(False, exit_code=0))
    second.leave(137)
    wait_until(first.loss)
    saving = showing(12)
    pair.teams[0].watch(saving)
    assert saving.end_soon.called != has_finished


@pytest.mark.slow
@pytest.mark.parametrize("is_survived", [True, False])
def test_a_silent_node_hangs_after_an_oom_only_if_no_node_shows_steps(pair, monkeypatch, tmp_path, is_survived):
    monkeypatch.setattr(launch, "HANG_SECONDS", 60 if is_survived else 0.3)
    monkeypatch.setattr(launch, "_NEWS_SECONDS", 0.1)
    first, second = pair.meet().teams
    code = f"import time; print('Traceback (most recent call last):\\n{OOM}', flush=True); time.sleep(120)"
    with Signals() as signals:
        silent = Launch(Command((sys.executable, "-c", code)), os.environ, Capture(), Monitor(), signals)
        try:
            wait_until(lambda: silent.pump(0.01) or silent.scanner.alarm)
            step = 1
            while silent.scanner.alarm and not silent.is_over:
                step += is_survived
                first.watch(showing(step))
                second.watch(silent)
                silent.pump(0.01)
            assert silent.is_over != is_survived
        finally:
            silent.kill()
    assert silent.failure().kind is (Kind.KILLED if is_survived else Kind.GPU_OOM)


def test_a_checkpoint_that_one_node_has_lost_since_the_oom_is_passed_over_by_both(pair, tmp_path):
    def with_two_checkpoints(place):
        folder = RunFolder(tmp_path / str(place))
        for step in (4, 8):
            (saved := folder.path / f"out/checkpoint-{step}").mkdir(parents=True)
            for name in ("adapter_model.bin", "optimizer.pt", "scheduler.pt", f"rng_state_{place}.pth"):
                saved.joinpath(name).write_text("state")
            saved.joinpath("trainer_state.json").write_text(json.dumps({"global_step": step}))
        folder.log(1).touch()
        journal = SimpleNamespace(folder=folder, outcomes=[], real_launches=[RealLaunch(1, SETTINGS, 0)])
        job = replace(JOB, output_dir=str(folder.path / "out"))
        found = RunCheckpoints(CheckpointLayout(), job, journal, pair.teams[place])
        found.compare()
        assert found.newest_complete().step == 8
        return found

    nodes = pair.meet().both(with_two_checkpoints)
    tmp_path.joinpath("1/out/checkpoint-8/optimizer.pt").unlink()
    assert pair.both(lambda place: nodes[place].resume_point(2, SETTINGS, SETTINGS, Mock()).step) == [4, 4]


def test_a_script_may_take_its_rank_from_slurm_after_its_imports(tmp_path, monkeypatch):
    supervisor, probe = Channel(tmp_path), probe_channel.Channel(str(tmp_path))
    monkeypatch.delenv("RANK", raising=False)
    probe.send(Reached("transformers"))
    monkeypatch.setenv("RANK", "5")
    probe.send(resolved := Resolved({}, 8, "out"))
    supervisor.listen()
    assert (supervisor.first_rank, supervisor.first_ranks(Resolved)) == (5, [resolved])
