"""From a command to its sizes: what cannot be sized is refused, and the rest is put on emulated cards."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from swiftguard import frameworks
from swiftguard.core import MIB, Command, Job, Policy, UserError
from swiftguard.emulator import Card, Emulator, build
from swiftguard.frameworks import TrainingCommand
from swiftguard.frameworks.command.installation import parse_version
from swiftguard.report import sizes
from swiftguard.report.console import Console
from swiftguard.report.narration import Narrator
from swiftguard.run.executor import ProcessExecutor
from swiftguard.run.launch import Supervision
from swiftguard.run.progress import ProgressKeeper
from swiftguard.run.team import Team
from swiftguard.size.measuring import Measurer
from swiftguard.store.runs import RunFolder
from swiftguard.store.secrets import Secrets
from swiftguard.supervise import Machine, Signals
from swiftguard.supervise.scratch import temporary_folder

_CARD = Card(sizes.LARGEST // MIB)
_MOST_CARDS = 8
_DEVICES = "CUDA_VISIBLE_DEVICES"
_OLDEST_TORCH = (2, 7, 0)  # earlier wheels have another C++ ABI
_TRIED_TORCH = (2, 14)


def measure(command: Command, environ: Mapping[str, str], signals: Signals, console: Console) -> dict[str, Any]:
    """The answer as JSON."""
    # An inherited selection that hides every card describes this machine, and not the one that is to be rented.
    environ = {name: value for name, value in environ.items() if name != _DEVICES or value not in ("", "-1")}
    training = frameworks.read(command, environ, None)
    if training is None:
        raise UserError(
            f"{command.argv[0]} is not a training command that swiftguard knows, so there is nothing to size."
        )
    cards = _cards_for(training.job)
    training = frameworks.read(command, environ, cards, training.job.versions) or training
    if reason := _why_not(training, cards):
        raise UserError(f"this command cannot be sized: {reason}.")
    job = replace(training.job, on_cuda=True)
    warnings = [*job.warnings, *_doubts(training)]
    with temporary_folder() as folder, closing(ProgressKeeper(folder)) as progress:
        emulator = Emulator(folder / "cards", *[_CARD] * cards)
        environ = _on_the_cards(emulator, training, environ, console)
        policy = Policy(train=False)
        narrator = Narrator(console, job, policy)
        secrets = Secrets(command, environ)
        shared = Supervision(environ, signals, secrets, RunFolder(folder), inf, narrator, Team(), progress)
        machine = Machine(job.env)
        executor = ProcessExecutor(machine, None, shared)
        found = Measurer(training, job, executor, shared.folder, machine.gpus(None)).measure()
    return sizes.as_json(found, _CARD.driver_share, [*map(console.hide, warnings)])


def _cards_for(job: Job) -> int:
    numbers = [int(word) for word in job.env.get(_DEVICES, "").split(",") if word.strip().isdecimal()]
    return max(numbers) + 1 if numbers else job.world_size


def _why_not(training: TrainingCommand, cards: int) -> str | None:
    job, features = training.job, training.features
    if job.on_cpu:
        return "it asks for the CPU. Type it as it would run on the cards"
    if job.nodes > 1 or job.started_outside or cards > _MOST_CARDS:
        return f"only one node of up to {_MOST_CARDS} cards is emulated. Type it for one such node"
    if "-" in job.env.get(_DEVICES, ""):
        return f"{_DEVICES} names cards of a real machine. Give it numbers"
    if reason := job.unsearchable or job.unrehearsable:
        return f"{reason}. Try it on a real card, with `swiftguard search`"
    if features & {"fused_loss", "compiled"}:
        return "Liger and torch.compile need Triton, which is not emulated. Leave them out, for an upper bound"
    if "stored_quantised" in features:
        return "the layout of weights that are stored quantised is not known. Size the 16-bit model"
    if (parse_version(job.versions.get("torch")) or _OLDEST_TORCH) < _OLDEST_TORCH:
        return f"torch {job.versions['torch']} cannot run on the emulated card. Install 2.7 or later"
    return None


def _doubts(training: TrainingCommand) -> list[str]:
    doubts = []
    torch = parse_version(training.job.versions.get("torch"))
    if torch and torch[:2] != _TRIED_TORCH:
        doubts.append("the emulated card has been compared with real ones only under torch 2.14")
    if "experts" in training.features:
        doubts.append("with no weights, tokens are not spread over the experts as they would be")
    if training.job.world_size > 1:
        doubts.append("NCCL's own buffers are not counted")
    return doubts


def _on_the_cards(
    emulator: Emulator, training: TrainingCommand, environ: Mapping[str, str], console: Console
) -> dict[str, str]:
    """The trainer's variables. From here on, this process too sees the emulated cards in place of any real ones."""
    python = training.interpreter
    if python is None:
        raise UserError("the trainer's Python was not found. Activate its environment.")
    torch = build.find_torch(python)
    if not build.is_built(torch):
        console.say("compiling the emulated card, once for this version of torch")
    selection = {name: value for name, value in environ.items() if name == _DEVICES}
    variables = emulator.with_cuda(dict(environ), torch, shapes=True) | selection
    os.environ["EMULATED_GPU"] = variables["EMULATED_GPU"]
    ctypes.CDLL(str(Path(build.nvml(), "libnvidia-ml.so.1")))
    return variables
