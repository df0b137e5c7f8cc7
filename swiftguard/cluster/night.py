"""One night, from its plan to its exit code."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from typing import Any

from swiftguard.cluster.connection import connected, require_ray
from swiftguard.cluster.findings import Finding, Search
from swiftguard.cluster.output import Output
from swiftguard.cluster.plan import Plan
from swiftguard.report import results, wording
from swiftguard.report.console import Console
from swiftguard.report.pages import write_report
from swiftguard.report.results import UNSCHEDULABLE
from swiftguard.run.hooks import own_environment


def run_night(plan: Plan, address: str | None, node_wait: float, console: Console) -> int:
    """`node_wait` is how long a cluster that is joined may take to get a node for a target."""
    require_ray()
    with contextlib.closing(Output(plan.output, plan.chosen if plan.only else ())) as output:
        night = _Night(plan, output, console)
        night.search(None if address == "local" else address, node_wait)
        return night.conclude()


class _Night:
    def __init__(self, plan: Plan, output: Output, console: Console) -> None:
        self._plan, self._output, self._console = plan, output, console
        self._entries: dict[str, dict[str, Any]] = {}
        self._started = time.monotonic()

    def search(self, address: str | None, node_wait: float) -> None:
        remaining = []
        for pair in self._plan.chosen:
            search = self._output.search_of(pair, self._plan.timeout)
            if finding := search.stored():
                self._entries[pair.name] = self._output.publish(search, finding, 1)
            else:
                remaining.append(search)
        if self._output.is_resumed and not self._plan.only:
            self._console.say(f"going on with the unfinished night: {len(self._entries)} searches are done")
        if not remaining:
            return
        environ = None if address else own_environment()  # a local Ray's workers have a HOME of their own
        self._console.say(f"{len(remaining)} searches, on {f'the cluster at {address}' if address else 'a local Ray'}")
        with connected(address):
            from swiftguard.cluster.scheduler import Scheduler

            scheduler = Scheduler(environ, node_wait if address else 0, self._console.warn)
            for search, finding in scheduler.run(remaining, self._show_progress):
                attempts = scheduler.attempts[search.pair.name] - (finding.status == UNSCHEDULABLE)
                self._record(search, finding, max(attempts, 0))

    def _record(self, search: Search, finding: Finding, attempts: int) -> None:
        entry = self._entries[search.pair.name] = self._output.publish(search, finding, attempts)
        detail = finding.message or f"{results.settings_of(entry)}; {wording.peak(finding.peak, finding.limit)}"
        detail = "; ".join((detail, *results.losses_of(entry)))
        if results.is_broken(entry):
            detail += "; the plan says that it must fit"
        change = f" [{'regressed: ' * entry['regressed']}{entry['change']}]" * (entry["change"] not in (None, "new"))
        self._console.say(
            f"[{len(self._entries)}/{len(self._plan.chosen)}] {entry['job']} on {entry['target']}: "
            f"{finding.status}, {detail}{change}",
            "red" if results.needs_attention(entry) else "green" if results.keeps_all(entry) else "yellow",
        )

    def _show_progress(self) -> None:
        done, total = len(self._entries), len(self._plan.chosen)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        self._console.progress(f"{'█' * (20 * done // total):░<20} {done} of {total} searches, {minutes}:{seconds:02}")

    def conclude(self) -> int:
        entries = [self._entries[pair.name] for pair in self._plan.chosen]
        self._output.write_results(entries, self._plan.pairs)
        page = write_report(self._output.results_path)
        self._output.finish()
        counts = Counter(entry["status"] for entry in entries)
        counts["regressed"] = sum(entry["regressed"] for entry in entries)
        counts["that must fit did not"] = sum(map(results.is_broken, entries))
        is_good = not any(map(results.needs_attention, entries))
        summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        self._console.say(f"{summary}. The report is {wording.short_path(page)}", "green" if is_good else "red")
        return 0 if is_good else 1
