from pathlib import Path

from examples.tiny import rig
from swiftguard.side_files.plans import files_of, runtime_in

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = Path(__file__).parents[2]


def with_the_source(env, *layers):
    """Those are folders of tests/envs."""
    paths = (ROOT, *(rig.ENVS / layer for layer in layers), env.get("PYTHONPATH"))
    return env | {"PYTHONPATH": ":".join(str(path) for path in paths if path)}


def write_side_files(plan, folder):
    for name, text in (files_of(plan, str(folder)) | runtime_in(str(folder))).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
