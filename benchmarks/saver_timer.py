"""An ms-swift plugin: the steps take turns without and with the saver SAVER, and their times go to `times.json`."""

import json
import os
import time

import transformers

from swiftguard.runtime.trainers import adapter_for

NAME = os.environ["SAVER"]


class Turns(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.adapter, self.times = adapter_for(trainer, True), []

    def on_step_begin(self, args, state, control, **_):
        is_on = bool(state.global_step % 2)
        self.adapter.apply({NAME: "sdpa" * is_on if NAME == "attention" else is_on})
        self.began = time.process_time()

    def on_step_end(self, args, state, control, **_):
        self.times.append(time.process_time() - self.began)
        with open("times.json", "w") as file:
            json.dump({"without": self.times[2::2], "with": self.times[3::2]}, file)


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    self.add_callback(Turns(self))
    return original(self, *args, **kwargs)


transformers.Trainer.train = train
