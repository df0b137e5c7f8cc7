import json
import time
from pathlib import Path

import pytest

from swiftguard.core import MIB, Command, UserError
from swiftguard.store.journal import Busy, Journal, read_journal
from swiftguard.store.logs import KEPT_BYTES, LaunchLog
from swiftguard.store.recipe import read_recipe, write_recipe
from swiftguard.store.secrets import Secrets


def test_a_journal_cut_anywhere_keeps_its_whole_records(tmp_path):
    path = tmp_path / "journal.jsonl"
    first, second = (b'{"format": 1, "record": "%s"}\n' % name for name in (b"first", b"second"))
    for length in range(len(second) + 1):
        path.write_bytes(first + second[:length])
        journal = Journal(path)
        journal.append("last")
        journal.close()
        kept = ["second"] * (length >= len(second) - 1)
        assert [record["record"] for record in read_journal(path)[0]] == ["first", *kept, "last"]


def test_a_journal_has_one_writer(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    with pytest.raises(Busy):
        Journal(journal.path)
    journal.close()


@pytest.mark.parametrize(
    ("text", "cause"), [('oops\n{"format": 1, "record": "a"}\n', "damaged at line 1"), ('{"format": 2}\n', "Upgrade")]
)
def test_a_journal_that_cannot_be_used_says_why(tmp_path, text, cause):
    (tmp_path / "journal.jsonl").write_text(text)
    with pytest.raises(UserError, match=cause):
        Journal(tmp_path / "journal.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format: 3\ncommand: [a]", "format 3"),
        ("command: [a]", "format: 2"),
        ("format: 1\ncommand: swift sft", "list of words"),
        ("format: 1\ncommand: [a]\nenv: [b]", "`env`"),
        ("format: 1\ncommand: [a\nenv: {}", "line 3"),
        ("format: 1\ncommand: [a]\nenv: {A: 1}\nenv: {B: 1}", "line 4: the key 'env' is given twice"),
        ("format: 1\ncommand: [a]\nenv: {A: 1, A: 2}", "the key 'A' is given twice"),
        ("format: 1\ncommand: [a]\nwork_dir: b", "Did you mean 'workdir'"),
        ("format: 1\ncommand: [a, {b: c}]", r"command\[1\]: it must be plain text"),
        ("format: 1\ncommand: [a]\ndate: !!bool soon", "cannot be read"),
        ("format:\xa01\ncommand: [a]", "no-break spaces"),
        ("x: " + "[" * MIB, "levels deep"),
        ("format: 1\n" + "#" * 5 * MIB, "too large"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_recipe_is_named(tmp_path, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_recipe(tmp_path / "r.yaml")


def test_too_many_values_are_refused_before_they_are_built(tmp_path):
    (tmp_path / "r.yaml").write_text("x: [" + "1," * 1_900_000 + "1]")
    started = time.process_time()
    with pytest.raises(UserError, match="over 200,000 values"):
        read_recipe(tmp_path / "r.yaml")
    assert time.process_time() - started < 3


@pytest.mark.parametrize("workdir", ["~", "~/"])
def test_a_recipe_is_read_as_typed(tmp_path, workdir):
    words = ["no", "1.10", "0042", "12:30", "True", "null", "1_000", "0x1F", "2024-01-31"]
    text = f"format: 1\ncommand: [{', '.join(words)}]\nenv: {{ON: off, PORT: 0042}}\nworkdir: {workdir}\n"
    (tmp_path / "r.yaml").write_text(text + "versions: {ms-swift: 3.10}")
    recipe = read_recipe(tmp_path / "r.yaml")
    assert (list(recipe.command.argv), recipe.command.env) == (words, {"ON": "off", "PORT": "0042"})
    assert (Path(recipe.command.cwd), recipe.document["versions"]) == (Path.home(), {"ms-swift": "3.10"})


@pytest.mark.parametrize("write", [write_recipe, lambda path, text: path.write_text(json.dumps(text))])
def test_any_word_comes_back_from_a_recipe(tmp_path, write):
    words = ["swift", "caf\udce9", "\U0001f600", "", "a\nb", "no"]
    write(tmp_path / "r.json", {"format": 1, "command": words})
    assert list(read_recipe(tmp_path / "r.json").command.argv) == words


def test_a_long_log_keeps_its_start_and_its_end(tmp_path):
    log = LaunchLog(tmp_path / "log", Secrets(Command(("swift",)), {}))
    for data in (b"first\n", *[b"filler\n" * 10_000] * 40, b"last"):
        log.write(data)
    log.close()
    log.close()
    kept = log.path.read_bytes()
    assert (kept[:6], kept[-4:]) == (b"first\n", b"last")
    assert len(kept) < 4 * KEPT_BYTES
