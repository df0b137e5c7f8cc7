"""python tall.py FOLDER: a model whose layers are nearly all of its memory, and short rows for it."""

import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))

from examples.tiny import build

folder = Path(sys.argv[1])
build.save_text_model(folder / "tall", hidden=512, layers=12, vocabulary=2048)
rng = random.Random(0)
build.save_rows(folder / "rows.jsonl", build.short_rows(rng, 8))
build.save_rows(folder / "held-out.jsonl", build.short_rows(rng, 2))
