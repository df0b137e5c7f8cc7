"""An ms-swift plugin for a recipe that runs alone: prints each training batch's tokens, and the savers that it used."""

import json

from swiftguard_runtime.step.run import Stepper


def run_step(self, cuts, plan, call, watch=None, original=Stepper.run_step):
    if watch is not None or self.evaluation:
        return original(self, cuts, plan, call, watch)
    self.savers.used.clear()
    tokens = cuts[0].batch.inputs["input_ids"].numel()
    losses = original(self, cuts, plan, call)
    print("used", json.dumps([tokens, sorted(self.savers.used)]))
    return losses


Stepper.run_step = run_step
