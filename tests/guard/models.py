"""`python models.py FOLDER`: models and rows like those of examples/tiny, that run out of a sixth of the memory."""

import random
import sys
from pathlib import Path

from examples.tiny import build

folder, draw = Path(sys.argv[1]), random.Random(1)
build.save_text_model(folder / "small", hidden=32, layers=1, vocabulary=8192)  # logits are the peak
build.save_text_model(folder / "layered", hidden=64, layers=6, vocabulary=2048)  # activations are
build.save_text_model(folder / "deep", hidden=64, layers=14, vocabulary=2048)  # by more than a heap varies
build.save_text_model(folder / "wide", hidden=256, layers=2, vocabulary=2048)  # one MLP's are
build.save_rows(folder / "short.jsonl", build.short_rows(draw, 24))
build.save_rows(folder / "even.jsonl", [build.chat(draw, 4, draw.randint(50, 60)) for _ in range(48)])
build.save_rows(folder / "late.jsonl", build.with_long_row(48, 28, 300))  # unshuffled, 12 rows a step: step 3 of 4
for length in (2500, 4000):
    build.save_rows(folder / f"long-{length}.jsonl", build.with_long_row(8, 5, length))
for name, count, length in (("pairs", 16, 200), ("long-pairs", 8, 1000)):
    pairs = build.with_long_row(count, 5, length)
    for pair in pairs:
        pair["rejected_response"] = build.words(draw, len(pair["messages"][1]["content"].split()))
    build.save_rows(folder / f"{name}.jsonl", pairs)
