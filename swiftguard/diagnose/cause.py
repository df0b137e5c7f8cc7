"""The cause among the reports in a stretch of log. Thorough and slow, so it is given only a bounded excerpt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from swiftguard.core import Failure, Kind
from swiftguard.diagnose.lines import LONGEST_LINE, abridged, decode, is_exception, is_harmless, rank_of, split_prefix
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.phases import Frame, is_in_vision, is_in_vllm, phase_of, read_frames
from swiftguard.diagnose.reports import ENDING_SPAN, Report, is_genuine, read_report
from swiftguard.diagnose.signatures import Priority
from swiftguard.diagnose.sizes import with_sizes
from swiftguard.diagnose.wrapping import unwrapped

_LONGEST_MESSAGE = 300
_LONGEST_TRACEBACK = 1500
_WRAPPED_LINES = 10
_MOST_REPEATS = 8

_LINE = lazy(rb"[^\r\n]+")
_HEADER = "Traceback (most recent call last)"
# These print the traceback of a worker, or of a scripted function, after the exception that carries it.
_INNER_HEADERS = (f"Original {_HEADER}", "Traceback of TorchScript")
_IN_A_FRAME = ("File ", "│", "<--- HERE")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class Cause(NamedTuple):
    failure: Failure
    priority: Priority
    has_traceback: bool
    frames: Sequence[Frame]
    report: str  # whole, where `failure.message` is cut


def find_cause(text: bytes, start: int) -> Cause | None:
    """The failure reported from `start` on; what comes before it is context."""
    spans = [found.span() for found in _LINE().finditer(text)]
    whole = unwrapped([decode(abridged(text[begin:end], LONGEST_LINE, ENDING_SPAN)) for begin, end in spans])
    lines = [line for _, line in whole]
    highest: list[tuple[int, Report]] = []
    for index, (begin, end) in enumerate(spans[at] for at, _ in whole):
        report = read_report(lines[index]) if end > start else None
        if report is None or (highest and not _is_worth_keeping(highest, report)):
            continue
        if not is_genuine(report, text, begin, complete=True) or _was_survived(lines, index, report):
            continue
        if highest and report.signature.priority > highest[0][1].signature.priority:
            highest.clear()
        highest.append((index, report))
    if not highest:
        return None
    # A library often prints a terse line first, and the exception with its traceback and sizes after it.
    causes = [_describe(lines, index, report) for index, report in highest]
    return max(causes, key=lambda cause: (cause.has_traceback, cause.failure.requested is not None))


def _is_worth_keeping(highest: Sequence[tuple[int, Report]], report: Report) -> bool:
    first, new = highest[0][1].signature, report.signature
    repeats = new.kind is first.kind and new.priority == first.priority >= Priority.SYMPTOM
    alike = sum(kept.raised == report.raised for _, kept in highest)
    return new.priority > first.priority or (repeats and alike < _MOST_REPEATS)


def _was_survived(lines: Sequence[str], index: int, report: Report) -> bool:
    """An ordinary exception whose traceback was logged as a warning, or raised in a finaliser."""
    if report.signature.is_memory or not report.raised:
        return False
    for at in range(index - 1, max(-1, index - 200), -1):
        if _HEADER in lines[at]:
            return is_harmless(lines[at].partition(_HEADER)[0]) or (at > 0 and "Exception ignored" in lines[at - 1])
    return False


def _describe(lines: Sequence[str], index: int, report: Report) -> Cause:
    signature = report.signature
    in_launcher = signature.killed or signature.priority is Priority.CONSEQUENCE
    message = " ".join(report.text.split())
    if in_launcher and len(message) > _LONGEST_MESSAGE:
        message = f"{message[:ENDING_SPAN]} … {message[-ENDING_SPAN:]}"
    own = read_frames(_own_traceback(lines, index))
    frames = read_frames(_enclosing_traceback(lines, index, own[0])) + own if own else []
    failure = Failure(
        signature.kind,
        phase=None if signature.elsewhere or signature.killed else phase_of(frames),
        killed=signature.killed,
        in_vllm=signature.in_vllm or is_in_vllm(frames) or "cumem_allocator" in report.text,
        in_vision=is_in_vision(frames),
        message=message[:_LONGEST_MESSAGE],
    )
    text = " ".join([report.text, *_continuation(lines, index)])
    if signature.kind in (Kind.GPU_OOM, Kind.HOST_OOM):
        failure = with_sizes(failure, text)
    return Cause(failure, signature.priority, bool(frames) and not in_launcher, frames, text)


def _same_rank(lines: Sequence[str], index: int, direction: int) -> Iterator[str]:
    """The lines that the same process wrote before (-1) or after (1) this one, nearest first."""
    rank = rank_of(lines[index])
    stop = max(-1, min(len(lines), index + direction * _LONGEST_TRACEBACK))
    return (lines[at] for at in range(index + direction, stop, direction) if rank_of(lines[at]) in (rank, None))


def _continuation(lines: Sequence[str], index: int) -> Iterator[str]:
    for line in islice(_same_rank(lines, index, 1), _WRAPPED_LINES):
        body = split_prefix(line)[1]
        if is_exception(body) or _HEADER in body or "out of memory" in body:
            return
        yield body


def _own_traceback(lines: Sequence[str], index: int) -> list[str]:
    above: list[str] = []
    has_frames = reraised = False
    for line in _same_rank(lines, index, -1):
        if has_frames and not reraised and is_exception(split_prefix(line)[1]):
            break
        if not has_frames and len(above) > _WRAPPED_LINES:
            return []
        above.append(line)
        has_frames = has_frames or any(mark in line for mark in _IN_A_FRAME)
        if any(header in line for header in _INNER_HEADERS):
            reraised = True
        elif _HEADER in line:
            break
    return above[::-1]


def _enclosing_traceback(lines: Sequence[str], index: int, handler: Frame) -> list[str]:
    """A chained exception's traceback starts at its `try`; the outer frames are in the one that follows."""
    below = _same_rank(lines, index, 1)
    if not any(phrase in line for line in islice(below, 6) for phrase in _CHAINED):
        return []
    outer = list(takewhile(lambda line: not is_exception(split_prefix(line)[1]), below))
    # Frames below the handler belong to the clean-up, such as an emergency save, and not to the failure.
    for at, line in enumerate(outer):
        if any(frame[:2] == handler[:2] for frame in read_frames([line])):
            return outer[:at]
    return []
