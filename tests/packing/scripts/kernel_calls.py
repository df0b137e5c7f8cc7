"""For `--external_plugins`: the rows of each call of the kernel, by the runtime that a recipe carries."""

import importlib
import json

from swiftguard.runtime import COPY
from swiftguard.runtime.patches import wrap


def noted(usual, tensors, mask, scale):
    with open("kernels.jsonl", "a") as file:
        print(json.dumps(mask.lengths), file=file)
    return usual(tensors, mask, scale)


wrap(importlib.import_module(f"{COPY}.step.attention"), "_at_once", noted)
