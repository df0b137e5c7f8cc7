"""Cases for in_process.py that call `swiftguard.guard` themselves, as a notebook would."""

import random

import common
import kinds
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import Trainer

import swiftguard

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def late_rows():
    """Only the third step is heavy."""
    draw = random.Random(0)
    return [common.row(150 if place == 20 else draw.randint(10, 20), draw) for place in range(32)]


def plain_trainer(**more):
    args = kinds.arguments(train_sampling_strategy="sequential", **more)
    return Trainer(kinds.llama(), args, common.collate, late_rows(), late_rows())


@case
def late_oom():
    return plain_trainer(), {"guard": swiftguard.guard}


@case
def fits():
    return plain_trainer(eval_strategy="epoch"), {"guard": swiftguard.guard, "room_mib": 0}


@case
def images_held():
    """The most whose memory is taken when a batch is collated."""
    storages = []
    counts = []

    class Rows(list):
        def __getitem__(self, place):
            return super().__getitem__(place) | {"pixel_values": noted(torch.full((1, 1 << 21), place / 1))}

    def noted(images):
        storages.append(StorageWeakRef(images.untyped_storage()))
        return images

    def collate(rows):
        counts.append(sum(not own.expired() for own in storages))
        return common.collate(rows) | {"pixel_values": noted(torch.cat([own["pixel_values"] for own in rows]))}

    trainer = plain_trainer()
    trainer.train_dataset = Rows(late_rows())
    trainer.data_collator = collate
    vars(trainer.args).update(per_device_train_batch_size=1, gradient_accumulation_steps=8, remove_unused_columns=False)
    trainer._train_batch_size = 1
    return trainer, {"guard": swiftguard.guard, "room_mib": 0, "more": lambda: {"held": {"end": max(counts[-8:])}}}


@case
def guarded_twice():
    return plain_trainer(), {"guard": lambda trainer: swiftguard.guard(swiftguard.guard(trainer))}


@case
def batch_is_kept():
    return plain_trainer(), {"guard": lambda trainer: swiftguard.guard(trainer, keep="batch_size")}


@case
def term_from_step_5():
    trainer, options = kinds.CASES["term_from_step_5"]()
    return trainer, options | {"guard": swiftguard.guard}


@case
def evaluation_alone():
    trainer, options = kinds.CASES["an_evaluation_after_the_training"]()
    return trainer, options | {"guard": swiftguard.guard}


@case
def evaluation_after_a_failed_training():
    def evaluate():
        trainer.is_in_train = True  # as a `train` that raised leaves it
        trainer.evaluate()

    trainer, _ = kinds.CASES["an_evaluation_after_the_training"]()
    return trainer, {"guard": swiftguard.guard, "afterwards": evaluate}


@case
def another_trainer_is_guarded():
    return plain_trainer(), {"guard": lambda _: swiftguard.guard(plain_trainer())}


@case
def nothing_fits():
    return plain_trainer(), {"guard": lambda trainer: swiftguard.guard(trainer, keep=["batch_size", "checkpointing"])}


@case
def the_disk_is_full():
    def save_half(*_):
        torch.save({}, "out/rescued/checkpoint-2/optimizer.pt")
        raise OSError("No space left on device")

    trainer, options = nothing_fits()
    trainer._save_optimizer_and_scheduler = save_half
    return trainer, options


@case
def compiled():
    trainer = plain_trainer()
    trainer.model._orig_mod = None
    return trainer, {"guard": swiftguard.guard, "room_mib": 0}


@case
def state_that_cannot_be_put_back():
    trainer, options = kinds.state_that_cannot_be_put_back()
    return trainer, options | {"guard": swiftguard.guard}
