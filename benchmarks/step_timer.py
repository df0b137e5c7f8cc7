"""Imported by ms-swift: it takes the CPU time of what the guard wraps, inside and outside, and writes `steps.json`."""

import collections
import json
import sys
import time
from pathlib import Path

import transformers
from torch.utils.data.dataloader import _BaseDataLoaderIter

seconds = collections.Counter()


def timed(function, side):
    def call(*args, **kwargs):
        began = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[side] += time.thread_time() - began

    return call


def time_the_calls(trainer, side):
    for owner, name in (
        (trainer, "training_step"),
        (trainer, "get_batch_samples"),
        (_BaseDataLoaderIter, "__next__"),
    ):
        setattr(owner, name, timed(getattr(owner, name), side))


class Outside(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.steps = trainer, []

    def on_train_begin(self, *_, **__):
        time_the_calls(self.trainer, "outside")
        drain = sys.modules["_swiftguard_probe.redo.drain"].Drain  # on several ranks, it works inside the step too
        drain.issue = timed(drain.issue, "outside")
        drain.commit = timed(drain.commit, "outside")
        seconds.clear()
        self.began = time.thread_time()

    def on_step_end(self, *_, **__):
        now = time.thread_time()
        self.steps.append({"guard": seconds["outside"] - seconds["inside"], "step": now - self.began})
        seconds.clear()
        self.began = now

    def on_train_end(self, *_, **__):
        Path("steps.json").write_text(json.dumps(self.steps))


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    time_the_calls(self, "inside")
    self.add_callback(Outside(self))
    return original(self, *args, **kwargs)


transformers.Trainer.train = train
