"""A stand-in in plain torch for Liger 0.8.7, whose Triton kernels need a real card.

It takes the same arguments, and overwrites the same tensors behind autograd's back. It shows nothing of Liger's speed.
"""

import collections

__version__ = "0"  # too old for transformers and TRL to import more of it
calls = collections.Counter()
fault = None  # "forward", "backward" or "wrong"


def note(kernel, direction):
    if direction == fault:
        raise RuntimeError("the kernel does not compile")
    calls[kernel] += 1
