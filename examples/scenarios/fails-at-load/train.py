"""Simulated: stands in for a QLoRA Trainer script whose model grows as it is prepared. Sizes are in MiB."""

import simulated_trainer

simulated_trainer.script(weights=23_000)
