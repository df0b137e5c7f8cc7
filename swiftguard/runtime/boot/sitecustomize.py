"""Python runs this at start-up when its folder is on PYTHONPATH. It must do no harm in any interpreter, even 2.7."""

import os
import sys


def _start():
    # type: () -> None
    import importlib.machinery
    import importlib.util

    here = os.path.dirname(os.path.abspath(__file__))
    package = os.path.dirname(here)
    # Under a name of its own: swiftguard may be missing from this environment, or be there in another version.
    name = "_swiftguard_probe"
    if name not in sys.modules and os.environ.get("SWIFTGUARD_HOOKS"):
        spec = importlib.util.spec_from_file_location(name, os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.activate()
    if __name__ != "sitecustomize":
        return  # run by swiftguard.pth, which hides no other file
    others = [path for path in sys.path if not os.path.exists(os.path.join(path, "swiftguard.boot"))]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if sys.version_info >= (3, 8):  # noqa: UP036
    _start()
