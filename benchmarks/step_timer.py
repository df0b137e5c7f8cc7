"""Imported by ms-swift: it times what the guard wraps, from inside and from outside, and writes `steps.json`."""

import collections
import json
import time
from pathlib import Path

import transformers
from torch.utils.data.dataloader import _BaseDataLoaderIter

seconds = collections.Counter()


def time_the_calls(trainer, side):
    def timed(function):
        def call(*args, **kwargs):
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[side] += time.perf_counter() - began

        return call

    for owner, name in (
        (trainer, "training_step"),
        (trainer, "get_batch_samples"),
        (_BaseDataLoaderIter, "__next__"),
    ):
        setattr(owner, name, timed(getattr(owner, name)))


class Outside(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.steps = trainer, []

    def on_train_begin(self, *_, **__):
        time_the_calls(self.trainer, "outside")
        seconds.clear()
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        now = time.perf_counter()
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
