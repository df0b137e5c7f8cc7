"""python in_process.py MODULE [CASE ...]: each case of that module trains alone, and under the guard in little memory.

A case is a function that returns a Trainer and the keywords of `run`, and perhaps its own way to `guard` it. Each run
is a fork, so that the imports are paid for once, and leaves result.json in CASE/alone or CASE/guarded. The guard's
events are in the latter too.
"""

import contextlib
import importlib
import os
import resource
import sys
import traceback
from pathlib import Path

import common
import psutil
import torch

from swiftguard.runtime.attach import start
from swiftguard.runtime.attach.hooks import Attachment
from swiftguard.runtime.shared.protocol import Guard, Hooks

SWITCHES = ({"chunked_loss": True}, {"checkpointing": True}, {"tiled_mlp": True})


def attach(trainer):
    start._wait_to_be_ended = sys.exit  # as the supervisor would end it
    Attachment(Hooks(channel=os.getcwd())).guard(trainer, Guard(True, True, SWITCHES, "saved"))


def run(trainer, is_guarded, room_mib=1500, mib=1.0, grows_at=common.Case.grows_at, **options):
    if is_guarded and room_mib:
        limit = psutil.Process().memory_info().data + (room_mib << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    common.train(trainer, common.Case(mib=mib, grows_at=grows_at), **options)


def in_a_fork(case, folder, is_guarded):
    folder.mkdir(parents=True)
    if os.fork():
        os.wait()
        return
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    try:
        trainer, options = case()
        guard = options.pop("guard", attach)
        if is_guarded:
            guard(trainer)
        run(trainer, is_guarded, **options)
    except BaseException:
        traceback.print_exc()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.kill()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    module = importlib.import_module(sys.argv[1])
    for name in sys.argv[2:] or module.CASES:
        for side in ("alone", "guarded"):
            in_a_fork(module.CASES[name], Path(name, side).absolute(), side == "guarded")
