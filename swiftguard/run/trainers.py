"""A script may have several Trainers. This says which of them a launch's settings are meant for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from swiftguard.run.spec import LaunchSpec
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Resolved


class Trainers:
    def __init__(self, spec: LaunchSpec, reports: Sequence[Resolved]) -> None:
        """`reports` has one for each call of Trainer.train so far."""
        self._spec, self._asked, self._resolved = spec, spec.settings, spec.resolved
        self.reports = reports

    def settings_of(self, report: Resolved | None) -> Settings | None:
        return replace(self._asked, **report.settings) if report else None

    def searched(self, *, ran_out: bool = False) -> Resolved | None:
        training, parsed = self._resolved.training, self._resolved.job.settings
        if ran_out and self.reports and self._is_first_and_as_typed():
            return self.reports[-1]  # the search is for the Trainer that ran out of memory
        if further := self._reached_by_the_flags():
            return further  # so the launch is ended, and repeated with the typed flags and a side file
        reports = self.reports[(training or 1) - 1 :]
        if training is None and not self._resolved.original.trains_like(parsed):  # a remembered recipe
            reports = [report for report in reports if self.settings_of(report) == self._asked]
        elif training is not None and not self._spec.splits_by_flags:
            # One that took only half of the split from the side file counts too, so that it is seen and ended.
            meant = set(product(*zip(self._asked.split, self._resolved.original.split, strict=True)))
            reports = [report for report in reports if self._split_of(report) in meant]
        return next(iter(reports), None)

    def last_is_another(self) -> bool:
        if len(self.reports) < 2 or self._is_first_and_as_typed():
            return False
        return self._split_of(self.reports[-1]) != self._asked.split

    def _reached_by_the_flags(self) -> Resolved | None:
        """A further Trainer with another split, made by code that was not read. It may hold a part of this one."""
        if self._asked.split == self._resolved.original.split or not self._spec.splits_by_flags:
            return None
        return next((report for report in self.reports[1:] if self._split_of(report) != self._asked.split), None)

    def _is_first_and_as_typed(self) -> bool:
        return self._asked == self._resolved.job.settings and self._resolved.training is None

    def _split_of(self, report: Resolved) -> tuple[int, int]:
        return replace(self._asked, **report.settings).split
