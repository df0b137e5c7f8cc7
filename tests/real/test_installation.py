"""The built package, installed outside the checkout."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.real.checks import LIMIT, changed, launches, rows_lost

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_the_wheel_and_the_sdist_hold_every_file_of_the_package(dist):
    files = [path for path in ROOT.glob("swiftguard/**/*") if path.is_file() and "__pycache__" not in path.parts]
    wanted = {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pth"}
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel, tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert wanted | {"swiftguard.pth", "swiftguard/py.typed", "swiftguard/docs/messages.md"} <= set(
            wheel.namelist()
        )
        assert wanted <= {name.partition("/")[2] for name in sdist.getnames()}


def environment_beside(trainer, folder):
    """A trainer's environment that can be changed: its own folder, with the pinned one's packages behind it."""
    pinned = rig.ENVS / "swift4"
    subprocess.run([pinned / "bin/python", "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "pinned.pth").write_text(str(next(pinned.glob("lib/*/site-packages"))))
    swift = folder / "bin/swift"
    swift.write_text(f"#!{folder}/bin/python\n" + (pinned / "bin/swift").read_text().partition("\n")[2])
    swift.chmod(0o755)
    trainer.env["PATH"] = f"{folder}/bin{os.pathsep}{trainer.env['PATH']}"


def frozen(folder):
    return set(subprocess.check_output([folder / "bin/pip", "list", "--format=freeze"], text=True).split())


@pytest.mark.extended
@pytest.mark.trainer(env="swift4")
@pytest.mark.parametrize("beside_the_trainer", [True, False])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_keeps_the_long_row_in_one_launch(trainer, dist, source, beside_the_trainer):
    folder = trainer.folder / "environment"
    if beside_the_trainer:
        environment_beside(trainer, folder)
    else:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    before = frozen(folder)
    package = next(dist.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([folder / "bin/pip", "install", "--quiet", package], check=True, capture_output=True)
    assert before <= frozen(folder), "no package that was there has moved"
    succeeded(trainer.plain(folder / "bin/swiftguard", *LIMIT, *rig.LONG_ROW))
    assert launches(trainer.recipe()) == [("rehearsal", "host_oom")]
    assert (changed(trainer.recipe()), rows_lost(trainer.recipe())) == ({"chunked_loss": True}, (0, 49))
    assert [step for step, _ in rig.logged_steps(trainer.folder / "out")] == [1, 2, 3, 4, 5, 6, 7]
