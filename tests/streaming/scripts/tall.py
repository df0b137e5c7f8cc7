"""python tall.py FOLDER: models whose layers are most of their memory, and short rows for them."""

import random
import sys
from pathlib import Path

from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[3]))

from examples.tiny import build

folder = Path(sys.argv[1])
build.save_text_model(folder / "tall", hidden=512, layers=12, vocabulary=2048)
build.save_text_model(folder / "taller", hidden=512, layers=48, vocabulary=2048)
build.save_vision_model(folder / "tall-vl", layers=24, intermediate=49_152)
Image.new("RGB", (56, 56), "teal").save(folder / "dot.png")
rng = random.Random(0)
for name, count in (("rows", 8), ("held-out", 2)):
    rows = build.short_rows(rng, count)
    build.save_rows(folder / f"{name}.jsonl", rows)
    build.save_rows(folder / f"{name}-pairs.jsonl", [{**row, "rejected_response": build.words(rng, 9)} for row in rows])
    for row in rows:
        row["messages"][0]["content"] = "<image>" + row["messages"][0]["content"]
        row["images"] = [str(folder / "dot.png")]
    build.save_rows(folder / f"{name}-images.jsonl", rows)
