"""Giving up a step on all ranks when one of them fails, and keeping the communicators.

Each rank notes the collectives of an attempt in a journal. A rank that fails says so in the store, and every rank then
closes its journal and publishes it. Each issues what it lacks of the longest, with zeros, which releases those that
wait. An attempt counts once all have voted for it, and a rank's zeros are a no.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
import time
import uuid
from typing import Any, Callable, Iterator, Mapping, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .. import ranks
from . import oom

Result = TypeVar("Result")

DEADLINE_SECONDS = 120  # for a recovery, beyond twice the longest attempt, which a rank may first have to finish
_POLL_SECONDS = 0.02
_POLLS_A_SECOND = 1000  # of all ranks, to the one store
_COLLECTIVES = """
    allreduce allreduce_coalesced broadcast reduce barrier alltoall allgather reduce_scatter
    _allgather_base all_gather_single allgather_into_tensor_coalesced all_gather_single_coalesced
    _reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced
""".split()  # noqa: SIM905


class Doubt(RuntimeError):
    """The ranks may not be in the same state, so none may go on."""


class _Abandon(BaseException):
    """Another rank has failed. No `except Exception` on the way may keep this one in its step."""


class StandIns(NamedTuple):
    """For a round of collectives that are issued from C++, and noted as one entry."""

    finish: Callable[[], None] = lambda: None  # the one that this rank has begun, if any
    whole: Callable[[], None] = lambda: None


class Drain:
    def __init__(self, device: Any) -> None:
        """Every rank must make it, and call its methods alike."""
        self.on_expiry: Callable[[], None] = lambda: None
        self.is_recovering = False  # the last attempt was given up by all ranks, and nothing is left in flight
        self._device = device
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        prefix = f"swiftguard/{ranks.from_all(uuid.uuid4().hex)[0]}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._originals = {name: own for name in _COLLECTIVES if (own := vars(dist.ProcessGroup).get(name))}
        self._owner = threading.current_thread()
        self._lock = threading.RLock()
        self._journal: list[tuple[Any, ...]] = []
        self._attempt = 0
        self._exchanges = 0
        self._is_open = False
        self._is_closed = False  # by a failure, until it has been drained
        self._doubt: str | None = None  # that stays
        self._cause = ""
        self._longest_seconds = 0.0
        self._deadline: float | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """On the class, since DeepSpeed has long bound the functions of torch.distributed."""
        done = threading.Event()
        usual = threading.stack_size(512 << 10)  # a thread's stack counts against a limit on the host's memory
        try:
            threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        finally:
            threading.stack_size(usual)
        for name in self._originals:
            setattr(dist.ProcessGroup, name, functools.partialmethod(_noted, self, name))
        try:
            yield
        finally:
            done.set()
            for name, original in self._originals.items():
                setattr(dist.ProcessGroup, name, original)

    def run(self, work: Callable[[], Result], is_caught: Callable[[Exception], bool], rounds: StandIns) -> Result:
        """If it fails on any rank it raises on all: there its own error, and on the rest `oom.Elsewhere`."""
        began = time.monotonic()
        self.is_recovering = False
        self.open()
        try:
            result = work()
            self.commit()
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
            return result
        except (Exception, _Abandon) as error:
            is_own = isinstance(error, Exception) and is_caught(error)
            # Once it is closed, any error may come of the zeros that another rank has sent.
            if not (self._is_closed or (self._is_open and (is_own or isinstance(error, _Abandon)))):
                raise
            self._abandon(error, is_own, rounds)
            if is_own:
                raise
        finally:
            self._is_open = False
        raise oom.Elsewhere(*json.loads(self._cause))

    def open(self) -> None:
        if self._doubt:
            raise Doubt(self._doubt)
        with self._lock:
            self._attempt += 1
            self._journal = []
            self._deadline = None
            self._is_open = True

    def commit(self) -> bool:
        """Before anything that cannot be taken back. False if no attempt is open."""
        if not (self._is_open or self._is_closed):
            return False
        (is_agreed,) = ranks.least([1], self._device)
        with self._lock:
            if self._is_closed or not is_agreed:
                raise _Abandon
            self._is_open = False
        return True

    def note(self, *entry: Any) -> None:
        """A collective that is about to be issued. With no entry, a round of `StandIns`."""
        with self._lock:
            if self._is_closed:
                raise _Abandon
            if self._is_open:
                self._journal.append(entry)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's, through the store, and so whatever state the communicators are in."""
        self._exchanges += 1
        self._store.set(f"exchange/{self._exchanges}/{self._rank}", json.dumps(value))
        return self._from_all(f"exchange/{self._exchanges}")

    def compare(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.exchange(facts)
        if differing := [what for what in facts if any(other[what] != first[what] for other in others)]:
            raise Doubt(f"the ranks differ in {' and '.join(differing)}")

    @contextlib.contextmanager
    def in_time(self, seconds: float = 0.0) -> Iterator[None]:
        """The process ends if this takes too long. After an error in it, no attempt is made again."""
        usual = self._deadline
        self._set_the_deadline(seconds)
        try:
            if self._doubt:
                raise Doubt(self._doubt)
            yield
        except Exception as error:
            self.is_recovering = False
            self._doubt = self._doubt or self._with_the_cause(str(error) or repr(error))
            raise Doubt(self._doubt) from (None if isinstance(error, Doubt) else error)
        finally:
            self._deadline = usual

    def issue(self, name: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = threading.current_thread()
        is_of_the_step = thread is self._owner or type(thread).__name__ == "_DummyThread"  # the latter is autograd's
        if is_of_the_step and (self._is_open or self._is_closed):
            self.note(name, group.group_name, _outline([*args, *kwargs.values()]))
        return self._originals[name](group, *args, **kwargs)

    def _abandon(self, error: BaseException, is_own: bool, rounds: StandIns) -> None:
        text = oom.described(error)
        try:
            with self.in_time():
                if is_own:
                    cause = f"rank {self._rank} failed:\n{text}", oom.is_oom(error, self._device)
                    self._store.set(f"{self._attempt}/failed", json.dumps(cause))
                self._close(self._attempt)
                if is_own and oom.is_from_a_collective(error):  # whose other half may never end
                    raise Doubt("it happened inside a collective")
                oom.release()
                self._drain(rounds)
        finally:
            self._deadline = None
            self._is_closed = False
        self.is_recovering = True

    def _drain(self, rounds: StandIns) -> None:
        journals = self._from_all(str(self._attempt))
        longest = max(journals, key=len)
        if any(own != longest[: len(own)] for own in journals):
            raise Doubt("the ranks had issued different collectives")
        missing = longest[min(map(len, journals)) :]
        if any("broadcast" in entry and "float" in str(entry) for entry in missing):
            raise Doubt("zeros would have been broadcast in the place of weights")
        self._is_closed = False
        rounds.finish()
        for entry in longest[len(self._journal) :]:
            if entry:
                self._stand_in(*entry)
            else:
                rounds.whole()
        rounds.whole()  # one may have been prepared, and never begun
        names = sorted({dist.group.WORLD.group_name, *(entry[1] for entry in longest if entry)})
        groups = list(map(dist.distributed_c10d._resolve_process_group, names))
        # Those that are issued from C++ pass the journal by.
        self.compare({"their count of collectives": [group._get_sequence_number_for_group() for group in groups]})
        for group in groups:
            dist.barrier(group)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _stand_in(self, name: str, group: str, arguments: list[Any]) -> None:
        resolved = dist.distributed_c10d._resolve_process_group(group)
        pending = self._originals[name](resolved, *_like(arguments, self._device))
        if pending is not None:
            pending.wait()

    def _from_all(self, prefix: str) -> list[Any]:
        """A `get` that waits would hold the store's connection."""
        keys = [f"{prefix}/{rank}" for rank in range(self._size)]
        while not self._store.check(keys):
            time.sleep(self._size / _POLLS_A_SECOND)
        return [json.loads(self._store.get(key)) for key in keys]

    def _close(self, attempt: int) -> None:
        with self._lock:
            if self._is_open and attempt == self._attempt:
                self._is_closed = True
                self._is_open = False
                self._set_the_deadline()
                self._cause = self._store.get(f"{attempt}/failed").decode()
                self._store.set(f"{attempt}/{self._rank}", json.dumps(self._journal, default=str))

    def _set_the_deadline(self, seconds: float = 0.0) -> None:
        self._deadline = time.monotonic() + seconds + DEADLINE_SECONDS + 2 * self._longest_seconds

    def _with_the_cause(self, doubt: str) -> str:
        """That comes last, since the supervisor reads why a launch has failed from its output."""
        cause = json.loads(self._cause)[0] if self._cause else ""
        return f"swiftguard gives up this launch, since {doubt}. {cause}".strip()

    def _watch(self, done: threading.Event) -> None:
        """The main thread may be waiting for a collective, so another must answer for it."""
        while not done.wait(max(_POLL_SECONDS, self._size / _POLLS_A_SECOND)):
            if time.monotonic() > (self._deadline or float("inf")):
                try:
                    print(f"\n{self._with_the_cause('the ranks did not recover in time')}", file=sys.stderr, flush=True)
                    self.on_expiry()
                finally:
                    os._exit(1)
            attempt = self._attempt
            with contextlib.suppress(RuntimeError, MemoryError):  # if the store has gone, so has a rank
                if self._is_open and self._store.check([f"{attempt}/failed"]):
                    self._close(attempt)


def _noted(group: Any, drain: Drain, name: str, *args: Any, **kwargs: Any) -> Any:
    return drain.issue(name, group, args, kwargs)


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": value.shape, "dtype": value.dtype, "on_host": value.is_cpu}
    if isinstance(value, (list, tuple)):
        return list(map(_outline, value))
    reduction = getattr(value, "reduceOp", None)
    return {
        "options": type(value).__name__,
        "root": getattr(value, "rootRank", None),
        "reduction": None if reduction is None else reduction.op.name,
    }


def _like(outline: Any, device: Any) -> Any:
    if isinstance(outline, list):
        return [_like(item, device) for item in outline]
    if "shape" in outline:
        dtype = getattr(torch, outline["dtype"].rpartition(".")[2])
        return torch.zeros(outline["shape"], dtype=dtype, device="cpu" if outline["on_host"] else device)
    options = getattr(torch._C._distributed_c10d, outline["options"])()
    if outline["root"] is not None:
        options.rootRank = outline["root"]
    if outline["reduction"] is not None:  # a factor before a sum is each rank's own affair
        options.reduceOp = getattr(dist.ReduceOp, outline["reduction"].replace("PREMUL_", ""))
    return options
