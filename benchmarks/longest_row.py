"""An ms-swift plugin: in the place of training, it bisects the longest end of the first row that a step survives."""

import gc
import json

import torch
import transformers

RESOLUTION = 64


class Bisection(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def survives(self, row, length):
        trainer = self.trainer
        cut = {
            name: value[-length:] if isinstance(value, list) and len(value) > 2 else value
            for name, value in row.items()
        }
        cut |= {name: [-100, *cut[name][1:]] for name in cut if name.endswith("labels")}  # nothing predicts the first
        try:
            for _ in range(2):  # the second meets the optimizer's state
                batches, count = trainer.get_batch_samples(iter([trainer.data_collator([cut])]), 1, trainer.args.device)
                trainer.training_step(trainer.model, batches[0], count)
                trainer.optimizer.step()
                trainer.model.zero_grad()
        except torch.OutOfMemoryError:
            return False
        return True

    def on_train_begin(self, args, state, control, **_):
        row, self.trainer.current_gradient_accumulation_steps = self.trainer.train_dataset[0], 1
        fits, fails = 0, max(len(value) for name, value in row.items() if name.endswith("input_ids"))
        while fails - fits > RESOLUTION:
            middle = (fits + fails) // 2
            fits, fails = (middle, fails) if self.survives(row, middle) else (fits, middle)
            gc.collect()
            torch.cuda.empty_cache()
        with open("longest.json", "w") as file:
            json.dump(fits, file)
        raise SystemExit(0)


def train(self, *args, original=transformers.Trainer.train, **kwargs):
    self.add_callback(Bisection(self))
    return original(self, *args, **kwargs)


transformers.Trainer.train = train
