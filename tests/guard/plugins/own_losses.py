"""A Trainer script with a choice of losses. Everything that it logs or counts is printed at its end."""

import collections
import importlib
import json
import os

import torch
from train import DataArguments, build_trainer
from transformers import HfArgumentParser, Trainer, TrainingArguments

noise = torch.Generator().manual_seed(0)
calls = []
timers = collections.Counter()


def plain_mean(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**inputs)
    return (outputs.loss, outputs) if return_outputs else outputs.loss


def in_batch(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """Each row is to be unlike the others of its batch."""
    outputs = model(**inputs, output_hidden_states=True, num_items_in_batch=num_items_in_batch)
    rows = torch.nn.functional.normalize(outputs.hidden_states[-1][:, 0], dim=-1)
    return outputs.loss + (rows @ rows.T).logsumexp(dim=1).mean()


def noisy(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    calls.append(len(inputs["input_ids"]))
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss * (1 + torch.rand((), generator=noise))


def timed(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """By a clock with no noise, under which no rule makes the pieces as fast as their batch."""
    timers["forward"] += 1 + len(inputs["input_ids"]) ** 0.5
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss


if __name__ == "__main__":
    if "TAKE" in os.environ:
        importlib.import_module("take_memory")
    if "BREAK" in os.environ:
        module, owner, name = os.environ["BREAK"].split(":")
        owner = getattr(importlib.import_module(f"_swiftguard_probe.{module}"), owner)
        setattr(owner, name, lambda *_, **__: 1 / 0)
    if "LOSS" in os.environ:
        Trainer.compute_loss = globals()[os.environ["LOSS"]]
    trainer = build_trainer(*HfArgumentParser((DataArguments, TrainingArguments)).parse_args_into_dataclasses())
    if "PARTLY_FROZEN" in os.environ:
        trainer.model.requires_grad_(False).model.layers[2:].requires_grad_(True)
        trainer.model.unused = torch.nn.Linear(2, 2)
    if "BASELINE" in os.environ:
        trainer.evaluate(trainer.train_dataset)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    weights = sum(weight.double().abs().sum().item() for weight in trainer.model.parameters())
    print("result", json.dumps({"losses": losses, "weights": weights, "calls": calls}))
