"""Telling a failed allocation from other errors, and getting its memory back."""

from __future__ import annotations

import contextlib
import gc
import resource
import traceback
from types import FunctionType, TracebackType
from typing import Any, Iterator

import torch

from ..shared.oom_messages import BROKEN_CONTEXT, IN_A_LIBRARY, ON_A_DEVICE, ON_THE_HOST, UNDER_A_LIMIT, says

_TORCHS_OWN = getattr(torch.cuda, "OutOfMemoryError", ())  # since torch 1.13


class Elsewhere(RuntimeError):
    """The failure of another rank, for which this one has given up its step too."""

    def __init__(self, text: str, is_oom: bool) -> None:
        super().__init__(text)
        self.is_oom = is_oom


def is_oom(error: BaseException, device: Any) -> bool:
    """Whether it is a failed allocation, or came of one. The host's counts only where `device` is the CPU."""
    if isinstance(error, Elsewhere):
        return error.is_oom
    links = [(link, f"{type(link).__name__}: {link}") for link in _chain(error)]
    if any(says(text, BROKEN_CONTEXT) for _, text in links):
        return False
    for link, text in links:
        if isinstance(link, MemoryError) or says(text, *ON_THE_HOST) or _has_met_the_limit(text):
            if device.type == "cpu":
                return True
        elif isinstance(link, _TORCHS_OWN) or says(text, *ON_A_DEVICE, IN_A_LIBRARY):
            return True
    return False


def _has_met_the_limit(text: str) -> bool:
    return says(text, UNDER_A_LIMIT) and resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY


def is_from_a_collective(error: BaseException) -> bool:
    """Whether it was raised while one was issued, or waited for."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return ".wait(" in line or "self._originals[" in line


def _chain(error: BaseException) -> list[BaseException]:
    """The error and those that led to it, but not one that a caller was already handling, as a retry loop does."""
    catcher = error.__traceback__.tb_frame if error.__traceback__ else None
    callers = {frame for frame, _ in traceback.walk_stack(catcher.f_back)} if catcher and catcher.f_back else set()
    chain = [error]
    for link in chain:
        context = None if link.__suppress_context__ else link.__context__
        if context is not None and context.__traceback__ and context.__traceback__.tb_frame in callers:
            context = None
        for earlier in (link.__cause__, context):
            if earlier is not None and not any(earlier is known for known in chain):
                chain.append(earlier)
    return chain


def described(error: BaseException) -> str:
    """Its traceback as text. The frames hold the failed step's activations, and are let go."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if _has_met_the_limit(str(error)):  # its reader cannot tell
        text += "MemoryError: the limit on memory was reached\n"
    links = [error]
    for link in links:
        traceback.clear_frames(link.__traceback__)
        if link.__traceback__:  # its first frame is the one that caught it, which `_chain` asks for
            link.__traceback__.tb_next = _only_the_places(link.__traceback__.tb_next)
        links += [earlier for earlier in (link.__cause__, link.__context__) if earlier and earlier not in links]
    return text


def _only_the_places(original: TracebackType | None) -> TracebackType | None:
    """It prints the same lines. From Python 3.11 a cleared frame still holds its closure, as of a hooked module."""

    def never_run() -> Iterator[None]:
        yield

    places = None
    for frame, line in reversed(list(traceback.walk_tb(original))):
        code = never_run.__code__.replace(co_filename=frame.f_code.co_filename, co_name=frame.f_code.co_name)
        places = TracebackType(places, FunctionType(code, {})().gi_frame, -1, line or 0)
    return places


def release() -> None:
    # A backward pass that failed leaves its tasks in autograd's queue, with their graph, until the next one begins.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg().backward()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def on_the_host_too(device: Any, limit: int | None) -> Iterator[None]:
    """While it lasts, too large an allocation fails as it would on a card, and does not wake the OOM killer."""
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    is_needed = device.type == "cpu" and limit and usual[0] == resource.RLIM_INFINITY
    if is_needed and limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
    try:
        yield
    finally:
        if is_needed:
            resource.setrlimit(resource.RLIMIT_DATA, usual)
