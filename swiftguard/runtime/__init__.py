"""The part of swiftguard that runs in the trainer's interpreter: under a supervisor, or as a copy beside a recipe.

It needs Python 3.8, uses the standard library and what the trainer has loaded, and imports nothing from swiftguard.
The supervisor says what to install in the variable SWIFTGUARD_HOOKS, as JSON.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attach.hooks import Attachment

HOOKS_VARIABLE = "SWIFTGUARD_HOOKS"
PLAN_FILE = "plan.json"
COPY = "swiftguard_runtime"  # the name of this package beside a recipe's plan
_PROBE = "_swiftguard_probe"  # the name under which `boot` loads this package

_attachment: Attachment | None = None


def activate() -> None:
    global _attachment
    from .protocol import Hooks, read

    envelope = read(os.environ[HOOKS_VARIABLE])
    if envelope is None or not isinstance(hooks := envelope.message, Hooks):
        return
    if hooks.takeover:
        from .attach.takeover import take_over_if_training

        take_over_if_training(hooks.takeover)
    if hooks.gpu_limit:
        from .plan.gpu_limit import enforce

        enforce(hooks.gpu_limit, hooks.gpus)
    if hooks.tokenised_index:
        from .attach.tokenised import share

        share(hooks.tokenised_index)
    if hooks.channel:
        from .attach.hooks import Attachment

        _attachment = Attachment(hooks)


def guard(trainer: Any, **allowed: Any) -> None:
    """For `swiftguard.guard`. A supervisor's probe has its own orders, and a recipe's copy has patched the Trainer."""
    global _attachment
    if _PROBE in sys.modules:
        return
    if __name__ != COPY and COPY in sys.modules:
        sys.modules[COPY].guard(trainer, **allowed)
        return
    from .attach.hooks import Attachment
    from .protocol import Guard, Hooks

    _attachment = _attachment or Attachment(Hooks())
    _attachment.guard(trainer, Guard(**allowed, save_to=os.path.join(trainer.args.output_dir, "rescued")))


def follow(side_file: str) -> None:
    """For a recipe's `sitecustomize`: Trainers follow the plan beside it. A supervisor's probe takes it over."""
    global _attachment
    probe = sys.modules.get(_PROBE)
    if __name__ != _PROBE and hasattr(probe, "follow"):
        return probe.follow(side_file)  # type: ignore[union-attr,no-any-return]
    import json

    from .attach.hooks import Attachment
    from .codec import decode
    from .patches import run_hidden_sitecustomize
    from .protocol import Hooks, Plan

    with open(os.path.join(os.path.dirname(side_file), PLAN_FILE), "rb") as file:
        plan = decode(Plan, json.load(file))
    _attachment = _attachment or Attachment(Hooks())
    _attachment.stored.append(plan)
    return run_hidden_sitecustomize(side_file)
