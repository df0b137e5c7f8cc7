"""Shorter copies of rows that their collator still takes: equal rows stay equal, and packs keep their bounds."""

from __future__ import annotations

import copy
import itertools
from typing import Any, Mapping, Sequence

from .shapes import IGNORED, as_list, images_in, is_encoded, is_sequence, shape_of, token_keys

_IDS = ("input_ids", "_ids")  # trl names them chosen_ids and so on
_LENGTHS = (16, 4, 11, 6, 14, 5, 9, 7)  # uneven, since under equal ones any weighting agrees
_MULTIPLE = 8
MOST_TOKENS = 512  # in a shortened batch, unless its rows would then be under four


def cut(item: Any, length: int, keep_head: bool) -> Any:
    """A row with images stays whole: its placeholder tokens cannot be cut."""
    if isinstance(item, list):
        kept: list[Any] = []
        for member in item:
            if length > 1:
                kept.append(cut(member, length, keep_head))
                length -= shape_of(0, kept[-1], 1).length
        return kept
    for key in _cuttable(item):
        places = range(len(item[key]))
        size = _rounded_up(item, key, length)
        item = _only(item, key, places[:size] if keep_head else places[-size:])
    return item


def shortened(rows: Sequence[Any], most_tokens: int = MOST_TOKENS) -> list[Any]:
    """A few tokens of each, up to its last label."""
    encoded = [row for row in rows if isinstance(row, Mapping) and is_encoded(row)]
    shapes = [shape_of(0, row, 1) for row in encoded]
    are_equal = len({shape.length for shape in shapes}) == 1
    have_equal_labels = len({shape.labels for shape in shapes}) == 1
    share = min(1, most_tokens / (len(rows) * max(_LENGTHS)))
    lengths = [max(3 + place % 2, round(length * share)) for place, length in enumerate(_LENGTHS)]
    if are_equal and have_equal_labels and len(rows) > 1:
        lengths = lengths[:1]
    width = max(lengths) if are_equal else 0
    return [_shortened(row, length, width) for row, length in zip(rows, itertools.cycle(lengths))]


def _shortened(item: Any, length: int, width: int) -> Any:
    """With a `width`, it is filled up to that with its own padding, or else with earlier tokens that have no label."""
    if isinstance(item, list) and item and all(map(is_encoded, item)):  # a pack
        return [_shortened(member, length, 0) for member in item[:2]]
    if not token_keys(item):
        return _fewer_words(item, length)
    for key in _cuttable(item):
        mask, labels = (_beside(item, key, name) for name in ("attention_mask", "labels"))
        labels = labels or [0 if own else IGNORED for own in _beside(item, key, "completion_mask")]
        places = range(len(item[key]))
        real = [place for place in places if not mask or mask[place]]
        end = next((place for place in reversed(real) if labels and labels[place] != IGNORED), len(places))
        real = [place for place in real if place <= end]
        chosen = _ends_of_the_last_two(real, _segments(item, key), length)
        taken = set(chosen)
        spare = [*(place for place in places if mask and not mask[place]), *reversed(real), *places]
        fill = list(dict.fromkeys(place for place in spare if place not in taken))
        fill = fill[: max(0, _rounded_up(item, key, width) - len(chosen))]
        item = _only(item, key, sorted(chosen + fill), unlabelled=fill)
    return item


def _rounded_up(item: Any, key: str, length: int) -> int:
    """LLaMA-Factory pads tokens to a multiple, but not their positions, and so counts on rows that are one already."""
    is_aligned = len(item[key]) % _MULTIPLE == 0 and _beside(item, key, "position_ids")
    return length + -length % _MULTIPLE if is_aligned else length


def _ends_of_the_last_two(places: list[int], segments: list[int], length: int) -> list[int]:
    own = [list(group) for _, group in itertools.groupby(places, segments.__getitem__)][-2:]
    return [place for group in own for place in group[-max(3, length // len(own)) :]]


def _fewer_words(value: Any, count: int) -> Any:
    """For a collator that tokenises. A path or a name has too few words to be cut."""
    if isinstance(value, str):
        words = value.split(" ")
        return " ".join(words[:count]) if len(words) > max(_LENGTHS) and "<" not in value else value
    if type(value) is dict:
        return {key: _fewer_words(item, count) for key, item in value.items()}
    if type(value) in (list, tuple) and len(value) <= max(_LENGTHS):
        return type(value)(_fewer_words(item, count) for item in value)
    return value


def _cuttable(item: Any) -> list[str]:
    keys = token_keys(item)
    if not keys or images_in(item, 1) or any(item.get(name) for name in ("images", "videos", "audios")):
        return []
    return [key for key in keys if len(item[key]) and not is_sequence(item[key][0])]


def _prefix(key: str) -> str:
    return key[: -len(next(end for end in _IDS if key.endswith(end)))]


def _beside(item: Mapping[str, Any], key: str, name: str) -> list[Any]:
    """What the row has under that name for each of these tokens."""
    value = item.get(_prefix(key) + name)
    return as_list(value) if is_sequence(value) and len(value) == len(item[key]) else []  # type: ignore[arg-type]


def _segments(item: Mapping[str, Any], key: str) -> list[int]:
    """For each token, the number of its sequence in the pack."""
    if is_sequence(item.get("seq_lengths")):
        numbers = [number for number, length in enumerate(as_list(item["seq_lengths"])) for _ in range(length)]
        return numbers if len(numbers) == len(item[key]) else [0] * len(item[key])
    positions = _beside(item, key, "position_ids")
    return list(itertools.accumulate(int(position == 0) for position in positions)) or [0] * len(item[key])


def _only(item: Any, key: str, places: Sequence[int], unlabelled: Sequence[int] = ()) -> Any:
    """The row with only these of its tokens."""
    full = len(item[key])
    if len(places) == full and not unlabelled:
        return item
    prefix = _prefix(key)
    segments = _segments(item, key)
    sizes = [len(list(group)) for _, group in itertools.groupby(places, segments.__getitem__)]
    shorter = copy.copy(item) if isinstance(item, dict) else dict(item)
    for name, value in item.items():
        if name.startswith(prefix) and is_sequence(value) and len(value) == full and name != "seq_lengths":
            shorter[name] = (
                [value[place] for place in places] if isinstance(value, (list, tuple)) else value[list(places)]
            )
    if labels := _beside(item, key, "labels"):
        starts = itertools.accumulate([0, *sizes[:-1]])  # nothing predicts a sequence's first token
        ignored = {places[start] for start in starts if labels[0] == IGNORED}.union(unlabelled)
        for position in (position for position, place in enumerate(places) if place in ignored):
            shorter[prefix + "labels"][position] = IGNORED
    if _beside(item, key, "position_ids"):
        for position, number in enumerate(number for size in sizes for number in range(size)):
            shorter[prefix + "position_ids"][position] = number
    if isinstance(item.get(prefix + "length"), int):
        shorter[prefix + "length"] = len(places)
    if is_sequence(item.get("seq_lengths")):
        shorter["seq_lengths"] = sizes
    if isinstance(bounds := item.get("packing_params"), dict):  # LLaMA-Factory's
        real = sum(map(bool, _beside(shorter, key, "attention_mask")))
        ends = [end for end in itertools.accumulate([0, *sizes]) if end <= real]
        shorter["packing_params"] = {**bounds, "sequence_boundaries": sorted({*ends, len(places)})}
    return shorter
