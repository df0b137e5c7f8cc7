"""What the supervisor relies on while a run is live: the alarm, the step, and bounded memory."""

import io
import random
import tracemalloc

import pytest

from swiftguard.core import Kind, Phase
from swiftguard.diagnose import Scanner, diagnose_stream

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
FRAMES = 'Traceback (most recent call last):\n  File "train.py", line 9, in forward\n    x = self.mlp(x)\n'
CRASH = f"{FRAMES}{OOM}\n"
CHATTER = "[INFO] read another shard of the dataset from disk\n" * 40_000


def bar(step, name="Train: ", total=100, rate="1.50s/it"):
    return f"\r{name} 10%|#         | {step}/{total} [00:15<02:15, {rate}]"


def fed(*pieces):
    """A piece is text for standard error, or (text, stream)."""
    scanner = Scanner()
    for piece in pieces:
        text, stream = (piece, 2) if isinstance(piece, str) else piece
        scanner.feed(text.encode(), stream)
    return scanner


@pytest.mark.parametrize(
    "pieces",
    [
        [bar(5), FRAMES, OOM],
        [OOM],
        [FRAMES, "MemoryError"],
        [bar(5), CRASH, bar(5), "\n"],
        [bar(5), CRASH, bar(4)],
        [bar(5), (CRASH, 1), bar(5), "\n"],
        [bar(5), CRASH, ("{'loss': 1.1, 'global_step/max_steps': '5/100'}\n", 1)],
        [bar(5, ""), CRASH, ("{'loss': 1.1, 'epoch': 0.1}\n", 1)],
        [bar(5), bar(3, "Val: ", 9), CRASH, bar(3, "Val: ", 9), bar(5)],
        [CRASH, bar(2, "Loading checkpoint shards: ", 4), bar(3, "Map: ", 4)],
        [FRAMES, OOM[:20], ("other output\n", 1), OOM[20:]],
        ["[INFO:swift] [LABELS] [-100 * 9]Yes.<|im_end|>\n", CRASH],
        [CHATTER, CRASH, CHATTER],
    ],
)
def test_alarm_holds_until_training_advances(pieces):
    scanner = fed(*pieces)
    assert scanner.alarm
    assert scanner.failure.kind in (Kind.GPU_OOM, Kind.HOST_OOM)


@pytest.mark.parametrize(
    "pieces",
    [
        [bar(5), CRASH, bar(6)],
        [bar(5, ""), CRASH, bar(6, "")],
        [bar(5), CRASH, bar(1, "Val: ", 9)],
        [bar(5, ""), CRASH, bar(1, "", 9), "\x1b[A"],
        [bar(5), CRASH, ("{'loss': 1.1, 'global_step/max_steps': '10/100'}\n", 1)],
        [bar(5), (OOM, 1), bar(6)],
        [bar(5), CRASH, bar(0), bar(1)],
        [CRASH, "{'loss': 1.1, 'epoch': 0.1}\n"],
        ["step 3: loss 1.2\n", CRASH, "step 4: loss 1.1\n"],
        [f"[WARNING] {OOM}\n"],
        [f"train.py:9: UserWarning: {OOM}\n"],
        [f"Skipping this batch after an error: {OOM.partition(': ')[2]}\n"],
        [f"Sample 7 of the training set: {{'text': 'help\\n{OOM}'}}\n"],
        [f"[INFO:swift] [INPUT] <|im_start|>user\n{CRASH}", "why?<|im_end|>\n"],
        [f"[INFO:swift] [LABELS] [-100 * 8]Hi<|im_end|>[-100 * 9]You will see\n{OOM}\nthere.<|im_end|>\n"],
        [f"Example:\n```\n{CRASH}```\n"],
        [f"│ {OOM} │ 0.50 │\n"],
        ["CUDA out of memory is a common error.\n"],
    ],
)
def test_no_alarm_for_a_mention_or_a_recovery(pieces):
    scanner = fed(*pieces)
    assert not scanner.alarm
    assert scanner.failure.kind is Kind.NONE


def test_other_errors_raise_no_alarm():
    scanner = fed(FRAMES, "ValueError: max_memory must be a dict\n")
    assert (scanner.alarm, scanner.failure.kind) == (False, Kind.OTHER_ERROR)


@pytest.mark.parametrize(
    ("pieces", "step"),
    [
        ([bar(3, "Loading weights: "), bar(9, "Map: "), bar(9, "Tokenizing train dataset: ")], None),
        ([bar(0)], None),
        ([bar(7), bar(50, "Val: "), bar(1, "Writing model shards: ", 1)], 7),
        ([bar(0), bar(51)], 51),
        ([bar(9), bar(0), bar(2)], 2),
        ([bar(9), "{'loss': 1.1, 'global_step/max_steps': '5/100'}\n"], 9),
        ([bar(3, ""), bar(0, "", 200), bar(10, "", 200), "{'loss': 1.1}\n"], 10),
    ],
)
def test_step_follows_only_training(pieces, step):
    assert fed(*pieces).step == step


def test_a_fast_bar_that_catches_up_as_it_closes_is_no_recovery():
    failure = fed(bar(5, rate="40.00it/s"), CRASH, bar(7, rate="40.00it/s"), "\n").failure
    assert (failure.kind, failure.step) == (Kind.GPU_OOM, 7)


def test_two_bars_that_catch_up_as_they_close_are_no_recovery():
    failure = fed(bar(5), bar(0, "Val: ", 9), CRASH, bar(2, "Val: ", 9), "  \n", bar(6), "\n").failure
    assert (failure.kind, failure.step) == (Kind.GPU_OOM, 6)


def test_a_run_that_goes_on_and_is_cut_off_has_recovered():
    assert fed(bar(5), CRASH, bar(6), bar(7), "\n").failure.kind is Kind.NONE


def test_a_failure_is_found_between_floods():
    steps = "".join(bar(step, total=99_999) + bar(step % 9, "Val: ", 9) for step in range(20_001))
    failure = fed(steps + CRASH + CHATTER).failure
    assert (failure.kind, failure.phase, failure.step) == (Kind.GPU_OOM, Phase.FORWARD, 20_000)


@pytest.mark.parametrize("shape", [b"x", CRASH.encode(), b"\r", b"ValueError: x\n"])
def test_memory_is_bounded(shape):
    chunk = shape * (100_000 // len(shape))
    scanner = Scanner()
    tracemalloc.start()
    for _ in range(200):
        scanner.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    "data", [b"", b"\xff\xfe", b"\xff\xfe\x00", bytes(5000), random.Random(0).randbytes(200_000)], ids=len
)
def test_empty_or_binary_is_no_failure(data):
    failure = diagnose_stream(io.BytesIO(data))
    assert (failure.kind, failure.step) == (Kind.NONE, None)
