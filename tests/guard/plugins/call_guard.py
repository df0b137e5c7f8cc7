"""An ms-swift plugin: its Trainer is given to `swiftguard.guard`, as a script would give it."""

from swift.pipelines.train.sft import SwiftSft

import swiftguard


def guarded(self, trainer, original=SwiftSft.train):
    return original(self, swiftguard.guard(trainer))


SwiftSft.train = guarded
