"""A plugin for ms-swift: from step 4 on, all that was free on the card is taken."""

import contextlib

import torch
import transformers


class Filler(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            torch.cuda.empty_cache()
            self.held = []
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    self.held.append(torch.empty(1 << 19, dtype=torch.uint8, device="cuda"))


def train(trainer, *args, original=transformers.Trainer.train, **kwargs):
    trainer.add_callback(Filler)
    return original(trainer, *args, **kwargs)


transformers.Trainer.train = train
