"""An ms-swift plugin: made-up completions that grow with each step. It notes the longest, and ends at the first OOM."""

import json
import os

import torch
import transformers
from swift.rewards import orms

FIRST = int(os.environ["FIRST_LENGTH"])
GROWTH = float(os.environ["GROWTH"])
WORDS = (256, 282)  # of the hollow models' tokenizer


class Growth(transformers.TrainerCallback):
    length = FIRST

    def on_step_end(self, args, state, control, **_):
        with open("longest.json", "w") as file:
            json.dump(Growth.length, file)
        Growth.length = round(Growth.length * GROWTH)


class Reward:
    def __init__(self, *_, **__):
        pass

    def __call__(self, completions, **_):
        return list(map(float, range(len(completions))))


def generate(model, input_ids=None, *_, **options):
    new = torch.randint(*WORDS, (len(input_ids), Growth.length))
    sequences = torch.cat([input_ids.cpu(), new], 1)
    return transformers.generation.GenerateDecoderOnlyOutput(sequences)


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    self.add_callback(Growth())
    try:
        return original(self, *args, **kwargs)
    except torch.OutOfMemoryError:
        raise SystemExit(0) from None


orms["noted"] = Reward
transformers.GenerationMixin.generate = generate
transformers.Trainer.train = train
