"""The part of swiftguard that runs in the trainer's interpreter.

It needs Python 3.8, uses the standard library and what the trainer has loaded, and imports nothing from swiftguard.
The supervisor says what to install in the variable SWIFTGUARD_HOOKS, as JSON.
"""

from __future__ import annotations

import json
import os

FORMAT = 1  # of the hooks, the requests and the events
HOOKS_VARIABLE = "SWIFTGUARD_HOOKS"


def activate() -> None:
    hooks = json.loads(os.environ[HOOKS_VARIABLE])
    if hooks.get("format") != FORMAT:
        return
    if "takeover" in hooks:
        from .takeover import take_over_if_training

        take_over_if_training(hooks["takeover"])
    if "gpu_limit" in hooks:
        from .gpu_limit import enforce

        enforce(hooks)
    if "tokenised" in hooks:
        from .tokenised import share

        share(hooks["tokenised"])
    if "channel" in hooks:
        from .attach import attach

        attach(hooks)
