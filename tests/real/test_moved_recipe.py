"""A recipe with a saver is small, and trains the same wherever its project is taken."""

import shutil

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from tests.guard.checks import NOTE_THE_SAVERS, assert_same_training, savers_used
from tests.real.checks import LIMIT, sft


@pytest.mark.trainer(env="swift4")
def test_a_recipe_with_a_saver_and_its_export_move_with_their_project(trainer):
    root = trainer.folder
    trainer.folder = root / "old"
    trainer.folder.mkdir()
    rig.lay_out(trainer.folder)
    build.save_rows(trainer.folder / "long.jsonl", build.with_long_row(8, 5, 2000))
    command = sft("long.jsonl", 1, 2, "--learning_rate", "1e-3")
    succeeded(trainer.plain(*command, "--output_dir", root / "unlimited/out"))
    succeeded(trainer.guarded("search", *LIMIT, *command))
    succeeded(trainer.guarded("export", "r.yaml", "--output", "t.sh"))
    plan = trainer.recipe()["plan"]
    assert plan["savers"] == {"chunked_loss": 0}
    assert plan["packing"]
    assert (trainer.folder / "r.yaml").stat().st_size < 6000
    assert (trainer.folder / "t.sh").stat().st_size < 6000

    new = shutil.move(trainer.folder, root / "new 12:30")
    trainer.folder = root
    assert trainer.plain("python", "-c", "import swiftguard").returncode != 0
    alone = succeeded(trainer.plain(new / "t.sh", *NOTE_THE_SAVERS, limit_mib=2600))
    used = savers_used(alone)
    assert used[max(used)] == ["chunked_loss"]
    assert_same_training(new, root / "unlimited", 1e-3)

    shutil.rmtree(new / "out")
    replayed = succeeded(trainer.guarded("replay", *LIMIT, new / "r.yaml"))
    assert "finished: as typed" in replayed.stderr
    assert_same_training(new, root / "unlimited", 1e-3)
    assert trainer.recipe()["plan"] == plan
