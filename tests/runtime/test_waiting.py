"""Telling ranks that wait for each other from one that is only slow."""

import gc
import sys
import threading
import time
import weakref

import pytest

from swiftguard.run import stalls
from swiftguard.run.channel import Channel
from swiftguard.runtime.attach import channel as probe_channel
from swiftguard.runtime.attach import waiting
from swiftguard.runtime.shared.protocol import Attached, Guard, Train
from tests.fakes.machine import wait_until

HANDLE = "class Work:\n    wait = gate.acquire\nWork().wait()"


@pytest.fixture
def rank(tmp_path, monkeypatch):
    """Runs code as one of two ranks, as if from this file, until its `gate` opens. Gives the supervisor's end."""
    monkeypatch.setattr(waiting, "_LOOK_SECONDS", 0.01)
    # A worker of pytest has a thread that `threading` does not know, which would pass for torch's own.
    frames = sys._current_frames
    known = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    foreign = frames().keys() - known
    monkeypatch.setattr(sys, "_current_frames", lambda: {at: own for at, own in frames().items() if at not in foreign})
    supervisor = Channel(tmp_path / "channel")
    gate = threading.Lock()
    gate.acquire()
    threads = []

    def start(file, code):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)

        def run():
            probe = probe_channel.Channel(str(supervisor.folder))
            probe.send(Attached(2))
            exec(compile(code, str(path), "exec"), {"gate": gate})
            probe.receive()

        threads.append(threading.Thread(target=run))
        threads[0].start()
        return supervisor

    yield start
    gate.release()
    supervisor.send(Train(Guard(True, True, (), "")))
    threads[0].join()


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("torch/distributed/distributed_c10d.py", "gate.acquire()"),
        ("torch/autograd/graph.py", "gate.acquire()"),
        ("train.py", HANDLE),
        ("train.py", ""),
    ],
    ids=["in a collective", "in DDP's backward pass", "on a collective's handle", "for the next request"],
)
def test_a_rank_that_waits_says_so(rank, file, code):
    supervisor = rank(file, code)
    assert wait_until(lambda: supervisor.waiting_ranks, 10) == 1


@pytest.mark.parametrize("file", ["triton/compiler/compiler.py", "subprocess.py", "train.py"])
def test_a_rank_that_is_held_up_elsewhere_is_at_work(rank, file):
    supervisor = rank(file, "gate.acquire()")
    time.sleep(0.2)
    assert supervisor.waiting_ranks == 0


@pytest.mark.parametrize(
    ("at_work_until", "now", "reason"),
    [(3000, 3000, None), (200, 300, None), (200, 330, "waiting for each other"), (3700, 3700, "no sign of life")],
)
def test_when_a_silent_rehearsal_is_given_up(monkeypatch, at_work_until, now, reason):
    monkeypatch.setattr(stalls.time, "monotonic", lambda: at_work_until)
    stall = stalls.Stall()
    stall.note_work()
    monkeypatch.setattr(stalls.time, "monotonic", lambda: now)
    found = stall.reason(last_heard=0)
    assert reason in found if reason else found is None


def test_a_look_at_the_rank_keeps_none_of_its_activations(tmp_path):
    class Activation:
        pass

    def forward():
        activation = Activation()
        looking = threading.Thread(target=watcher._waits_for_a_rank)
        looking.start()
        looking.join()
        return weakref.ref(activation)

    watcher = waiting.Watcher(str(tmp_path))
    watcher.close()
    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()
