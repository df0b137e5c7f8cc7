"""The shape of an encoded row, and cutting one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from .protocol import Row
from .step.pieces import IGNORED

_IDS = ("input_ids", "_ids")  # trl names them chosen_ids and so on


def _as_list(value: Any) -> list[Any]:
    return list(value.tolist() if hasattr(value, "tolist") else value)


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, (str, dict)) and getattr(value, "ndim", None) != 0


def _token_keys(item: Mapping[str, Any]) -> list[str]:
    named = [key for key in item if key.endswith("input_ids")]
    named = named or [key for key in ("prompt_ids", "chosen_ids", "rejected_ids") if key in item]
    return [key for key in named if item[key] is not None and not key.startswith("decoder")]


def is_stream(dataset: Any) -> bool:
    return not hasattr(dataset, "__len__") or "IterableDataset" in str(type(dataset).__mro__)


def is_encoded(item: Any) -> bool:
    return isinstance(item, list) or (isinstance(item, Mapping) and bool(_token_keys(item)))


def _labels_by_masks(item: Mapping[str, Any]) -> list[Any]:
    """TRL makes the labels only as it collates."""
    masks = [_as_list(item[name]) for name in ("completion_mask", "assistant_masks") if _is_sequence(item.get(name))]
    return [0 if all(flags) else IGNORED for flags in zip(*masks)]


def _sequences(item: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """The length, prompt and supervised count of each sequence."""
    keys = _token_keys(item)
    shared_prompt = sum(len(item[key]) for key in keys if key.startswith("prompt_")) if len(keys) > 2 else 0
    found = []
    for key in keys:
        if shared_prompt and key.startswith("prompt_"):
            continue
        ids, labels = _as_list(item[key]), item.get(key.replace("input_ids", "labels")) if "input_ids" in key else None
        nested = bool(ids) and isinstance(ids[0], list)
        labels = _as_list(labels) if _is_sequence(labels) else _labels_by_masks(item)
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


def _images(item: Mapping[str, Any], patch: int) -> list[int]:
    own = {key: value for key, value in item.items() if value is not None and not key.startswith("rejected_")}
    grids = [grid for key in sorted(own) if key.endswith("grid_thw") for grid in _as_list(own[key])]  # videos last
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
    lengths, prompts, supervised = zip(*_sequences(item))
    images = tuple(_images(item, patch))
    return Row(index, max(lengths), min(prompts), max(supervised), len(lengths), images, labels=sum(supervised))


def tokens_in(batch: Mapping[str, Any]) -> int:
    """Of a collated one, padding included. 0 if it has none."""
    return sum(int(batch[key].numel()) for key in _token_keys(batch) if hasattr(batch[key], "numel"))


def cut(item: Any, length: int, keep_head: bool) -> Any:
    """A row with images stays whole: its placeholder tokens cannot be cut."""
    if isinstance(item, list):
        kept: list[Any] = []
        for member in item:
            if length > 1:
                kept.append(cut(member, length, keep_head))
                length -= shape_of(0, kept[-1], 1).length
        return kept
    if not is_encoded(item) or _images(item, 1):
        return item
    shorter = dict(item)
    for key in _token_keys(item):
        prefix, full = key[: -len(next(end for end in _IDS if key.endswith(end)))], len(item[key])
        for name, value in item.items():
            if full > length and name.startswith(prefix) and _is_sequence(value) and len(value) == full:
                shorter[name] = value[:length] if keep_head else value[-length:]
        if full > length and isinstance(shorter.get(prefix + "labels"), list):
            shorter[prefix + "labels"] = [IGNORED, *shorter[prefix + "labels"][1:]]  # nothing predicts the first
        if full > length and isinstance(item.get(prefix + "length"), int):
            shorter[prefix + "length"] = length
    return shorter


def shortened(item: Any, length: int, labels: int) -> Any:
    """Its end, without padding, and with no more labels than that."""
    if not is_encoded(item) or isinstance(item, list):
        return cut(item, length, False)
    if _is_sequence(mask := item.get("attention_mask")) and _as_list(mask)[-1:] == [0]:
        item = cut(item, sum(_as_list(mask)), True)
    item = dict(cut(item, length, False))
    own = item.get("labels")
    if isinstance(own, list) and len(own) == len(item.get("input_ids", ())) and not isinstance(own[0], list):
        start = min([place for place, label in enumerate(own) if label != IGNORED][-labels:], default=0)
        item["labels"] = [IGNORED] * start + own[start:]
    return item
