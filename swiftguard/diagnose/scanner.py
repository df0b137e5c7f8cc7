"""Follows a run's output as it arrives.

Only progress and the alarm are kept up to date, from a few keywords. The failure is worked out when it is asked for,
from the remembered output since training last advanced: whatever came before that was survived.
"""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Command, Failure, Kind, Phase
from swiftguard.diagnose.advice import advise
from swiftguard.diagnose.cause import Cause, find_cause
from swiftguard.diagnose.line_finder import LineFinder, last_hits
from swiftguard.diagnose.lines import LONGEST_LINE, decode
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.progress import BAR_KEYWORD, LOG_KEYWORD, Progress
from swiftguard.diagnose.reports import Report, is_genuine, read_report
from swiftguard.diagnose.setup import BATCH_KEYWORD, STATES_THE_BATCH, read_setup
from swiftguard.diagnose.signatures import Priority
from swiftguard.diagnose.transcript import Transcript

_BLOCK = 512 << 10
_LONGEST_PARTIAL = 16 << 10
_MOST_BATCH_WORDS = 32  # looked at in one block

# Each keyword costs a pass over all output. A report with none of them is still diagnosed, but raises no alarm.
_ERROR_KEYWORDS = (b"emory", b"Error: ")

_CLOSING_REDRAW = lazy(rb"[^\r\n]*\| *(\d+)/(?!\1 )\d+ \[[^\]]*\] *\r?\n(?!(?:[^%]*%){3})")


class Scanner:
    def __init__(self, command: Command | None = None) -> None:
        """`command`: with its whole environment, if it is known. Advice then leaves out what it already does."""
        self._command = command
        self._partial: dict[int, bytes] = {}
        self._transcript = Transcript()
        self._progress = Progress()
        self._finder = LineFinder()
        self._memory_report_at = -1
        self._other_report_at = -1
        self._failure: Failure | None = None

    def feed(self, data: bytes, stream: int = 0) -> None:
        """Take the next bytes of one stream, cut anywhere."""
        self._failure = None
        for start in range(0, len(data), _BLOCK):
            self._feed_block(data[start : start + _BLOCK], stream)

    def finish(self) -> None:
        """Take the end of every stream."""
        for stream in [stream for stream, partial in self._partial.items() if partial]:
            self.feed(b"\r", stream)

    def note_progress(self) -> None:
        """Training has advanced, though this output does not show it."""
        self.finish()
        self._progress.advances, self._failure = (self._transcript.end,) * 3, None

    @property
    def step(self) -> int | None:
        """The last completed training step."""
        return self._progress.position or None

    @property
    def total_steps(self) -> int | None:
        return self._progress.total

    @property
    def alarm(self) -> bool:
        """Whether a memory failure was reported, and training has not advanced since."""
        return self._is_current(self._memory_report_at) or any(map(self._reports_memory, self._partial.values()))

    @property
    def failure(self) -> Failure:
        """The first real failure so far."""
        if self._failure is None:
            self._failure = self._diagnose()
        return self._failure

    def _feed_block(self, block: bytes, stream: int) -> None:
        advanced_at = self._progress.advanced_at
        text = self._partial.get(stream, b"") + block
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, partial = text[:cut], text[cut:]
        if len(partial) > _LONGEST_PARTIAL:
            # The start of the line says whether it is a warning or a sample; the overlap keeps a message whole.
            lines, partial = text + b"\n", partial[:256] + partial[-LONGEST_LINE // 2 :]
        self._partial[stream] = partial
        if lines:
            self._read_lines(lines)
        # tqdm ends a bar only when it draws the next. Reading the same bar again later changes nothing.
        if (keyword := partial.rfind(BAR_KEYWORD)) >= 0:
            self._progress.read_bar(partial, 0, keyword, self._transcript.end)
        if self._progress.advanced_at != advanced_at:
            self._transcript.unpin_before(self._progress.advances[-1])
            for other, unfinished in self._partial.items():
                if other != stream and self._reports_memory(unfinished):
                    self._partial[other] = b""

    def _read_lines(self, lines: bytes) -> None:
        offset = self._transcript.end
        self._transcript.append(lines)
        self._finder.add_budget(len(lines))
        self._read_progress(lines, offset)
        self._note_settings(lines, offset)
        if not self._is_current(self._memory_report_at):
            self._read_errors(lines, offset)

    def _read_progress(self, lines: bytes, offset: int) -> None:
        progress, finder = self._progress, self._finder
        bars = finder.hits(lines, BAR_KEYWORD)
        if bars and finder.is_sampling and progress.total is not None:
            # Thousands of evaluation bars must not hide the training bars between them.
            training = last_hits(lines, b"/%d [" % progress.total)
            bars += (
                (start, keyword, end)
                for start, _, end in training
                if (keyword := lines.find(BAR_KEYWORD, start, end)) >= 0
            )
        for start, keyword, end in sorted({*bars, *finder.hits(lines, LOG_KEYWORD)}):
            if lines.startswith(BAR_KEYWORD, keyword):
                progress.read_bar(lines, start, keyword, offset + start)
            else:
                progress.read_log_line(lines[start:end], offset + start)

    def _note_settings(self, lines: bytes, offset: int) -> None:
        """A trainer prints its settings around its batch size, and a later run in the same file prints them anew."""
        end = lines.rfind(b"z") + 1  # of `size`: one byte is found far faster, and most output lacks this one
        for _ in range(_MOST_BATCH_WORDS):
            if (end := lines.rfind(BATCH_KEYWORD, 0, end)) < 0:
                return
            if STATES_THE_BATCH().match(lines, end):
                self._transcript.bookmark(offset + end)
                return

    def _read_errors(self, lines: bytes, offset: int) -> None:
        since = max(0, self._progress.advanced_at - offset)
        spans = {
            (start, end) for keyword in _ERROR_KEYWORDS for start, _, end in self._finder.hits(lines, keyword, since)
        }
        transcript = self._transcript
        for start, end in sorted(spans):
            report = read_report(decode(lines[start:end]))
            if report is None or not self._is_worth_pinning(report):
                continue
            if not is_genuine(report, transcript.tail, offset + start - transcript.tail_start, complete=False):
                continue
            transcript.pin(offset + start)
            if report.signature.is_memory:
                self._memory_report_at = offset + start
                return
            self._other_report_at = offset + start

    def _is_worth_pinning(self, report: Report) -> bool:
        return report.signature.is_memory or not self._is_current(self._other_report_at)

    def _is_current(self, offset: int) -> bool:
        return offset >= self._progress.advanced_at

    def _reports_memory(self, partial: bytes) -> bool:
        if not any(keyword in partial for keyword in _ERROR_KEYWORDS):
            return False
        report = read_report(decode(partial[:LONGEST_LINE]))
        if report is None or not report.signature.is_memory:
            return False
        return is_genuine(report, self._transcript.tail, len(self._transcript.tail), complete=False)

    def _diagnose(self) -> Failure:
        progress = self._progress
        cause = self._find_cause()
        if cause is None:
            return Failure(Kind.NONE, step=self.step)
        failure = cause.failure
        if failure.phase is None and not cause.has_traceback:
            failure = replace(failure, phase=progress.activity)
        before_training = failure.phase is Phase.LOAD and not progress.certain
        failure = replace(failure, step=None if before_training else progress.completed or None)
        if failure.kind is not Kind.OTHER_ERROR:
            log = decode(self._excerpt(0)[0])
            setup = read_setup(self._command, log, cause.frames, cause.report, in_vision=failure.in_vision)
            failure = replace(failure, setup=setup)
        return replace(failure, advice=advise(failure, offers_guard=self._command is None))

    def _find_cause(self) -> Cause | None:
        # An advance need not be a recovery: a sibling rank can finish the step in which another failed, and the
        # training and evaluation bars show their last quick steps only as they close.
        newest, *earlier = self._progress.advances
        text, start = self._excerpt(newest)
        cause = find_cause(text, start)
        if cause and cause.priority is Priority.CONSEQUENCE and earlier[0] < newest:
            return find_cause(*self._excerpt(earlier[0]))
        for since in earlier:
            if cause or not _CLOSING_REDRAW().match(text, start):
                break
            text, start = self._excerpt(since)
            cause = find_cause(text, start)
        return cause

    def _excerpt(self, since: int) -> tuple[bytes, int]:
        text, start = self._transcript.excerpt(since)
        return text + b"\r".join(self._partial.values()), start
