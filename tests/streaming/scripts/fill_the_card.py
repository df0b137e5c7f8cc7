"""A plugin for ms-swift: from step 4 on, all that was free on the card is taken.

With GIVES_WAY it is given back once every layer is streamed, for a step that needs more than the resident layers free.
"""

import contextlib
import logging
import os
import threading

import torch
import transformers

NEIGHBOUR = threading.Event()  # out of the reach of the guard's snapshot, which would keep its tensors alive


class Filler(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            torch.cuda.empty_cache()
            NEIGHBOUR.held = []
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    NEIGHBOUR.held.append(torch.empty(1 << 19, dtype=torch.uint8, device="cuda"))


def give_way(record):
    if os.environ.get("GIVES_WAY") and "every layer streamed" in record.getMessage():
        NEIGHBOUR.held.clear()
    return True


def train(trainer, *args, original=transformers.Trainer.train, **kwargs):
    trainer.add_callback(Filler)
    return original(trainer, *args, **kwargs)


logging.getLogger("swiftguard").addFilter(give_way)
transformers.Trainer.train = train
