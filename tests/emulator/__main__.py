"""Run a command on emulated cards: python -m tests.emulator --card 24GiB --shapes -- swiftguard swift sft ..."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile

from swiftguard.core import MIB, UserError
from swiftguard.emulator import Card, Emulator, build
from swiftguard.units import format_size, parse_size


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.emulator", description=__doc__)
    parser.add_argument("--card", action="append", metavar="SIZE", help="once for each card (one of 24GiB)")
    parser.add_argument("--shapes", action="store_true", help="leave out large arithmetic, for models of real size")
    parser.add_argument("--python", default=shutil.which("python"), help="the one that has torch (the first on PATH)")
    parser.add_argument("command", nargs="+", metavar="-- COMMAND")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            emulator = Emulator(folder, *(Card(parse_size(size) // MIB) for size in args.card or ["24GiB"]))
            env = emulator.with_cuda(dict(os.environ), build.find_torch(args.python), shapes=args.shapes)
            child = subprocess.Popen(args.command, env=env)
        except (OSError, UserError) as error:
            parser.error(str(error))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        code = child.wait()
        print("emulated peak:", " + ".join(map(format_size, emulator.peaks())), file=sys.stderr)
    return code if code >= 0 else 128 - code


sys.exit(main())
