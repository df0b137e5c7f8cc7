"""Models of real sizes whose weights are a hole in a sparse file, and rows of chosen lengths for them.

To write the models, run it with the trainer's Python: `python hollow.py FOLDER`.
"""

import json
import math
import random
import string
import sys
from pathlib import Path

SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {  # with the number of key and value heads last. The first Qwen is written as a Qwen2 with the same matrices
    "qwen-1.8b": (151936, 2048, 5504, 24, 16, 16),
    "qwen2.5-3b": (151936, 2048, 11008, 36, 16, 2),
    "qwen-7b": (151936, 4096, 11008, 32, 32, 32),
    "qwen2.5-7b": (152064, 3584, 18944, 28, 28, 4),
    "qwen2.5-14b": (152064, 5120, 13824, 48, 40, 8),
    "qwen2.5-32b": (152064, 5120, 27648, 64, 40, 8),
}
WORDS = string.ascii_lowercase  # with the space before it, each letter is one token
TEMPLATE_TOKENS = 35


def write_model(name, folder):
    import torch
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer

    from swiftguard.runtime.attach.hollow import write_weights

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{word}" for word in WORDS), "<|endoftext|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[("Ġ", word) for word in WORDS])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(folder)
    config = Qwen2Config(
        **dict(zip((*SHAPE, "num_key_value_heads"), MODELS[name], strict=True)),
        max_position_embeddings=32768,
        dtype="bfloat16",
        architectures=["Qwen2ForCausalLM"],
        eos_token_id=tokenizer.eos_token_id,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        write_weights(Qwen2ForCausalLM(config), torch.bfloat16, folder)


def uneven(count, median, longest, *, spread=0.8, seed=0):
    """Log-normal lengths."""
    rng = random.Random(seed)
    return [min(longest, max(64, round(rng.lognormvariate(math.log(median), spread)))) for _ in range(count)]


def write_rows(path, lengths, *, pairs=False):
    """A tenth of each row is its prompt. `pairs` adds a rejected answer of the same length."""
    rng = random.Random(0)
    with open(path, "w") as file:
        for length in lengths:
            words = rng.choices(WORDS, k=length - TEMPLATE_TOKENS)
            cut = max(1, round(len(words) / 10))
            turns = {"system": "a", "user": " ".join(words[:cut]), "assistant": " ".join(words[cut:])}
            row = {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
            if pairs:
                row["rejected_response"] = " ".join(reversed(words[cut:]))
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[2]))  # the trainer's environment has no swiftguard
    for model in MODELS:
        write_model(model, Path(sys.argv[1], model))
