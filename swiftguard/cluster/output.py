"""A plan's output folder: its journal, each night's searches, the recipes and results.json."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from swiftguard import __version__
from swiftguard.cluster import changes
from swiftguard.cluster.findings import FINDING, SIDE_FOLDER, Finding, Search
from swiftguard.cluster.plan import Pair
from swiftguard.core import UserError
from swiftguard.report import results
from swiftguard.report.results import CONCLUSIVE
from swiftguard.side_files.moving import SUFFIX, gathered
from swiftguard.store.files import write_atomically, write_side_files
from swiftguard.store.journal import Busy, Journal
from swiftguard.store.recipe import command_of, with_command, write_recipe
from swiftguard.store.runs import JOURNAL, StateFolder

NIGHTS_KEPT = 7  # with their logs, and as many reruns
HISTORY_KEPT = 30
_RESUMABLE_SECONDS = 12 * 3600  # after that, what an unfinished night found is no longer tonight's


class Output:
    """Holds the folder's lock, and goes on with its unfinished night or begins a new one.

    A rerun searches some pairs anew, and keeps the others' results. It is a part of the unfinished night if there is
    one, which then stays unfinished.
    """

    def __init__(self, folder: Path, rerun: Sequence[Pair] = ()) -> None:
        self.folder = folder
        self.results_path = folder / results.FILE_NAME
        try:
            self._journal = Journal(folder / JOURNAL)
        except Busy:
            raise UserError(f"another night is running in {folder}. Wait for it, or choose another `output`.") from None
        latest = results.last_results(folder)
        self._is_a_rerun = bool(rerun)
        self._kept = _entries_of(latest) if rerun else {}
        self._tidy()
        last = self._journal.records[-1] if self._journal.records else {}
        self.is_resumed = last.get("record") == "night" and not last.get("is_a_rerun") and self._is_recent(last["name"])
        if not self.is_resumed:
            now = datetime.now(timezone.utc)
            date = now.isoformat(timespec="seconds")
            self._journal.append("night", name=f"{now:%Y%m%d-%H%M%S.%f}", date=date, is_a_rerun=self._is_a_rerun)
        self._night = self._journal.records[-1]
        self._searches = folder / "nights" / self._night["name"]
        for pair in rerun:
            shutil.rmtree(self._searches / pair.name, ignore_errors=True)
        # Kept with the night, since a driver may die between replacing results.json and saying that it has.
        baseline = self._searches / "last-night.json"
        if not baseline.exists():
            write_atomically(baseline, json.dumps(latest))
        self._previous = _entries_of(results.read_results(baseline))

    def _tidy(self) -> None:
        """After the searches that a killed night cut short."""
        for search in self.folder.glob("nights/*/*--*"):
            if not search.joinpath(FINDING).exists():
                StateFolder(search).tidy()
                shutil.rmtree(search / SIDE_FOLDER, ignore_errors=True)

    def _is_recent(self, name: str) -> bool:
        folder = self.folder / "nights" / name
        return folder.is_dir() and time.time() - folder.stat().st_mtime < _RESUMABLE_SECONDS

    def search_of(self, pair: Pair, timeout: float) -> Search:
        return Search(pair, timeout, str(self._searches / pair.name))

    def publish(self, search: Search, finding: Finding, attempts: int) -> dict[str, Any]:
        """The pair's entry for results.json. Only a recipe replaces a recipe."""
        pair, recipe = search.pair, finding.recipe or {}
        path = self.folder / "recipes" / f"{pair.name}.yaml"
        if recipe:
            recipe = self._write_recipe(recipe, path)
        entry = {
            "job": pair.job.name,
            "target": pair.target.name,
            "date": self._night["date"],
            "status": finding.status,
            "must_fit": pair.must_fit,
            "recipe": str(path) if recipe else None,
            "change": None,
            "regressed": False,
            "message": finding.message or None,
            "last_good_recipe": str(path) if not recipe and path.exists() else None,
            **{key: recipe.get(key) for key in ("original", "settings", "evidence", "command", "env")},
            "left_out": finding.left_out,
            **results.counts_of(recipe),
            "peak_bytes": finding.peak,
            "limit_bytes": finding.limit or pair.target.memory_limit,
            "versions": {name: version for name, version in finding.versions.items() if name != "swiftguard"},
            **{
                key: getattr(finding, key) for key in (*results.SPEEDS, "seconds", "node", "devices", "run", "log_tail")
            },
            "attempts": attempts,
        }
        before = self._previous.get(pair.key)
        entry["change"], entry["regressed"] = changes.compare(before, entry)
        if finding.status not in CONCLUSIVE:
            entry["last_measured"] = changes.last_measured(before)
        entry["history"] = results.nights_of(before)[-HISTORY_KEPT:] if before else []
        return entry

    @staticmethod
    def _write_recipe(recipe: dict[str, Any], path: Path) -> dict[str, Any]:
        """Its side files move with it, since a night's own folder is deleted in the end."""
        command = gathered(command_of(recipe, path), path.with_suffix(SUFFIX))
        recipe = with_command(recipe, command, path)
        write_side_files(command.files)
        write_recipe(path, recipe)
        return recipe

    def write_results(self, entries: Sequence[dict[str, Any]], planned: Sequence[Pair] = ()) -> None:
        """`planned` gives their order, and what is now required of those that a rerun has kept."""
        found = self._kept | {(entry["job"], entry["target"]): entry for entry in entries}
        ordered = [{**found.pop(pair.key), "must_fit": pair.must_fit} for pair in planned if pair.key in found]
        document = {"format": results.FORMAT, "date": self._night["date"], "swiftguard": __version__}
        text = json.dumps({**document, "results": [*ordered, *found.values()]}, indent=1)
        write_atomically(self.results_path, text + "\n")

    def finish(self) -> None:
        if self._is_a_rerun and self.is_resumed:
            return
        self._journal.append("end", name=self._night["name"])
        nights = [record for record in self._journal.records if record["record"] == "night"]
        in_use = {part for entry in self._kept.values() for part in Path(entry.get("run") or "").parts}
        for is_a_rerun in (False, True):
            names = [night["name"] for night in nights if night.get("is_a_rerun", False) == is_a_rerun]
            for name in set(names[:-NIGHTS_KEPT]).intersection(os.listdir(self._searches.parent)) - in_use:
                shutil.rmtree(self._searches.parent / name, ignore_errors=True)

    def close(self) -> None:
        self._journal.close()


def _entries_of(document: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    """Those of earlier releases have no date of their own."""
    date = document.get("date")
    return {
        (entry["job"], entry["target"]): {**entry, "date": entry.get("date", date)} for entry in document["results"]
    }
