"""GKD's loss in slices. The trainer's own function gets the student's and the teacher's logits a slice at a time."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch

from ..shapes import IGNORED
from .logits import LazyLogits


def of_swift(original: Callable[..., Any], student: Any, teacher: Any, labels: Any) -> Any:
    """For `_compute_jsd_loss`. None where it must run as typed."""

    def mean(ours: Any, theirs: Any, labelled: Any) -> Any:
        return original(ours, dataclasses.replace(teacher, full_logits=theirs, labels=labelled), labelled)

    masks = (own.roll(-1, 1) != IGNORED for own in (labels, teacher.labels))
    return _mean_of(mean, student, teacher.full_logits, *masks)


def of_swift3(original: Callable[..., Any], student_logits: Any, teacher_logits: Any, **options: Any) -> Any:
    """For its `generalized_jsd_loss`, which gets only the labelled positions. None where it must run as typed."""
    if "labels" in options:
        return None

    def mean(ours: Any, theirs: Any, _: Any) -> Any:
        return original(ours, theirs, **options)

    everywhere = torch.ones(student_logits.shape[:-1], dtype=torch.bool, device="cpu")
    return _mean_of(mean, student_logits, teacher_logits, everywhere, everywhere)


def of_trl(original: Callable[..., Any], student_logits: Any, teacher_logits: Any, labels: Any, **options: Any) -> Any:
    """For `generalized_jsd_loss`. None where it must run as typed."""
    count = options.pop("num_items_in_batch", None)
    if "reduction" in options:
        return None

    def mean(ours: Any, theirs: Any, labelled: Any) -> Any:
        return original(ours, theirs, labelled, **options)

    mask = labels != IGNORED
    loss = _mean_of(mean, student_logits, teacher_logits, mask, mask)
    return loss if loss is None or count is None else loss * (mask.sum() / count).to(loss.device)


def _mean_of(mean: Callable[..., Any], student: Any, teacher: Any, mask: Any, teachers_mask: Any) -> Any:
    if not all(isinstance(own, LazyLogits) and own.real is None for own in (student, teacher)):
        return None
    student = student[mask]
    teacher = teacher[teachers_mask]
    if not 0 < len(student) == len(teacher):
        return None

    def of_a_slice(ours: Any, theirs: Any) -> Any:
        return mean(ours[None], theirs[None], torch.zeros((1, len(ours)), dtype=torch.long, device=ours.device))

    return student.mean_with(teacher, of_a_slice)
