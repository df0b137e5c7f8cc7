"""Finding what a path holds, a search or a night, and writing its page."""

from __future__ import annotations

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2

from swiftguard import __version__
from swiftguard.core import UserError
from swiftguard.report import results, wording
from swiftguard.report.night_page import night_page
from swiftguard.report.search_page import search_page
from swiftguard.store.files import is_stream, write_atomically, writing
from swiftguard.store.runs import JOURNAL, StateFolder, read_run
from swiftguard.units import format_size

_TEMPLATES = Path(__file__).with_name("templates")
_PAGE = "report.html"


def write_report(source: Path, output: Path | None = None) -> Path:
    if (source / results.FILE_NAME).is_file():
        source /= results.FILE_NAME
    if source.is_file() and source.name != JOURNAL:
        folder, document = source.parent, results.read_results(source)
        try:
            page = _render("night.html", night_page(document, folder, output or folder / _PAGE))
        except (TypeError, ValueError, AttributeError, KeyError, jinja2.UndefinedError):
            raise UserError(f"{source} holds a value of the wrong kind. Run the night again.") from None
    else:
        folder = _run_folder(source)
        page = _render("search.html", search_page(read_run(folder)))
    if output is not None and _is_another_kind_of_file(output):
        raise UserError(f"--output {output} is not a page, and would be overwritten. Choose another name.")
    output = output or folder / _PAGE
    write_atomically(output, page)
    return output


def _is_another_kind_of_file(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm") or is_stream(path) or not path.is_file():
        return False
    with writing(path), path.open("rb") as file:
        return not b"<!doctype html".startswith(file.read(14).lower())


def _run_folder(source: Path) -> Path:
    folder = source.parent if source.is_file() else source
    if (folder / "nights").is_dir():
        raise UserError(f"no night in {folder} has finished yet. Let it finish, or run `swiftguard nightly` again.")
    if (folder / JOURNAL).is_file():
        return folder
    if runs := StateFolder(folder).runs():
        return runs[-1]
    raise UserError(f"{source} holds no search and no night. Run one first, or name its folder: swiftguard report RUN")


def _render(template: str, values: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, setting=wording.value)
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(
        values, script=script, script_hash=script_hash, version=__version__
    )
    return re.sub("[\ud800-\udfff]", "\ufffd", page)  # bytes of a log or a name that were not UTF-8
