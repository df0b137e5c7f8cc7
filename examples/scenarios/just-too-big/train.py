"""Simulated: stands in for a Trainer script that tunes a 7B model with LoRA and its embeddings. Sizes are in MiB."""

import simulated_trainer

simulated_trainer.script(weights=22_000, gradients=2_000, optimizer=6_000, row=9_000)
