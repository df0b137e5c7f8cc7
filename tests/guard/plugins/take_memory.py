"""Imported by a trainer: memory is taken away for a while, as a neighbour would take it.

TAKE lists when, as `step:phase` (forward, backward or eval), on the rank TAKE_RANK. Each time it comes back after
TAKE_STEPS steps. All that is free is taken, but for TAKE_ALL_BUT_MIB on the CPU and two pages on a card.
`memory.jsonl` gets what the process holds at the end of each step.
"""

import ctypes
import json
import os
import resource
import threading

import psutil
import torch
import transformers.trainer

LEFT = int(os.environ.get("TAKE_ALL_BUT_MIB", "16")) << 20
STEPS = int(os.environ.get("TAKE_STEPS", "1"))
IS_MINE = os.environ.get("RANK", "0") == os.environ.get("TAKE_RANK", "0")
TIMES = {(int(step), phase) for step, phase in (time.split(":") for time in os.environ["TAKE"].split())}
LIMIT = resource.getrlimit(resource.RLIMIT_DATA)


# A step that is redone has a script's own state put back. A neighbour is none of that, so it is kept out of reach.
NOW = threading.Event()
NOW.until = None


class HeapInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def on_the_heap():
    """In use. What malloc keeps free jumps by tens of MiB."""
    found = ctypes.CFUNCTYPE(HeapInfo)(("mallinfo2", ctypes.CDLL(None)))()
    return found.uordblks + found.hblkhd


class Neighbour(transformers.TrainerCallback):
    step = None

    def take(self, phase):
        if IS_MINE and (self.step, phase) in TIMES and NOW.until is None:
            NOW.until = self.step + STEPS - (phase != "eval")
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
                NOW.held = torch.empty(torch.cuda.mem_get_info()[0] - (44 << 20), dtype=torch.uint8, device="cuda")
            else:
                resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + LEFT, LIMIT[1]))

    def give_back(self):
        if torch.cuda.is_initialized():
            del NOW.held
            torch.cuda.empty_cache()
        else:
            resource.setrlimit(resource.RLIMIT_DATA, LIMIT)

    def on_train_begin(self, args, state, control, model, **_):
        def backward(loss, *args, original=torch.Tensor.backward, **kwargs):
            self.take("backward")
            return original(loss, *args, **kwargs)

        head = model.get_output_embeddings()
        head.register_forward_pre_hook(lambda module, _: self.take("forward" if module.training else "eval"))
        torch.Tensor.backward = backward

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step + 1

    def on_step_end(self, args, state, control, **_):
        if NOW.until is not None and self.step >= NOW.until:
            NOW.until = None
            self.give_back()
        if IS_MINE:
            held = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else on_the_heap()
            with open("memory.jsonl", "a") as file:
                print(json.dumps(held), file=file)


def with_a_neighbour(self, *args, original=transformers.trainer.Trainer.train, **kwargs):
    self.add_callback(Neighbour)
    return original(self, *args, **kwargs)


transformers.trainer.Trainer.train = with_a_neighbour
