"""Qwen2-VL-2B with no weights, from the tiny vision model. Run: python hollow_vision.py TINY FOLDER"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

sys.path.append(str(Path(__file__).resolve().parents[1]))
from swiftguard.runtime.attach.hollow import write_weights

TEXT = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}

folder = shutil.copytree(sys.argv[1], Path(sys.argv[2]), ignore=shutil.ignore_patterns("*.safetensors"))
config = Qwen2VLConfig(text_config=TEXT, vision_config={"hidden_size": 1536}, tie_word_embeddings=True)
config.architectures = ["Qwen2VLForConditionalGeneration"]
config.save_pretrained(folder)
with torch.device("meta"):
    write_weights(Qwen2VLForConditionalGeneration(config), torch.bfloat16, folder)
