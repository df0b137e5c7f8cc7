"""The one place where errors become exit codes."""

from __future__ import annotations

import os
import signal
import sys

import click

from swiftguard.cli.commands import cli
from swiftguard.core import EXIT_OWN_ERROR, Command, UserError
from swiftguard.report.console import Console, drop_unwritten
from swiftguard.store.secrets import Secrets


def exit_code_of_command() -> int:
    _fill_closed_streams()
    try:
        return cli.main(prog_name="swiftguard", standalone_mode=False) or os.EX_OK
    except UserError as error:
        return _failed(str(error), error.exit_code)
    except click.ClickException as error:
        return _failed(f"{error.format_message()} See `swiftguard --help`.")
    except click.Abort:
        return 128 + signal.SIGINT
    except OSError as error:
        return _failed(_describe_os_error(error))
    except Exception:
        import traceback

        return _failed(f"this is a fault in swiftguard. Please report it with these lines:\n{traceback.format_exc()}")
    finally:
        drop_unwritten()


def _failed(message: str, code: int = EXIT_OWN_ERROR) -> int:
    hide = Secrets(Command(tuple(sys.argv)), os.environ).hide
    Console().say(f"error: {hide(message)}", "red")
    return code


def _describe_os_error(error: OSError) -> str:
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the current folder has been deleted. Change to one that exists, and run the command again."
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    return f"{cause}. Mend that, and run the command again."


def _fill_closed_streams() -> None:
    """Or the first file that is opened, such as the journal, would take a stream's number and get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
