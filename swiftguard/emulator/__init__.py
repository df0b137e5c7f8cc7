"""Emulated NVIDIA cards, on which the CUDA build of torch runs with no GPU. See tests/emulator/README.md."""

from swiftguard.emulator.cards import Card, Emulator

__all__ = ["Card", "Emulator"]
