"""Imported by a trainer: long completions at no cost, and a reward that notes what it was called on.

A random model's own answers would take long, and all be equally long. These are drawn from the same random state.
"""

import json
import os
import zlib

import torch
import transformers

LONGEST = {"tokens": int(os.environ.get("LONGEST", "16"))}


def rank():
    """For the name of a file. The first has none."""
    return os.environ.get("RANK", "0").lstrip("0")


def note(name, value):
    """In a file, where no step that is redone can take it back."""
    with open(f"{name}{rank()}.jsonl", "a") as file:
        print(json.dumps(value), file=file)


def generate(model, input_ids=None, *_, **options):
    config = options.get("generation_config") or model.generation_config
    end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    longest = LONGEST["tokens"]
    new = torch.randint(100, 2000, (len(input_ids), longest))
    for row in new:
        length = int(torch.randint(longest * 3 // 4, longest, ()))
        row[length] = end
        row[length + 1 :] = end if config.pad_token_id is None else config.pad_token_id
    note("generated", zlib.crc32(new.numpy().tobytes()))
    sequences = torch.cat([input_ids, new.to(input_ids.device)], 1)
    as_output = options.get("return_dict_in_generate") or config.return_dict_in_generate
    return transformers.generation.GenerateDecoderOnlyOutput(sequences) if as_output else sequences


def reward(completions, **_):
    sums = [zlib.crc32(str(text).encode()) for text in completions]
    note("rewarded", sums)
    return [own % 101 / 100 for own in sums]


class Reward:
    def __init__(self, *_, **__):
        pass

    def __call__(self, completions, **_):
        return reward(completions)


REAL_GENERATE = transformers.GenerationMixin.generate
transformers.GenerationMixin.generate = generate
