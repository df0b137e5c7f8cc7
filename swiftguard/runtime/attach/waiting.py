"""Showing the supervisor that this rank only waits for others. When all of them do for long, they are deadlocked.

Silence alone cannot say that: a pass that compiles kernels is silent too, and may neither use the CPU nor let another
thread run. So a rank counts as at work unless it says otherwise.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

MARK = "waiting-"  # a file of this name and a process id exists while that process waits

_LOOK_SECONDS = 1
_IDLE_SHARE = 0.1  # of a core
_LOOKS_BEFORE_ASKING_THE_CARD = 10  # a question would spoil the capture of a CUDA graph, which is over long before
_COMMUNICATION = re.compile(r"/torch/(?:distributed|nn/parallel)/|/deepspeed/comm/")
_BACKWARD = "/torch/autograd/"


class Watcher:
    """Watches the thread that makes it, until it is closed."""

    def __init__(self, folder: str) -> None:
        self.is_idle = False  # the rank waits for the supervisor
        self._mark = os.path.join(folder, f"{MARK}{os.getpid()}")
        self._watched = threading.get_ident()
        self._stream = _stream_in_use()
        self._place: object = None
        self._looks = 0  # at that place
        self._cpu_seconds = time.process_time()
        self._closed = threading.Event()
        usual = threading.stack_size(256 << 10)  # a thread's stack counts against a limit on the host's memory
        with contextlib.suppress(RuntimeError):  # there is no room even for that
            threading.Thread(target=self._watch, daemon=True).start()
        threading.stack_size(usual)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            with contextlib.suppress(OSError, MemoryError, RuntimeError, KeyError):  # the last: its thread has ended
                if self.is_idle or self._waits_for_a_rank():
                    open(self._mark, "a").close()
                else:
                    os.unlink(self._mark)

    def _waits_for_a_rank(self) -> bool:
        frame = self._innermost_frame()
        place = [(caller.f_code, caller.f_lasti) for caller, _ in traceback.walk_stack(frame)]
        self._looks = self._looks + 1 if place == self._place else 0
        self._place = place
        before = self._cpu_seconds
        self._cpu_seconds = time.process_time()
        if not self._looks:
            return False
        file = frame.f_code.co_filename
        # A `wait` with no frame of its own is native: that of a collective's handle.
        if _COMMUNICATION.search(file) or ".wait(" in linecache.getline(file, frame.f_lineno):
            return True
        if _BACKWARD in file and self._cpu_seconds - before < _IDLE_SHARE * _LOOK_SECONDS:  # DDP reduces there
            return True
        # NCCL's calls return at once. It is the card that waits, and the rank wherever it next needs a result.
        return self._looks >= _LOOKS_BEFORE_ASKING_THE_CARD and self._stream is not None and not self._stream.query()

    def _innermost_frame(self) -> FrameType:
        """On a card the backward pass runs in a thread of torch's own, and may compile there."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # or it would hold itself, and so keep the step's activations alive
        pythons = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
        native = [frame for ident, frame in frames.items() if ident not in pythons]
        own = frames[self._watched]
        return native[0] if native and _BACKWARD in own.f_code.co_filename else own


def _stream_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None
