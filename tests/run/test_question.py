"""The question, on a real pseudo-terminal."""

import fcntl
import os
import select
import subprocess
import sys
import termios

import pytest

ASK = """
import os, signal, sys
from swiftguard.report.console import Console
from swiftguard.run.question import ask
from swiftguard.supervise import Interrupted, Signals

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for tests that it runs in the background
if "background" in sys.argv:
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setpgid(0, 0)
with Signals() as signals:
    try:
        print(ask("train?", float(sys.argv[1]), Console(), signals))
    except Interrupted as interrupted:
        print(interrupted.exit_code)
"""


def answer(keys, *words, seconds=60, ahead=""):
    master, slave = os.openpty()
    os.write(master, ahead.encode())
    process = subprocess.Popen(
        [sys.executable, "-c", ASK, str(seconds), *words],
        stdin=slave,
        stdout=subprocess.PIPE,
        stderr=slave,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    screen = b""
    while keys and b"[y/N]" not in screen:
        assert select.select([master], [], [], 30)[0], screen
        screen += os.read(master, 4096)
    select.select([], [], [], 0.5)  # as long as it takes to read the question
    os.write(master, keys.encode())
    said = process.communicate(timeout=30)[0]
    os.close(master)
    os.close(slave)
    return said.strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "said"),
    [("y\n", "True"), (" YES\n", "True"), ("n\n", "False"), ("\n", "False"), ("\x04", "False"), ("\x03", "130")],
)
def test_only_a_yes_is_one(keys, said):
    assert answer(keys) == said


@pytest.mark.slow
def test_silence_is_a_no():
    assert answer("", seconds=0.3) == "False"


@pytest.mark.slow
def test_an_enter_that_was_pressed_earlier_answers_nothing():
    assert answer("y\n", ahead="\n\n") == "True"


@pytest.mark.slow
def test_a_background_job_does_not_read():
    assert answer("", "background", ahead="y\n") == "False"


def test_piped_input_is_left_for_the_command():
    program = f"{ASK}\nprint(sys.stdin.read())"
    result = subprocess.run([sys.executable, "-c", program, "60"], input="y\n", capture_output=True, text=True)
    assert result.stdout.split() == ["False", "y"]
