"""The command line: parsing only."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

import click

from swiftguard.cli.commands import cli
from swiftguard.core import EXIT_OWN_ERROR, UserError
from swiftguard.report.console import Console


def main() -> NoReturn:
    """The one place where errors become exit codes."""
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
