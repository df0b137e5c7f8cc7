"""Writes ./teacher: the tiny model, with noise on its weights."""

import shutil

import torch
from safetensors.torch import load_file, save_file

shutil.copytree("tiny", "teacher", dirs_exist_ok=True)
torch.manual_seed(1)
weights = {name: w + 0.05 * torch.randn_like(w) for name, w in load_file("tiny/model.safetensors").items()}
save_file(weights, "teacher/model.safetensors", {"format": "pt"})
