"""How far training has come, from progress bars and log lines."""

from __future__ import annotations

from enum import Enum, auto
from functools import lru_cache

from swiftguard.core import Phase
from swiftguard.diagnose.lines import decode, split_prefix
from swiftguard.diagnose.patterns import lazy

BAR_KEYWORD = b"%|"
LOG_KEYWORD = b"loss"

_BAR = lazy(rb"%\|[^|\r\n]{0,1200}\| *(\d{1,12})/(\d{1,12}) \[([^\]\r\n]{0,400})\](\x1b?\[A)?")
_GLOBAL_STEP = lazy(rb"global_step(?:/max_steps)?['\"]?[:=] ?['\"]?(\d{1,12})")
_ANY_STEP = lazy(rb"\b(?:[Ss]tep|[Ii]ter(?:ation)?)['\"]?[ :=\[]+['\"]?(\d{1,12})")
_HUNDREDS_A_SECOND = lazy(rb"\d{3}\.\d+it/s")
_TRAINING_METRICS = lazy(rb"\{['\"]loss['\"]: ")
_LOSS_VALUE = lazy(rb"loss['\"]?[ :=]+['\"]?(?:-?\d|nan)")


class Bar(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    LOADING = auto()
    UNNAMED = auto()  # transformers names neither its training bar nor its evaluation bar
    OTHER = auto()


_NAMES = (
    (Bar.TRAINING, lazy(r"(?i)(?:^|[\])] ?)(?:train(?:ing)?(?: steps?| epoch.*)?|steps?|epoch[ \d/]*|训练\w*):$")),
    (Bar.EVALUATION, lazy(r"(?i)(?:^|[\])] ?)(?:val|eval|predict|test|验证|评估)[\w ]*:$")),
    (Bar.LOADING, lazy(r"Loading (?:\w+ )?(?:checkpoint shards|weights)")),
)


@lru_cache(maxsize=256)
def _kind_of_bar(label: bytes) -> Bar:
    text = decode(label).rstrip("0123456789").rstrip()
    name = split_prefix(text + " ")[1]
    for kind, pattern in _NAMES:
        if pattern().search(name):
            return kind
    return Bar.OTHER if name.endswith(":") else Bar.UNNAMED


def _is_data_loop(count: int, total: int, timing: bytes) -> bool:
    return b"examples" in timing or (count == total and bool(_HUNDREDS_A_SECOND().search(timing)))


class Progress:
    def __init__(self) -> None:
        self.position = 0  # of the training bar, which a restart takes back to 0
        self.completed = 0  # the step last seen to complete, restart or not
        self.total: int | None = None
        self.certain = False  # that the bar followed is training, and not some unnamed loop before it
        self.activity: Phase | None = None  # what an unfinished bar shows to be under way
        self.advances = (0, 0, 0)  # where in the transcript the last three were, newest first
        self._named = False
        self._ended = False
        self._side_bar = (0, 0)  # count and total of the last bar that was not training

    @property
    def advanced_at(self) -> int:
        return self.advances[0]

    def read_bar(self, text: bytes, line_start: int, keyword: int, offset: int) -> None:
        found = _BAR().match(text, keyword)
        if not found:
            return
        count, total = int(found[1]), int(found[2])
        kind = _kind_of_bar(text[max(line_start, keyword - 200) : keyword].rstrip(b" 0123456789"))
        if kind is Bar.TRAINING:
            self._forget_unless_certain()
            self._named = self.certain = True
        elif kind is Bar.UNNAMED and not self.certain and _is_data_loop(count, total, found[3]):
            kind = Bar.OTHER
            self._forget_unless_certain()
        elif kind is Bar.UNNAMED:
            kind = Bar.TRAINING if not found[4] and self._is_training(count, total) else Bar.EVALUATION
        self.activity = None
        if kind is Bar.TRAINING:
            self._move_training_bar(count, total, b"<?" in found[3], offset)
        elif kind is Bar.EVALUATION:
            self._move_evaluation_bar(count, total, offset)
        elif kind is Bar.LOADING:
            self.activity = Phase.LOAD if count < total else None
            self._forget_unless_certain()

    def read_log_line(self, line: bytes, offset: int) -> None:
        if not _LOSS_VALUE().search(line):
            return
        if b"train_runtime" in line:
            self.certain = self._ended = True
            self._advance(offset)
            return
        is_metrics = bool(_TRAINING_METRICS().search(line))
        if is_metrics:
            self._adopt_running_bar()
            self.certain = True
        # Beside a bar, a plain "step" may count micro-batches.
        logged = _GLOBAL_STEP().search(line) or (_ANY_STEP().search(line) if self.total is None else None)
        if logged:
            step = int(logged[1])
            self.certain = True
            if step > self.position:
                self._complete(step, offset)
        elif is_metrics and self.total is None:
            self._advance(offset)

    def _forget_unless_certain(self) -> None:
        if not self.certain:
            self.position = self.completed = 0
            self.total = None

    def _is_training(self, count: int, total: int) -> bool:
        if self._named:
            return total == self.total and count >= self.position
        if self.total is None or total == self.total:
            return True
        was_a_preamble = not self.certain and self.position == self.total
        if was_a_preamble:
            self.completed = 0
        return was_a_preamble or self.position == 0

    def _move_training_bar(self, count: int, total: int, is_fresh: bool, offset: int) -> None:
        self._side_bar = (0, 0)
        if total != self.total and self.total is not None:
            self.position = 0
        self.total = total
        if is_fresh or count == 0:
            self.position = count
            self.completed = count or self.completed
        elif count > self.position:
            self._complete(count, offset)

    def _move_evaluation_bar(self, count: int, total: int, offset: int) -> None:
        last_count, last_total = self._side_bar
        if total != last_total or count == 0:
            last_count = 0
        if count > last_count:
            self._advance(offset)
        self._side_bar = (max(count, last_count), total)
        if count < total:
            self.activity = Phase.EVAL

    def _adopt_running_bar(self) -> None:
        """Training metrics beside an unfinished unnamed bar show that it is a new training bar."""
        count, total = self._side_bar
        if not self._named and 0 < count < total and (self._ended or total > (self.total or 0)):
            self.position = self.completed = count
            self.total, self.activity, self._ended = total, None, False

    def _complete(self, step: int, offset: int) -> None:
        self.position = self.completed = step
        self._advance(offset)

    def _advance(self, offset: int) -> None:
        self.advances = (offset, self.advances[0], self.advances[1])
