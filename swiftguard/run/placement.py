"""Moving a training command onto the devices that were reserved for it, whatever it says about devices and ranks."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from swiftguard import frameworks
from swiftguard.core import Command, UserError
from swiftguard.frameworks.command.invocation import DEVICE_VARIABLES, choosing_the_cpu
from swiftguard.run.request import Placement
from swiftguard.store.files import write_side_files

DEVICES, _DEVICE_ORDER = OWNED = DEVICE_VARIABLES


class Placed(NamedTuple):
    command: Command
    environ: dict[str, str]
    left_out: tuple[str, ...]  # what the command asks for, and these devices cannot do


def placed(command: Command, environ: Mapping[str, str], placement: Placement) -> Placed:
    """A shell script stays as it is: its training command comes here in its turn."""
    # What a script has exported counts as typed, since only what is typed can be taken away.
    typed = {name: environ[name] for name in choosing_the_cpu(environ)}
    if environ.get(DEVICES, placement.devices) != placement.devices:
        typed[DEVICES] = environ[DEVICES]
    command = replace(command, env={**typed, **command.env})
    inherited = {name: value for name, value in environ.items() if name not in (*OWNED, *typed)}
    # Read apart from this node's devices, so that the command's own effective batch is the same on every target.
    training = frameworks.read(command, inherited, None)
    if training is None:
        command = replace(command, env={name: value for name, value in command.env.items() if name not in OWNED})
    else:
        command = training.retarget(
            gpus=placement.gpus,
            port=free_ports(1)[0],
            meeting=placement.meeting,
            effective_batch=placement.effective_batch,
            side_dir=Path(placement.side_dir),
        )
        write_side_files(command.files, 0o600)
        moved = placement.meeting and frameworks.read(command, inherited, None, training.job.versions)
        if moved and moved.job.meeting != placement.meeting:
            raise UserError("its launcher cannot be moved onto several nodes. Start it with torchrun or accelerate.")
    devices = {DEVICES: placement.devices, _DEVICE_ORDER: "PCI_BUS_ID"}  # Ray counts as NVML does
    return Placed(command, inherited | devices, training.left_out_on(placement.gpus) if training else ())


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
