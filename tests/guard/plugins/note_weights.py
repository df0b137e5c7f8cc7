"""Imported by a trainer: `weights-RANK.jsonl` gets each step's number, and a digest of what this rank then holds.

With STALL, a recovery of that rank's stalls in the run's first launch, and the deadline is short.
"""

import hashlib
import json
import os
import sys
import time

import transformers.trainer

RANK = os.environ.get("RANK", "0")


class Digests(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if "STALL" in os.environ and not state.global_step:
            sys.modules["_swiftguard_probe.redo.drain"].DEADLINE_SECONDS = 3
            if os.environ["STALL"] == RANK:
                sys.modules["_swiftguard_probe.redo.shards"].Shards.rewind = lambda *_: time.sleep(3600)

    def on_step_end(self, args, state, control, model, **_):
        digest = hashlib.sha256()
        for weight in model.parameters():
            digest.update(getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight)).detach().numpy())
        with open(f"weights-{RANK}.jsonl", "a") as file:
            print(json.dumps([state.global_step, digest.hexdigest()]), file=file)


def with_digests(self, *args, original=transformers.trainer.Trainer.train, **kwargs):
    self.add_callback(Digests)
    return original(self, *args, **kwargs)


transformers.trainer.Trainer.train = with_digests
