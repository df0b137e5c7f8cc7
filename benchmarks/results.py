"""Keeping and printing the measurements of a long benchmark."""

import json
import sys
import tempfile
import threading


class Results:
    """Measurements by name. With a file, a benchmark that was stopped goes on where it was."""

    def __init__(self, path):
        self._path, self._lock = path, threading.Lock()
        self._values = dict(map(json.loads, path.read_text().splitlines())) if path and path.exists() else {}

    def get(self, name, measure, *arguments):
        if name not in self._values:
            with tempfile.TemporaryDirectory() as folder:
                self._values[name] = value = measure(folder, *arguments)
            print(f"{name}: {next(iter(value.values()))}", file=sys.stderr, flush=True)
            if self._path:
                with self._lock, self._path.open("a") as file:
                    print(json.dumps([name, value]), file=file)
        return self._values[name]


def print_table(columns, rows):
    for cells in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
