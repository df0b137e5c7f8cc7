"""Emulated NVIDIA cards, on which the CUDA build of torch runs with no GPU. See README.md."""

from tests.emulator.cards import Card, Emulator

__all__ = ["Card", "Emulator"]
