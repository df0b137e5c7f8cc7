"""Keeping a job's processes alive after a SIGTERM, for as long as its ranks need to save.

Only a SIGTERM that the supervisor has had too is held back. torchrun sends the same signal when a rank has crashed,
and the others must then go at once.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any, Callable, Iterator, NoReturn

from ..patches import after_import, around, wrap

_CONFIRM_SECONDS = 1  # between the signal to this process and the supervisor's notice of its own
_PATIENCE_SECONDS = 3  # for the work in hand to end by itself
_UNLIMITED_SECONDS = 24 * 3600  # the supervisor has the deadline
_TERM = {signal.SIGTERM}


def is_confirmed(notice: str) -> bool:
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while not os.path.exists(notice) and time.monotonic() < deadline:
        time.sleep(0.01)
    return os.path.exists(notice)


def die() -> NoReturn:
    """As the signal would have had it: no `finally` of the script's takes this for the end of its training."""
    import ctypes

    for stream in (sys.stdout, sys.stderr) if threading.current_thread() is threading.main_thread() else ():
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # Python's own is for the main thread, which may be stuck
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)


class Sigterm:
    def __init__(self, notice: str, is_worth_waiting: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        """`interrupt` is called in the main thread, again and again, once the signal is overdue."""
        self.has_come = False
        self.is_overdue = False
        self._notice = notice
        self._is_worth_waiting = is_worth_waiting
        self._interrupt = interrupt
        self._is_pending = False
        self._waker = -1

    @staticmethod
    def is_free() -> bool:
        """Whether the trainer has no handler of its own, and one can be set."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    @property
    def is_ours(self) -> bool:
        """The trainer may set a handler at any time, and is then in charge."""
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """A thread hears of the signal, since no handler runs while the main one waits for a rank or a card."""
        from torch.utils.data._utils import signal_handling

        woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        threading.Thread(target=self._listen, args=(woken,), daemon=True).start()
        if (taken := signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
        signal.signal(signal.SIGTERM, self._handle)
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._leave_the_child)
        try:
            with around(signal_handling, _set_worker_signal_handlers=_outlast_the_signal):
                yield
        finally:
            is_owed = self._is_pending and self.is_ours
            self._let_go()
            if is_owed:
                die()
            del self._is_worth_waiting, self._interrupt  # the hooks on a fork stay, and must not hold the Trainer

    def _let_go(self) -> None:
        if self.is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        waker, self._waker = self._waker, -1
        if waker != -1:
            if (taken := signal.set_wakeup_fd(-1)) != waker:
                signal.set_wakeup_fd(taken)
            os.close(waker)

    def _block(self) -> None:
        """Over a fork. The child, such as a pool's worker, must die of a SIGTERM however early that comes."""
        if self.is_ours:
            signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)

    def _unblock(self) -> None:
        if self.is_ours:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)

    def _leave_the_child(self) -> None:
        was_ours = self.is_ours
        self._let_go()
        if was_ours:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)

    def _handle(self, number: int, _: Any) -> None:
        if not self.is_ours:  # the trainer's handler calls the one that it has replaced
            return
        self._is_pending = True
        with contextlib.suppress(OSError):
            os.write(self._waker, bytes([number]))  # asyncio may have the wake-up descriptor
        if self.is_overdue:
            self._interrupt()

    def _listen(self, woken: int) -> None:
        with open(woken, "rb", buffering=0) as numbers:
            while (number := numbers.read(1)) and not (number[0] == signal.SIGTERM and self.is_ours):
                pass
            if not number:
                return
            if not (self._is_worth_waiting() and is_confirmed(self._notice)):
                die()
            self.has_come = True
            time.sleep(_PATIENCE_SECONDS)
            self.is_overdue = True
            while self.is_ours:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                time.sleep(0.5)


def _outlast_the_signal(original: Callable[[], None]) -> None:
    """In a data loader's worker. Slurm and torchrun signal it too, and its death would raise an error in its rank."""
    original()
    rank = os.getppid()

    def listen() -> None:
        sender = signal.sigwaitinfo(_TERM).si_pid
        while sender != rank and os.getppid() == rank:
            sender = getattr(signal.sigtimedwait(_TERM, 0.1), "si_pid", sender)
        os._exit(0)

    def start_unblocked(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A decoder that the worker starts would inherit the mask."""
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
        try:
            start(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
    wrap(subprocess.Popen, "__init__", start_unblocked)
    threading.Thread(target=listen, daemon=True).start()


def make_launchers_wait(notice: str) -> None:
    """torchrun would kill its ranks 30 s after the signal, and accelerate its only one after 5."""

    def is_a_stop() -> bool:
        """It is then deaf to further signals: its end would take the ranks' store, or their output, with it."""
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if is_confirmed(notice):
            return True
        signal.signal(signal.SIGTERM, handler)
        return False

    def close(original: Callable[..., Any], context: Any, death_sig: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_signalled = getattr(sys.exc_info()[1], "sigval", None) == signal.SIGTERM
        if (is_signalled and is_a_stop()) or os.path.exists(notice):
            return original(context, death_sig, _UNLIMITED_SECONDS)
        return original(context, death_sig, *args, **kwargs)

    def terminate(original: Callable[..., Any], process: Any) -> Any:
        if isinstance(sys.exc_info()[1], SystemExit) and is_a_stop():
            with contextlib.suppress(Exception):  # it has gone
                process.terminate()
                process.wait()
        return original(process)

    def patch_accelerate(module: Any) -> None:
        if hasattr(module, "_terminate_process_tree"):
            wrap(module, "_terminate_process_tree", terminate)

    after_import("torch.distributed.elastic.multiprocessing.api", lambda module: wrap(module.PContext, "close", close))
    after_import("accelerate.commands.launch", patch_accelerate)
