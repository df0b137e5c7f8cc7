"""An ms-swift plugin for a recipe that runs alone: prints each batch's largest piece in tokens, and its savers."""

import json

from swiftguard_runtime.step.run import Stepper


def run_step(self, cuts, plan, call, watch=None, original=Stepper.run_step):
    if watch is not None or self.evaluation:
        return original(self, cuts, plan, call, watch)
    self.savers.used.clear()
    tokens = max(piece.inputs["input_ids"].numel() for piece in cuts[0].pieces)
    losses = original(self, cuts, plan, call)
    print("used", json.dumps([tokens, sorted(self.savers.used)]))
    return losses


Stepper.run_step = run_step
