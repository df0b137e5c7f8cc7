"""The command line: parsing only."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

import click

from swiftguard.cli import publishing
from swiftguard.cli.commands import cli
from swiftguard.core import EXIT_OWN_ERROR, UserError
from swiftguard.report.console import Console

for _command in publishing.COMMANDS:
    cli.add_command(_command)


def main() -> NoReturn:
    """The one place where errors become exit codes."""
    _fill_closed_streams()
    try:
        code = cli.main(prog_name="swiftguard", standalone_mode=False)
    except UserError as error:
        Console().say(f"error: {error}", "red")
        code = error.exit_code
    except click.ClickException as error:
        Console().say(f"error: {error.format_message()} See `swiftguard --help`.", "red")
        code = EXIT_OWN_ERROR
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except Exception:
        import traceback

        traceback.print_exc()
        Console().say("error: this is a fault in swiftguard. Please report it with the lines above.", "red")
        code = EXIT_OWN_ERROR
    sys.exit(code or os.EX_OK)


def _fill_closed_streams() -> None:
    """Or the first file that is opened, such as the journal, would take a stream's number and get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
