"""An ms-swift plugin: its Trainer is given to `swiftguard.guard`, as a script would give it."""

import transformers.trainer

import swiftguard


def guarded(self, *args, original=transformers.trainer.Trainer.train, **kwargs):
    return original(swiftguard.guard(self), *args, **kwargs)


transformers.trainer.Trainer.train = guarded
