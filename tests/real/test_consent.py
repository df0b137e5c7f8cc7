"""No row is lost unasked, on real ms-swift."""

import json
import random
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from examples.tiny import build, rig
from examples.tiny.rig import succeeded
from tests.fakes.machine import wait_until
from tests.fakes.terminal import Terminal
from tests.real.checks import LIMIT, NO_CHUNKS, rows_lost, sft

SWIFTGUARD = [sys.executable, "-m", "swiftguard"]
OPTIONS = [*LIMIT, *NO_CHUNKS]
swift4 = pytest.mark.trainer(env="swift4")


def accepting_line(result):
    assert result.returncode == 123, result.stderr[-3000:]
    program, *words = shlex.split(result.stderr.partition("to accept the loss and train:\n")[2].splitlines()[0])
    assert program == "swiftguard"
    return words


def at_a_terminal(trainer, *words):
    def start(_, *words, prepare, **streams):
        options = {"cwd": trainer.folder, "env": trainer.env, "start_new_session": True, "preexec_fn": prepare}
        return subprocess.Popen([*SWIFTGUARD, *words], **options, **streams)

    return Terminal(SimpleNamespace(start=start), "", *words)


def write_one_long_row_in_eight(trainer):
    build.save_rows(trainer.folder / "eight.jsonl", build.with_long_row(8, 3, 5980))


@swift4
@pytest.mark.warm
def test_a_loss_of_rows_trains_only_by_the_line_that_accepts_it(trainer):
    write_one_long_row_in_eight(trainer)
    command = sft("eight.jsonl", 4, 1)
    line = accepting_line(trainer.guarded(*OPTIONS, *command))
    assert line[:2] == ["--max-data-loss", "13"]
    assert rows_lost(trainer.recipe()) == (1, 8)
    assert accepting_line(trainer.guarded(*OPTIONS, *command)) == line, "a remembered recipe is asked about too"
    assert not (trainer.folder / "out").exists()
    accepted = succeeded(trainer.guarded(*line))
    assert "using the recipe remembered" in accepted.stderr
    assert len(rig.logged_steps(trainer.folder / "out")) == 2


@swift4
@pytest.mark.extended
def test_a_search_accepts_nothing_but_its_replay_does(trainer):
    command = sft("outlier.jsonl", 4, 6)
    succeeded(trainer.guarded("search", *OPTIONS, *command))
    assert accepting_line(trainer.guarded(*OPTIONS, *command))[:2] == ["--max-data-loss", "5"]
    succeeded(trainer.guarded("replay", "r.yaml"))
    assert len(rig.logged_steps(trainer.folder / "out")) == 2


@swift4
@pytest.mark.extended
def test_a_recipe_that_was_only_offered_is_not_within_a_searchs_budget(trainer):
    write_one_long_row_in_eight(trainer)
    accepting_line(trainer.guarded(*OPTIONS, *sft("eight.jsonl", 4, 1)))
    searched = trainer.guarded("search", *OPTIONS, *sft("eight.jsonl", 4, 1))
    assert "nothing fits" in searched.stderr


@swift4
@pytest.mark.extended
def test_a_script_is_asked_about_at_the_terminal_and_a_killed_run_is_asked_about_again(trainer):
    write_one_long_row_in_eight(trainer)
    command = sft("eight.jsonl", 4, 1, "--max_steps", "40", "--save_steps", "2", "--save_total_limit", "3")
    (trainer.folder / "train.sh").write_text(f"{shlex.join(command)} &> train.log\n")
    typed = [*OPTIONS, "bash", "train.sh"]
    terminal = at_a_terminal(trainer, *typed)
    terminal.wait_for("train, although 1 of 8 rows are dropped")
    terminal.type("y\n")
    wait_until(lambda: any(trainer.folder.glob("out/*/checkpoint-4")), 120)
    terminal.process.kill()
    terminal.finish()

    terminal = at_a_terminal(trainer, *typed)
    terminal.wait_for("[y/N]")
    terminal.type("n\n")
    assert terminal.finish() == 123

    line = accepting_line(trainer.guarded(*typed))
    assert line[-2:] == ["bash", "train.sh"]
    assert "resuming from step" in succeeded(trainer.guarded(*line)).stderr


@swift4
@pytest.mark.extended
def test_rows_far_longer_than_the_rest_are_dropped_in_little_memory(trainer):
    rng = random.Random(0)
    rows = [*build.short_rows(rng, 96), *(build.chat(rng, 6, 30_000) for _ in range(4))]
    build.save_rows(trainer.folder / "long.jsonl", rows)
    options = ["--memory-limit", "1900MiB", "--recipe", "r.yaml", "--max-data-loss", "5"]
    succeeded(trainer.guarded(*options, *sft("long.jsonl", 4, 1)))
    assert rows_lost(trainer.recipe()) == (4, 100)


@pytest.mark.trainer(env="vision")
@pytest.mark.extended
def test_images_that_are_too_large_to_encode_are_counted_and_capped(trainer):
    succeeded(trainer.plain("python", "-c", "from PIL import Image; Image.new('RGB', (1400, 1400)).save('medium.png')"))
    rows = build.short_rows(random.Random(0), 8)
    for position, row in enumerate(rows):
        names = ["large.png"] * 3 if position == 5 else ["medium.png"]
        row["images"] = [str(trainer.folder / name) for name in names]
        row["messages"][0]["content"] = "<image>" * len(names) + row["messages"][0]["content"]
    build.save_rows(trainer.folder / "large.jsonl", rows)
    command = ["swift", "sft", *rig.VISION, "--dataset", "large.jsonl", *rig.batch(1, 4), "--output_dir", "out"]
    succeeded(trainer.guarded(*LIMIT, *command, env=rig.NO_HEAP))
    recipe = trainer.recipe()
    cap = recipe["settings"]["max_pixels"]
    assert cap >= 952**2, "images of that size fit with the savers on"
    assert recipe["data_loss_kinds"] == {"images_scaled": 10 if cap < 1400**2 else 3, "images": 10}
    assert len(recipe["trials"]) <= 4
    (arguments,) = trainer.folder.glob("out/*/checkpoint-2/args.json")
    assert json.loads(arguments.read_text())["max_pixels"] == cap
