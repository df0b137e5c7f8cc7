"""What goes into a guarded command, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from swiftguard.core import Meeting, Policy, Verdict


@dataclass(frozen=True)
class Placement:
    """Where a command is to run, in place of where it says."""

    devices: str  # as CUDA_VISIBLE_DEVICES
    gpus: int
    effective_batch: int | None  # None: the command's own
    side_dir: str  # for the copies of its config files
    meeting: Meeting | None = None  # if these are the devices of one node among several


@dataclass(frozen=True)
class Typed:
    """How the user started swiftguard."""

    line: str = ""  # its arguments as a shell reads them, with no secret and no --max-data-loss
    omitted_secrets: tuple[str, ...] = ()
    is_at_a_terminal: bool = False


@dataclass(frozen=True)
class Request:
    policy: Policy = field(default_factory=Policy)
    state_dir: str = ".swiftguard"
    recipe: str | None = None  # where the recipe goes; by default in the run's own folder
    remembers: bool = True  # a recipe from an earlier run of the same command may be used
    resumes: bool = False  # it goes on from the last run of the same command, however that has ended
    timeout: float | None = None  # seconds
    keeps_output: bool = False  # the output of a trial that fails by itself stays in its log, and is not shown
    verbose: bool = False
    placement: Placement | None = None
    peer_port: int | None = None  # on which the supervisors of several nodes meet
    peer_wait: float | None = None  # seconds
    typed: Typed = Typed()
    lowered: tuple[str, ...] = ()  # the data knobs that a replayed recipe has lowered in its command


@dataclass(frozen=True)
class Result:
    exit_code: int
    verdict: Verdict | None = None  # None for a command that was not searched, or was interrupted
    folder: str | None = None  # of the run: its journal and logs
    recipe: Mapping[str, Any] | None = None
    edits: Mapping[str, str] = field(default_factory=dict)  # for each flag and variable that changed, its new text
    error: str | None = None  # why the training command of a shell script was refused
    left_out: tuple[str, ...] = ()  # of the command, since its placement has no GPU


class TimedOut(Exception):
    """The request's time is up. Nothing of the launch is left."""
