"""Build tiny random models and data sets that run out of memory for real. Downloads nothing.

Run it with the trainer's Python: `python build.py FOLDER [text|vision|large|deep]`.
Every word is one token, so a row's length is its word count plus the chat template.
"""

import json
import random
import sys
from pathlib import Path

VOCABULARY = 49_152  # large beside the hidden size, so that logits are the peak, as in real runs
QWEN_VL_VOCABULARY = 151_680
QWEN_VL_SPECIALS = {  # ms-swift's Qwen2-VL template has these ids built in
    151_643: "<|endoftext|>",
    151_644: "<|im_start|>",
    151_645: "<|im_end|>",
    151_652: "<|vision_start|>",
    151_653: "<|vision_end|>",
    151_655: "<|image_pad|>",
    151_656: "<|video_pad|>",
}
TEXT_SPECIALS = {0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>"}
SHAPES = {  # hidden size and layers of the models with a small vocabulary
    "large": (1024, 4),  # optimizer state is the peak of its full fine-tune
    "deep": (256, 6),  # activations are the peak
}
WORDS = [f"w{number}" for number in range(100, 2000)]


def save_tokenizer(folder, size, specials):
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = {**specials, 3: "<unk>"}
    tokenizer = Tokenizer(models.WordLevel({names.get(i, f"w{i}"): i for i in range(size)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(specials.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    # The least that transformers 4 and 5 both load.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_text_model(folder, *, hidden=96, layers=3, vocabulary=VOCABULARY):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=2,
        pad_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder, vocabulary, TEXT_SPECIALS)


def save_vision_model(folder, *, layers=2, intermediate=64):
    import torch
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    torch.manual_seed(0)
    text = {
        "vocab_size": QWEN_VL_VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    }
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "mlp_ratio": 2}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    save_tokenizer(folder, QWEN_VL_VOCABULARY, QWEN_VL_SPECIALS)
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2VLProcessor",
        "min_pixels": 3136,
        "max_pixels": 12_845_056,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def chat(rng, prompt, answer):
    return {
        "messages": [
            {"role": "user", "content": words(rng, prompt)},
            {"role": "assistant", "content": words(rng, answer)},
        ]
    }


def short_rows(rng, count):
    return [chat(rng, rng.randint(4, 8), rng.randint(8, 20)) for _ in range(count)]


def with_long_row(count, position, answer):
    rng = random.Random(0)
    rows = short_rows(rng, count - 1)
    rows.insert(position, chat(rng, 6, answer))
    return rows


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_text_data(folder):
    rng = random.Random(1)
    save_rows(folder / "short.jsonl", short_rows(rng, 48))
    save_rows(folder / "late.jsonl", with_long_row(144, 112, 480))  # unshuffled, 12 rows a step: step 10 of 12
    save_rows(folder / "outlier.jsonl", with_long_row(49, 30, 5980))
    save_rows(folder / "validation.jsonl", with_long_row(16, 9, 680))
    for name, long_answer in (("pairs", 280), ("outlier-pairs", 1480)):
        pairs = with_long_row(24, 17, long_answer)
        for pair in pairs:
            pair["rejected_response"] = words(rng, len(pair["messages"][1]["content"].split()))
        save_rows(folder / f"{name}.jsonl", pairs)


def save_image_data(folder):
    from PIL import Image

    rng = random.Random(2)
    Image.new("RGB", (112, 112), "teal").save(folder / "small.png")
    Image.new("RGB", (2800, 2800), "orange").save(folder / "large.png")
    rows = short_rows(rng, 16)
    for position, row in enumerate(rows):
        row["messages"][0]["content"] = "<image>" + row["messages"][0]["content"]
        row["images"] = [str(folder / ("large.png" if position in (5, 11) else "small.png"))]
    save_rows(folder / "images.jsonl", rows)


def main(folder, kind="text"):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "vision":
        save_vision_model(folder / "tiny-vl")
        save_image_data(folder)
    elif kind in SHAPES:
        hidden, layers = SHAPES[kind]
        save_text_model(folder / kind, hidden=hidden, layers=layers, vocabulary=2048)
    else:
        save_text_model(folder / "tiny")
        save_text_data(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
