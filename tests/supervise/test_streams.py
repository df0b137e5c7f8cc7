import fcntl
import os
import re
import signal
import subprocess
import sys

import pytest

from swiftguard.supervise import Capture
from tests.fakes.machine import SWIFTGUARD, wait_until
from tests.fakes.terminal import Terminal


def test_every_byte_passes_in_and_out(machine):
    data = bytes(range(256)) * 12_000 + "é".encode()[:1]
    result = machine.guard("tee /dev/stderr", input=data, text=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, data, data)


@pytest.mark.parametrize(("code", "expected"), [("raise SystemExit(42)", 42), ("import os; os.abort()", 134)])
def test_the_exit_code_is_the_commands(machine, code, expected):
    assert machine.guard("python -c", code).returncode == expected


def test_streams_that_share_a_file_keep_their_order(machine):
    code = "import os\nfor n in range(400): os.write(1 + n % 2, b'%d ' % n)"
    result = machine.plain("sh", "-c", '"$@" 2>&1', "sh", *SWIFTGUARD, "python", "-c", code)
    assert result.stdout.split() == list(map(str, range(400)))


def test_the_environment_and_inherited_files_are_as_typed(machine):
    assert sorted(machine.guard("A=1 env").stdout.split()) == sorted(machine.plain("env", "A=1").stdout.split())
    assert machine.plain("bash", "-c", '"$@" cat <(echo held)', "bash", *SWIFTGUARD).stdout == "held\n"


def test_a_very_long_command_arrives_whole(machine):
    words = [letter * 100_000 for letter in "abcdefgh"]
    assert machine.guard("echo", *words).stdout.split() == words


@pytest.mark.slow
def test_a_reader_that_leaves_gives_the_command_its_sigpipe(machine):
    process = machine.start("yes")
    process.stdout.read(10)
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_a_closed_standard_output_does_not_end_up_in_the_journal(machine):
    result = machine.plain("sh", "-c", '"$@" >&-', "sh", *SWIFTGUARD, "--no-rehearse", "swift", "sft", "--model", "m")
    assert result.returncode == 0
    assert "'loss'" not in next(machine.folder.rglob("journal.jsonl")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_it_although_the_reader_has_stalled(machine, number):
    process = machine.start("yes")
    process.stdout.read(10)
    process.send_signal(number)
    assert process.wait(30) == 128 + number


@pytest.mark.slow
def test_a_stalled_reader_loses_nothing_to_one_ctrl_c_that_the_command_outlives(machine):
    process = machine.start("sh -c", "trap '' INT; yes")
    process.stdout.read(10)
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2.5)
    assert len(process.stdout.read(4 << 20)) == 4 << 20
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 141


@pytest.mark.slow
def test_a_signal_ends_it_while_its_own_lines_wait_for_a_reader(machine):
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    process = machine.start("--no-rehearse swift sft --model m", stdout=writer, stderr=writer)
    wait_until(lambda: list(machine.folder.rglob("journal.jsonl")))
    process.send_signal(signal.SIGHUP)
    assert process.wait(30) == 129
    os.close(reader)
    os.close(writer)


def test_a_trial_keeps_only_the_ends_of_a_flood(capfdbinary):
    capture, line = Capture(), b"x" * 4095 + b"\n"
    (reader,) = (reader for reader, stream in capture.readers.items() if stream == 1)
    for data in (b"first\n", *[line] * 10_000, b"last\n"):
        os.write(capture.writers[0], data)
        capture.read(reader)
    capture.replay()
    start, left_out, end = re.split(rb"\n\[swiftguard left out (\d+) bytes\]\n", capfdbinary.readouterr().out)
    assert (start[:6], end[-5:]) == (b"first\n", b"last\n")
    assert len(start) + len(end) == 11 + 10_000 * len(line) - int(left_out) <= 24 << 20


def test_a_terminal_stays_a_terminal(machine):
    code = (
        "import os, time\n"
        "print([os.isatty(n) for n in range(3)], os.get_terminal_size().columns)\n"
        "print(input('name? ').upper())\n"
        "while os.get_terminal_size().columns != 70: time.sleep(0.01)\n"
    )
    terminal = Terminal(machine, "python -c", code)
    terminal.wait_for("name? ")
    terminal.type("ada\n")
    terminal.wait_for("ADA")
    terminal.resize(70)
    assert terminal.finish() == 0
    assert terminal.screen == "[True, True, True] 100\r\nname? ada\r\nADA\r\n"


def test_sighup_stays_ignored_under_nohup(machine):
    code = "import os, time\nopen('ready', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    process = machine.start(sys.executable, "-c", code, prepare=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wait_until((machine.folder / "ready").exists)
    os.killpg(process.pid, signal.SIGHUP)
    machine.write("go", "")
    assert process.wait(60) == 0
