from pathlib import Path

from examples.tiny import rig

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = Path(__file__).parents[2]


def with_the_source(env, *layers):
    """Those are folders of tests/envs."""
    paths = (ROOT, *(rig.ENVS / layer for layer in layers), env.get("PYTHONPATH"))
    return env | {"PYTHONPATH": ":".join(str(path) for path in paths if path)}
