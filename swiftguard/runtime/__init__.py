"""The part of swiftguard that runs in the trainer's interpreter.

It needs Python 3.8, uses the standard library and what the trainer has loaded, and imports nothing from swiftguard.
The supervisor says what to install in the variable SWIFTGUARD_HOOKS, as JSON.
"""

from __future__ import annotations

import os

HOOKS_VARIABLE = "SWIFTGUARD_HOOKS"


def activate() -> None:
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
        from .attach.hooks import attach

        attach(hooks, hooks.channel)
