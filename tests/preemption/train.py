"""A Trainer script with dropout and an evaluation. It writes all that it logs to OUTPUT.jsonl, and last its weights.

The variable TROUBLE, as JSON, says what else it does. It is no argument, so that the command stays the same.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

import torch
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed

TROUBLE = json.loads(os.environ.get("TROUBLE", "{}"))
TIMES = {}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1))

    def forward(self, rows, labels):
        loss = torch.nn.functional.mse_loss(self.layers(rows).squeeze(1), labels)
        take_time("step" if self.training else "evaluation", trainer.state.global_step + self.training)
        return {"loss": loss}


def take_time(what, step):
    """Such as {"slow": ["step", 3, 1.5]}: from step 3 on, each forward pass takes 1.5 s."""
    where, first, seconds = TROUBLE.get("slow", (None, 0, 0))
    if where == what and step >= first:
        print(f"slow {what} {step}", flush=True)
        time.sleep(seconds)
    time.sleep(TROUBLE.get("pace", 0))


def write(**entry):
    if arguments.process_index == 0:
        with open(f"{arguments.output_dir}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)


class Recorder(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        for name in sorted(logs.keys() & {"loss", "eval_loss"}):
            write(step=state.global_step, **{name: logs[name]})

    def on_step_end(self, args, state, control, **_):
        if TROUBLE.get("crash") == [args.process_index, state.global_step]:
            raise ValueError("a rank has crashed")
        if TROUBLE.get("stuck") == [args.process_index, state.global_step]:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # no handler runs, as in a call of NCCL
            time.sleep(600)
        if TROUBLE.get("pool") == state.global_step:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()


def own_handler(*_):
    print("the script's own handler", flush=True)
    sys.exit(7)


def time_the_points():
    """Those at which swiftguard could stop."""
    from _swiftguard_probe.attach.stopping import Stopper
    from _swiftguard_probe.patches import wrap

    def timed(original, *args, **kwargs):
        began = time.perf_counter()
        result = original(*args, **kwargs)
        TIMES.setdefault(original.__name__, []).append(time.perf_counter() - began)
        return result

    wrap(Stopper, "_after_a_whole_step", timed)
    wrap(Stopper, "_after_a_micro_batch", timed)


def rows(count):
    inputs = torch.randn(count, 8)
    return [{"rows": row, "labels": row.sum().sin()} for row in inputs]


if __name__ == "__main__":
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(0)
    if TROUBLE.get("handler"):
        signal.signal(signal.SIGTERM, own_handler)
    trainer = Trainer(Model(), arguments, train_dataset=rows(96), eval_dataset=rows(32), callbacks=[Recorder()])
    if TROUBLE.get("timed"):
        time_the_points()
    trainer.train()
    if TIMES and arguments.process_index == 0:
        with open("times.json", "w") as file:
            json.dump(TIMES, file)
    weights = [getattr(weight, "ds_tensor", weight) for weight in trainer.model.parameters()]
    write(weights=[weight.double().sum().item() for weight in weights])
