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
BOOT_VARIABLE = "SWIFTGUARD_BOOT"  # names the file that loads the probe, where PYTHONPATH does not lead to it
PLAN_FILE = "plan.json"
COPY = "swiftguard_runtime"  # the name of this package beside a recipe's plan
_PROBE = "_swiftguard_probe"  # the name under which `boot` loads this package

_attachment: Attachment | None = None


def activate() -> None:
    global _attachment
    from .shared.protocol import Hooks, read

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
    if hooks.notice:
        from .attach.sigterm import make_launchers_wait

        make_launchers_wait(hooks.notice)
    if hooks.hollow:
        from .attach.hollow import install

        install(hooks.hollow)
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
    from .shared.protocol import Guard, Hooks

    _attachment = _attachment or Attachment(Hooks())
    _attachment.guard(trainer, Guard(**allowed, save_to=os.path.join(trainer.args.output_dir, "rescued")))


def follow(side_file: str) -> None:
    """For a recipe's `sitecustomize`: Trainers follow the plan beside it. A supervisor's probe takes it over."""
    global _attachment
    if _PROBE not in sys.modules and os.path.isfile(boot := os.environ.get(BOOT_VARIABLE, "")):
        import runpy

        runpy.run_path(boot)  # a guarded script has put the plan before the probe on PYTHONPATH
    probe = sys.modules.get(_PROBE)
    if __name__ != _PROBE and hasattr(probe, "follow"):
        return probe.follow(side_file)  # type: ignore[union-attr,no-any-return]
    import json

    from .attach.arguments import override_arguments, sync_each_batch
    from .attach.hooks import Attachment
    from .patches import after_import
    from .shared.protocol import Hooks
    from .shared.recipe_plan import RecipePlan

    with open(os.path.join(os.path.dirname(side_file), PLAN_FILE), "rb") as file:
        plan = RecipePlan.from_data(json.load(file))
    if plan.step.streamed_layers:
        after_import("transformers.modeling_utils", _stream_layers)
    if not RecipePlan(plan.step).is_empty:
        _attachment = _attachment or Attachment(Hooks())
        _attachment.stored.append(plan.step)
    if plan.arguments:  # after the attachment, which is to see them
        override_arguments(plan.values("to"), plan.step.training, **plan.values("from"))
    if plan.sync_each_batch:
        sync_each_batch()
    try:
        return _run_hidden_sitecustomize(side_file)
    except Exception as error:  # Python goes on after that too
        print(f"Error in sitecustomize: {error!r}", file=sys.stderr)


def _stream_layers(modeling_utils: Any) -> None:
    from .attach.streaming import install  # which needs torch

    install(modeling_utils)


def _run_hidden_sitecustomize(own: str) -> None:
    """A recipe's `own` sitecustomize hides the next one on the path."""
    import importlib.machinery
    import importlib.util

    folders = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    later = folders[folders.index(os.path.dirname(os.path.abspath(own))) + 1 :]
    others = [folder for folder in later if not os.path.exists(os.path.join(folder, "swiftguard.boot"))]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
