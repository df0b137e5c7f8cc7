"""Whether a line reports a failure, or only mentions one."""

from __future__ import annotations

from typing import NamedTuple

from swiftguard.diagnose.lines import abridged, is_exception, is_harmless, mid_line_exception, split_prefix
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.signatures import ALLOCATOR_MESSAGE, Signature, match_printed, match_raised

_SIGNATURE_SPAN = 600
ENDING_SPAN = 100
_SAMPLE_SPANS = (512, 32 << 10)  # the short look back usually settles it

# How ms-swift, LLaMA-Factory and chat templates begin the training sample that they print.
_SAMPLE_OPENERS = (
    *(b"INPUT]", b"LABELS]", b"[-100 * ", b"\ninputs:\n", b"\nlabels:\n"),
    *(b"<|im_start|>", b"<|start_header_id|>", b"<start_of_turn>", b"[INST]", b"```"),
)
_SAMPLE_END = r"<\|(?:im_end|eot_id|endoftext|end)\|>|</s>|<end_of_turn>|<｜end"
_ENDS_SAMPLE = lazy(_SAMPLE_END)
_CLOSES_SAMPLE = lazy((_SAMPLE_END + r"|\[(?:INFO|WARNING)[:|]|\nlabel_ids:|%\|").encode())
_SOURCE = lazy(r"^(?:raise|except|print|logg|assert|if |#)|[│┃]")
_DATA = lazy(r"['\"]: ?['\"\[]|\\n")
_SHREDS = lazy(r"Error|torch|[)^]$")  # of another rank's exception, or of a line of its source
# A platform, a sweep or a script passes on the error that ended the job: `ErrorMessage "…`, `run 3 errored: …`.
_QUOTED = lazy(rf"(?<![\w.])[\w.]{{1,80}}Error(?:: |\(['\"])|{ALLOCATOR_MESSAGE}")
_ANNOUNCES = lazy(r"(?i)(?:error|fail|exception|reason|message|失败|错误|异常).{0,200}[:：=(\"'][\s\"'\\]*$")
_GOES_ON = lazy(r"(?i)retr[yi]|skip|caught|ignor|fall(?:ing)? ?back|sample|example|[{`]")
_ALLOCATOR_MESSAGE = lazy(ALLOCATOR_MESSAGE)
_FRAME = lazy(rb'File "[^"\n]*", line \d')


class Report(NamedTuple):
    signature: Signature
    text: str
    raised: bool
    mid_line: bool = False


def read_report(line: str) -> Report | None:
    """What the line reports, judged by itself."""
    prefix, body = split_prefix(line)
    head = abridged(body, _SIGNATURE_SPAN, ENDING_SPAN)
    if is_harmless(prefix) or ("<" in body and _ENDS_SAMPLE().search(body)):
        return None
    if is_exception(head):
        return Report(match_raised(head), body, raised=True)
    if signature := match_printed(head):
        return Report(signature, body, raised=False)
    return _relayed(body) or _run_into_other_text(body)


def _relayed(body: str) -> Report | None:
    """A lack of memory in someone else's words. Any other error that is only quoted may have been survived."""
    found = _QUOTED().search(body, 0, _SIGNATURE_SPAN) if "Error" in body or "of memory" in body else None
    if found is None:
        return None
    lead, text = body[: found.start()], body[found.start() :]
    if not _ANNOUNCES().search(lead) or _GOES_ON().search(lead) or is_harmless(lead) or _SOURCE().search(lead):
        return None
    signature = match_raised(text[:_SIGNATURE_SPAN])
    return Report(signature, text, raised=True) if signature.is_memory else None


def _run_into_other_text(body: str) -> Report | None:
    """As when two ranks write at once, which may leave nothing whole but the allocator's message."""
    text = mid_line_exception(body)
    if text is None and "out of memory" in body and (found := _ALLOCATOR_MESSAGE().search(body, 0, _SIGNATURE_SPAN)):
        text = body[found.start() :] if _SHREDS().search(body, 0, found.start()) else None
    if text is None:
        return None
    lead = body[: -len(text)]
    if is_harmless(lead) or _SOURCE().search(lead) or _DATA().search(lead):
        return None
    return Report(match_raised(text[:_SIGNATURE_SPAN]), text, raised=True, mid_line=True)


def is_genuine(report: Report, text: bytes | bytearray, start: int, *, complete: bool) -> bool:
    """Whether the report at `start` stands in its context. `complete`: the text after it is known too."""
    if report.mid_line and not _FRAME().search(text, max(0, start - 800), start + 200):
        return False
    for span in _SAMPLE_SPANS:
        before = text[max(0, start - span) : start]
        opened, opener = max((before.rfind(opener), opener) for opener in _SAMPLE_OPENERS)
        if (opened >= 0 and opener != b"```") or b"%|" in before:
            break
    if opened < 0 or _CLOSES_SAMPLE().search(before, opened):
        return True
    if opener == b"```":
        # A fence that opens the text is a log pasted from a bug report.
        return before.count(opener) % 2 == 0 or (complete and text.find(opener) == start - len(before) + opened == 0)
    # A sample is written in one piece, so one that never ends was over before this report.
    return complete and not _CLOSES_SAMPLE().search(text, start, start + _SAMPLE_SPANS[-1])
