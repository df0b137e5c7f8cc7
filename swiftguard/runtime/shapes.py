"""The shape of an encoded row or batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from .shared.protocol import Row

IGNORED = -100  # as a label


def as_list(value: Any) -> list[Any]:
    return list(value.tolist() if hasattr(value, "tolist") else value)


def is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, (str, dict)) and getattr(value, "ndim", None) != 0


def token_keys(item: Any) -> list[str]:
    if not isinstance(item, Mapping):
        return []
    named = [key for key in item if key.endswith("input_ids")]
    named = named or [key for key in ("prompt_ids", "chosen_ids", "rejected_ids") if key in item]
    return [key for key in named if item[key] is not None and not key.startswith("decoder")]


def is_stream(dataset: Any) -> bool:
    return not hasattr(dataset, "__len__") or "IterableDataset" in str(type(dataset).__mro__)


def is_encoded(item: Any) -> bool:
    return isinstance(item, list) or bool(token_keys(item))


def _labels_by_masks(item: Mapping[str, Any]) -> list[Any]:
    """TRL makes the labels only as it collates."""
    masks = [as_list(item[name]) for name in ("completion_mask", "assistant_masks") if is_sequence(item.get(name))]
    return [0 if all(flags) else IGNORED for flags in zip(*masks)]


def _sequences(item: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """The length, prompt and supervised count of each sequence."""
    keys = token_keys(item)
    shared_prompt = sum(len(item[key]) for key in keys if key.startswith("prompt_")) if len(keys) > 2 else 0
    found = []
    for key in keys:
        if shared_prompt and key.startswith("prompt_"):
            continue
        ids, labels = as_list(item[key]), item.get(key.replace("input_ids", "labels")) if "input_ids" in key else None
        nested = bool(ids) and isinstance(ids[0], list)
        labels = as_list(labels) if is_sequence(labels) else _labels_by_masks(item)
        for position, sequence in enumerate(ids if nested else [ids]):
            own = labels[position] if nested and len(labels) == len(ids) else labels
            length = shared_prompt + len(sequence)
            if isinstance(own, list) and len(own) == len(sequence):
                prompt = next((n for n, label in enumerate(own) if label != IGNORED), 0)
                found.append((length, prompt, len(own) - own.count(IGNORED)))
            elif shared_prompt:
                found.append((length, shared_prompt, len(sequence)))
            else:  # a class label, or the target of an encoder-decoder
                found.append((length + (len(own) if isinstance(own, list) and len(own) > 1 else 0), 0, length))
    return found or [(1, 0, 0)]


def images_in(item: Mapping[str, Any], patch: int) -> list[int]:
    own = {key: value for key, value in item.items() if value is not None and not key.startswith("rejected_")}
    grids = [grid for key in sorted(own) if key.endswith("grid_thw") for grid in as_list(own[key])]  # videos last
    if grids:
        return [height * width * patch * patch for frames, height, width in grids for _ in range(frames)]
    tensors = [value for key, value in own.items() if "pixel_values" in key]
    tensors = [part for value in tensors for part in (value if isinstance(value, list) else [value])]
    return [int(tensor.numel()) // 3 for tensor in tensors if hasattr(tensor, "numel")]


def shape_of(index: int, item: Any, patch: int) -> Row:
    if isinstance(item, list):  # a pack
        members = [shape_of(index, member, patch) for member in item]
        return replace(
            members[0],
            length=sum(member.length for member in members),
            supervised=sum(member.supervised for member in members),
            labels=sum(member.labels for member in members),
            images=tuple(area for member in members for area in member.images),
        )
    item = item if isinstance(item, Mapping) else {}
    lengths, prompts, supervised = zip(*_sequences(item))
    images = tuple(images_in(item, patch))
    return Row(index, max(lengths), min(prompts), max(supervised), len(lengths), images, labels=sum(supervised))


def tokens_in(batch: Mapping[str, Any]) -> int:
    """Of a collated one, padding included. 0 if it has none."""
    return sum(int(batch[key].numel()) for key in token_keys(batch) if hasattr(batch[key], "numel"))


def real_tokens_in(batch: Mapping[str, Any]) -> Any:
    """Of a collated one, without its padding. It may be a tensor, so that nothing waits for the device."""
    total = 0
    for key in (key for key in token_keys(batch) if hasattr(batch[key], "numel")):
        mask = batch.get(key.replace("input_ids", "attention_mask")) if "input_ids" in key else None
        total += mask.count_nonzero() if getattr(mask, "shape", None) == batch[key].shape else batch[key].numel()  # type: ignore[union-attr]
    return total


def width_of(batch: Mapping[str, Any]) -> int:
    """Of a collated one. 1 if it has no tokens."""
    return max((int(batch[key].shape[-1]) for key in token_keys(batch) if hasattr(batch[key], "shape")), default=1)
