"""Imported by ms-swift: it times each step, and the checks in it, and writes `times.json` to the output folder."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers


def now():
    """On the CPU a run has one thread, and its own time is what other work on the machine disturbs least."""
    if not torch.cuda.is_initialized():
        return time.thread_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Timer(transformers.TrainerCallback):
    def __init__(self):
        self.began = now()
        self.checking = 0.0
        self.times = {"steps": [], "checks": [], "tokens": [], "losses": []}

    def on_train_begin(self, *_, **__):
        self.times["before"] = now() - self.began
        self.began = now()
        if observing := sys.modules.get("_swiftguard_probe.check.observing"):
            observing.Observer.quietly = self.timed(observing.Observer.quietly)

    def timed(self, quietly):
        @contextlib.contextmanager
        def checking(observer):
            began = now()
            with quietly(observer):
                yield
            self.checking += now() - began

        return checking

    def counted(self, get_batch_samples):
        def fetch(*args, **kwargs):
            batches, *rest = get_batch_samples(*args, **kwargs)
            masks = (batch.get("attention_mask", torch.ones_like(batch["input_ids"])) for batch in batches)
            self.times["tokens"].append(sum(int(mask.sum()) for mask in masks))
            return batches, *rest

        return fetch

    def on_step_end(self, *_, **__):
        self.times["steps"].append(now() - self.began - self.checking)
        self.times["checks"].append(self.checking)
        self.began = now()
        self.checking = 0.0

    def on_train_end(self, args, state, *_, **__):
        self.times["losses"] = [entry["loss"] for entry in state.log_history if "loss" in entry]
        Path(args.output_dir).parent.joinpath("times.json").write_text(json.dumps(self.times))


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    if os.environ.get("HOLLOW_WEIGHTS"):  # they are zeros, which give no gradient to check
        torch.manual_seed(0)
        for weight in (own for own in self.model.parameters() if not own.requires_grad):
            torch.nn.init.normal_(weight, std=0.02) if weight.ndim > 1 else torch.nn.init.ones_(weight)
    timer = Timer()
    self.add_callback(timer)
    if not os.environ.get("SWIFTGUARD_HOOKS"):  # the check and the rehearsal fetch batches too
        self.get_batch_samples = timer.counted(self.get_batch_samples)
    return original(self, *args, **kwargs)


transformers.Trainer.train = train
