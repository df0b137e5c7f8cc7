"""An ms-swift plugin: its Trainer is given to `swiftguard.guard`, as a script would give it."""

import logging
import os

from swift.pipelines.train.sft import SwiftSft

import swiftguard


def guarded(self, trainer, original=SwiftSft.train):
    return original(self, swiftguard.guard(trainer, fastest="FASTEST" in os.environ))


logging.getLogger("swiftguard").addHandler(logging.StreamHandler())
logging.getLogger("swiftguard").setLevel(logging.INFO)
SwiftSft.train = guarded
