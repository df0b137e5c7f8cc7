"""A command that is printed or stored is the one that was typed, to the last character."""

import os
import subprocess

import pytest

from swiftguard.core import Command
from swiftguard.documents import parse_document, to_text
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.store.recipe import read_recipe, write_recipe

WORDS = [
    "a\tb",
    "\u4f60\u3000\u597d",
    "a\xa0",
    "wait\x85what",
    "a\u2028 b\u2029",
    "it's\r\n",
    "\x1b[2J%s\\",
    "\u200d",
    "",
]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("word", [*WORDS, "caf\udce9"], ids=ascii)
def test_a_printed_command_runs_with_the_same_words(capsys, shell, word):
    command = Command(("sh", "-c", 'printf "%s|%s" "$1" "$NOTE"', "sh", word), {"NOTE": word})
    Console().say_exactly(wording.shell_line(command))
    line = capsys.readouterr().err.removeprefix("swiftguard: ")
    assert subprocess.check_output([shell, "-c", line]) == os.fsencode(f"{word}|{word}")


def test_a_recipe_keeps_every_word(tmp_path):
    write_recipe(tmp_path / "r.yaml", {"format": 1, "command": WORDS})
    assert list(read_recipe(tmp_path / "r.yaml").command.argv) == WORDS


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_the_copy_of_a_config_keeps_every_word(suffix):
    content = dict(zip(WORDS, WORDS, strict=True))
    assert parse_document(to_text(content, suffix).encode(), "the copy", as_json=suffix == ".json") == content
