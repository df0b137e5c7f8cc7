"""The outcome of a launch on several nodes, from each node's report. Every node works out the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

from swiftguard.core import Outcome, Setup
from swiftguard.diagnose import advise
from swiftguard.nodes.messages import Report
from swiftguard.runtime.shared.knobs import KNOBS, SAVERS, Settings
from swiftguard.runtime.shared.protocol import Tally

_LOST_A_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exit|DistNetworkError|Rendezvous")
_TURNED_BY_THE_GUARD = (*SAVERS, "checkpointing", "vision_checkpointing", "expandable_segments", "eval_batch_size")


def report_of(outcome: Outcome, hide: Callable[[str], str], **facts: Any) -> Report:
    failure = outcome.failure
    has_lost_a_peer = bool(_LOST_A_PEER.search(failure.message if failure else outcome.unprobed or ""))
    setup = Setup(uses=failure.setup.uses if failure else ())  # which tell the place of an OOM
    report = Report(
        failure=failure and replace(failure, message=hide(failure.message), advice=None, setup=setup),
        unprobed=outcome.unprobed and hide(outcome.unprobed),
        has_resolved=outcome.resolved is not None,
        has_checked=outcome.check is not None,
        **{name: getattr(outcome, name) for name in ("exit_code", "seconds", "peak", "limit", "step", "training")},
        **{name: getattr(outcome, name) for name in ("in_another_trainer", "survived", "tally", "settled")},
        saves_above=outcome.saves_above,
        parts=outcome.survey.parts if outcome.survey else None,
        **facts,
    )
    return replace(report, is_a_consequence=report.is_a_consequence or has_lost_a_peer)


def first_to_fail(reports: Sequence[Report]) -> int | None:
    """The node with the cause. The others have seen only a broken connection, or have been ended."""
    has_run_long_enough = any(report.ends_the_launch and not _has_failed(report) for report in reports)
    failed = [
        place
        for place, report in enumerate(reports)
        if _has_failed(report) and (_ran_out(report) or not has_run_long_enough)
    ]
    return min(failed, key=lambda place: (not _ran_out(reports[place]), reports[place].is_a_consequence), default=None)


def _has_failed(report: Report) -> bool:
    return report.failure is not None or report.unprobed is not None


def _ran_out(report: Report) -> bool:
    return report.failure is not None and report.failure.is_oom


def pooled(own: Outcome, place: int, reports: Sequence[Report], allows: Callable[[str], bool]) -> Outcome:
    """What the trainer resolved and what the probe found are never taken from another node."""
    measured = [report for report in reports if report.limit]
    tightest = min(measured or reports, key=lambda report: (report.limit or 0) - (report.peak or 0))
    has_resolved, cause = all(report.has_resolved for report in reports), first_to_fail(reports)
    tallies = [report.tally for report in reports if report.tally]
    savers = [name for name in SAVERS if any(name in report.saves_above for report in reports)]
    outcome = Outcome(
        own.trial,
        own.launch,
        exit_code=None if reports[0].is_probed else 0,
        seconds=max(report.seconds for report in reports),
        peak=tightest.peak,
        limit=tightest.limit,
        step=max((report.step for report in reports if report.step is not None), default=None),
        resolved=own.resolved if has_resolved else None,
        ranks=own.ranks if has_resolved else None,
        training=max(report.training for report in reports),
        timeline=own.timeline,
        check=own.check if all(report.has_checked for report in reports) else None,
        tally=Tally(max(t.split for t in tallies), max(t.redone for t in tallies)) if tallies else None,
        settled=_settled(own.resolved or own.trial.settings, reports, allows),
        saves_above={name: min(r.saves_above[name] for r in reports if name in r.saves_above) for name in savers},
    )
    if cause is not None:
        return _failed(outcome, reports, reports[cause], own if cause == place else None)
    if own.survey:
        parts = max(filter(None, (report.parts for report in reports)), key=lambda found: sum(astuple(found)))
        limit = min((report.limit for report in measured if report.limit), default=None)
        return replace(outcome, survey=replace(own.survey, parts=parts), limit=limit)
    return replace(outcome, finding=own.finding)


def _failed(outcome: Outcome, reports: Sequence[Report], cause: Report, own: Outcome | None) -> Outcome:
    failure = cause.failure
    if failure is not None:  # only rank 0 prints the steps
        failure = own.failure if own and own.failure else replace(failure, advice=advise(failure))
        failure = failure if failure.step is not None or cause.is_probed else replace(failure, step=outcome.step)
    return replace(
        outcome,
        failure=failure,
        unprobed=cause.unprobed,
        exit_code=cause.exit_code,
        peak=cause.peak,
        limit=min((report.limit for report in reports if report.limit), default=None),
        in_another_trainer=cause.in_another_trainer,
        survived=all(not r.ends_the_launch and (r.survived or not _has_failed(r)) for r in reports),
    )


def _settled(ran: Settings, reports: Sequence[Report], allows: Callable[[str], bool]) -> Settings | None:
    """The leanest that any node's guard came to, as far as this node's own could have."""
    settled = ran
    for other in filter(None, (report.settled for report in reports)):
        is_smaller = 0 < other.batch_size < settled.batch_size and ran.batch_size % other.batch_size == 0
        if is_smaller and allows("batch_size") and allows("grad_accum"):
            settled = settled.with_batch(other.batch_size)
        for name in filter(allows, _TURNED_BY_THE_GUARD):
            if KNOBS[name].is_leaner(getattr(other, name), getattr(settled, name)) and other.eval_batch_size > 0:
                settled = settled.with_values_of(other, [name])
    return settled if settled != ran else None
