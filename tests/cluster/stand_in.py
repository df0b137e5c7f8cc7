"""Stands in for `swift sft`. Its data set is a JSON object that says how it behaves; its memory is really allocated."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

flags = dict(itertools.pairwise(sys.argv))
data = json.loads(Path(flags["--dataset"]).read_text())


def note(event, **values):
    entry = {"event": event, "job": Path(flags["--dataset"]).stem, "time": time.time(), "pid": os.getpid(), **values}
    with open("events.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


def training_step(rows):
    return bytes(rows * data.get("row_mib", 1) << 20)


rank = None
if "waits_for" in data:  # like a rank of torchrun's, it is in a session of its own
    rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
note("start", rank=rank and rank.pid, argv=sys.argv[1:], env=dict(os.environ))
if "error" in data:
    raise ValueError(f"{data['error']} {os.environ.get('HF_TOKEN')} {flags.get('--hub_token')}")
while rank and not Path(data["waits_for"]).exists():
    time.sleep(0.05)
if rank:
    rank.kill()
batch = training_step(int(flags["--per_device_train_batch_size"]))
for step in (1, 2):
    time.sleep(data.get("seconds", 0.5) / 2)
    print({"loss": 1.0, "global_step/max_steps": f"{step}/2"}, flush=True)
note("end")
