"""What differs between trainers. Only these modules use a trainer's private names."""

from __future__ import annotations

from typing import Any

from .hf import TrainerAdapter
from .ms_swift import SwiftAdapter


def adapter_for(trainer: Any) -> TrainerAdapter:
    """By the trainer's class and not by the command, since a script may build one of ms-swift's trainers."""
    is_ms_swift = any(base.__module__.startswith("swift.") for base in type(trainer).__mro__)
    return (SwiftAdapter if is_ms_swift else TrainerAdapter)(trainer)
