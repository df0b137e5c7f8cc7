"""An ms-swift plugin: prints each training batch's tokens, and the savers that it used."""

import json

import transformers.trainer


def step(self, model, inputs, *args, original=transformers.trainer.Trainer.training_step, **kwargs):
    self.memory_savers.used.clear()
    tokens, loss = inputs["input_ids"].numel(), original(self, model, inputs, *args, **kwargs)
    print("used", json.dumps([tokens, sorted(self.memory_savers.used)]))
    return loss


transformers.trainer.Trainer.training_step = step
