"""Makes a trainer start and end sooner, by keeping the garbage collector away from the imported libraries.

startup.pth runs this in the trainers' environments, for tests only: the benchmarks time the trainers as they are.
Once Trainer is imported the collector is back on its usual schedule, so tensors are freed when they otherwise would be.
"""

import atexit
import gc
import os
import sys
import time

USUAL = gc.get_threshold()


def set_aside_what_was_imported(phase, _):
    if phase == "stop":
        gc.freeze()
        if hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
            gc.set_threshold(*USUAL)
            gc.callbacks.remove(set_aside_what_was_imported)


gc.set_threshold(10_000)
gc.callbacks.append(set_aside_what_was_imported)
atexit.register(gc.freeze)
if "LOCAL_RANK" in os.environ:  # a thread of gloo that frees its last tensor while Python ends aborts the rank
    atexit.register(time.sleep, 0.2)
