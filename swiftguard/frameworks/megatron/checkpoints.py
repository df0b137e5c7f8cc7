"""Megatron's own checkpoints."""

from __future__ import annotations

from pathlib import Path

MARKER = "latest_checkpointed_iteration.txt"


def is_complete(path: Path, step: int) -> bool:
    """An asynchronous save writes the marker at once, and the index of the shards only when they are all there."""
    shards = path / f"iter_{step:07d}"
    try:
        files = [shards / ".metadata", *shards.glob("*.distcp")]
        has_shards = len(files) > 1 and all(file.stat().st_size for file in files)
        return has_shards and int(path.joinpath(MARKER).read_text()) == step
    except (OSError, ValueError):
        return False
