"""A stand-in for `transformers.trainer`, with what the probe reads in a real run. It drives the simulated trainer."""

import sys
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import simulated_trainer


@dataclass
class TrainingArguments:
    output_dir: str
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    per_device_eval_batch_size: int = 8
    gradient_checkpointing: bool = False
    max_steps: int | None = None
    save_steps: int = 500
    save_strategy: str = "steps"
    world_size: int = 1

    @property
    def train_batch_size(self):
        return self.per_device_train_batch_size


class HfArgumentParser:
    @staticmethod
    def parse():
        flags = simulated_trainer.parse(sys.argv[1:])
        numbers = {name: int(value) for name, value in flags.items() if value.isdecimal()}
        return TrainingArguments(flags["output_dir"], **numbers)


class Trainer:
    def __init__(self, args, train_dataset=()):
        self.args, self.train_dataset = args, train_dataset
        self.model, self.accelerator = None, SimpleNamespace(state=None)

    def _run(self, **more):
        flags = [f"--{name}={value}" for name, value in (asdict(self.args) | more).items() if value is not None]
        return simulated_trainer.Run(flags, False, {})

    def train(self, resume_from_checkpoint=None):
        run = self._run(resume_from_checkpoint=resume_from_checkpoint)
        run.train()
        run.device.hold(0)

    def evaluate(self):
        run = self._run()
        run.hold("eval", run.load["weights"] + run.load["eval_row"] * self.args.per_device_eval_batch_size)
        simulated_trainer.note("evaluated", output_dir=self.args.output_dir)

    def predict(self):
        self.evaluate()
