"""An ms-swift plugin: the steps take turns without and with the saver SAVER, and their times go to `times.json`."""

import json
import os
import time

import transformers

from swiftguard.runtime.patches import wrap
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.step.batches import Batch
from swiftguard.runtime.step.pieces import Cut
from swiftguard.runtime.step.run import Stepper
from swiftguard.runtime.trainers import adapter_for

PLANS = Plan(), Plan().with_switches({os.environ["SAVER"]: "sdpa"})


class Turns(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer
        self.times = []

    def on_train_begin(self, args, state, control, **_):
        stepper = Stepper(adapter_for(self.trainer))

        def step(original, model, inputs, *args):
            cut = Cut.whole(Batch(inputs, 0, stepper.reach))
            return stepper.run_step([cut], PLANS[state.global_step % 2], lambda own: original(model, own, *args))[0]

        wrap(self.trainer, "training_step", step)

    def on_step_begin(self, args, state, control, **_):
        self.began = time.process_time()

    def on_step_end(self, args, state, control, **_):
        self.times.append(time.process_time() - self.began)
        with open("times.json", "w") as file:
            json.dump({"without": self.times[2::2], "with": self.times[3::2]}, file)


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    self._was_built_to_checkpoint = self.args.gradient_checkpointing
    self.add_callback(Turns(self))
    return original(self, *args, **kwargs)


transformers.Trainer.train = train
