"""One job on several nodes. Each plans for itself from the pooled outcomes, and goes on only if all plan the same.

So what a node launches, its own planner has chosen under its own limits.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from swiftguard.core import Job, Mode, Outcome, Policy, Trial, Verdict
from swiftguard.nodes import terms
from swiftguard.nodes.headway import Headway
from swiftguard.nodes.messages import Said, Saved, digest
from swiftguard.nodes.peers import Lost, Peers, Silent
from swiftguard.report import wording
from swiftguard.report.console import Console
from swiftguard.run import pooling
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.resolved import ResolvedJob
from swiftguard.run.team import Disagreement, Team
from swiftguard.runtime.shared.losses import is_within_budget
from swiftguard.search.candidates import Candidates
from swiftguard.search.history import History
from swiftguard.supervise import Interrupted, Launch, Signals

# A node with no swiftguard has started its launcher meanwhile. That waits 900 s for this one, but under c10d only 60.
_MEETING_SECONDS, _C10D_MEETING_SECONDS = 120, 45
_ROUND_SECONDS = 600  # for a node that is running no launch


class SeveralNodes(Team):
    def __init__(self, peers: Peers, signals: Signals, console: Console) -> None:
        self.size, self.has_met = peers.count, False
        self._peers, self._signals, self._console = peers, signals, console
        self._allows: Callable[[str], bool] = lambda _: False
        self._held: set[tuple[int, int]] = set()
        self._ended: Launch | None = None
        self._step_elsewhere: int | None = None
        self._step_began = 0.0
        self._headway = Headway(time.monotonic())

    def meet(self, job: Job, policy: Policy, seconds: float | None) -> tuple[Job, Policy]:
        """What holds for all. Raises Lost if they cannot keep in touch, and Disagreement if they differ."""
        assert job.meeting is not None
        seconds = seconds or (_C10D_MEETING_SECONDS if job.meeting.place is None else _MEETING_SECONDS)
        self._console.say(f"waiting up to {seconds:g} s for swiftguard on all {self.size} nodes")
        own = terms.terms_of(job, policy)
        everyones = [said.terms for said in self._peers.gather(self._pause, seconds, terms=own) if said.terms]
        self._peers.gather(self._pause, _ROUND_SECONDS, digest="")  # none has given up in the meantime
        if not terms.have_one_version(everyones):  # their later rounds and messages need not go together
            raise Lost("the nodes have different versions of swiftguard")
        self.name, self.has_met = "n" if job.meeting.place is None else f"n{job.meeting.place}", True
        if difference := terms.difference(everyones, own):
            raise Disagreement(difference)
        job, policy = terms.strictest(job, policy, everyones)
        self._allows = Candidates(job, policy).allows
        self._console.say(f"all {self.size} nodes are guarded together; this is node {self._peers.place}")
        return job, policy

    def all_have(self, *values: object) -> bool:
        return len({said.digest for said in self._gather(digest=digest(*values))}) == 1

    def least(self, limit: int | None) -> int | None:
        return min(filter(None, (said.limit for said in self._gather(limit=limit or 0))), default=None)

    def agree(self, step: Trial | Verdict, resolved: ResolvedJob, policy: Policy, outcomes: Sequence[Outcome]) -> None:
        if resolved.job.unsearchable:
            return
        plan = (step.mode, step.work) if isinstance(step, Trial) else (step.status, step.budget, step.saves_above)
        is_final = isinstance(step, Verdict) or step.mode is Mode.REAL
        is_allowed = True
        if is_final and step.settings and not policy.asks_first:  # several nodes then train on no loss at all
            loss = History(resolved.job, policy, outcomes).loss_of(step.settings)
            is_allowed = not loss.rows or is_within_budget(loss, policy)  # the planner went by the first rank's rows
        understood = resolved.original, resolved.weighting, resolved.by_flags
        if not self.all_have(step.settings, step.plan, plan, understood, is_allowed) or not is_allowed:
            raise Disagreement("the nodes' trainers resolve other settings, or see other data")

    def wait_for_all(self, launch: int) -> None:
        if not self.all_have(launch):
            raise Disagreement("the nodes have lost count of each other's launches")
        self._headway = Headway(time.monotonic())

    def watch(self, process: Launch) -> None:
        if self._ended is process:
            return
        self._follow_the_steps(process)
        loss, reports = self._peers.loss(), [said.report for said in self._peers.ahead() if said.report]
        if sum(report.has_finished for report in reports) == self.size - 1:  # it waits for none, and may be saving
            return
        if isinstance(loss, Silent) and self._headway.may_be_training(time.monotonic()):
            loss = None
        if loss or any(report.ends_the_launch for report in reports):
            self._ended = process
            process.end_soon(gently=bool(loss and loss.stopped_with is not None))

    def is_any_at_work(self, is_at_work: bool) -> bool:
        return self._peers.share_work(is_at_work) or is_at_work

    def _follow_the_steps(self, process: Launch) -> None:
        """Only one node shows them. Another that has caught an OOM is then silent, and would seem to hang."""
        step, now = self._peers.share_step(process.scanner.step), time.monotonic()
        self._headway.note(process.scanner.step, step, now)
        if step != self._step_elsewhere:
            if step and self._step_elsewhere:
                process.note_step_elsewhere(now - self._step_began)
            self._step_elsewhere, self._step_began = step, now

    def pooled(self, outcome: Outcome, process: Launch, wait: Callable[[], object], is_probed: bool) -> Outcome:
        report = pooling.report_of(
            outcome,
            self._console.hide,
            ends_the_launch=process.is_over and not (outcome.passed and process.tree.exit_code == 0),
            is_a_consequence=self._ended is process,
            is_probed=is_probed,
        )
        try:
            with self._stopping_together():
                reports = [said.report for said in self._peers.gather(wait, report=report) if said.report]
        except Lost as loss:
            if not (outcome.passed and outcome.trial.mode is Mode.REAL):
                raise
            self._console.warn(f"{loss}, but the training has finished on this node")
            return outcome
        place, cause = self._peers.place or 0, pooling.first_to_fail(reports)
        whole = pooling.pooled(outcome, place, reports, self._allows)
        if cause not in (None, place) and whole.failure and not whole.survived:
            self._console.say(f"node {cause} failed: {wording.failure(whole.failure)}", "red")
        if len({report.is_probed for report in reports}) > 1 and not whole.failure:
            raise Disagreement("the probe did not attach on every node")
        return whole

    def compare_checkpoints(self, own: Callable[[], Mapping[Checkpoint, Sequence[int]]], ranks: int) -> None:
        saved = tuple(Saved(found.launch, found.step, tuple(has)) for found, has in own().items())
        nodes = [{(s.launch, s.step): s.ranks for s in said.saved or ()} for said in self._gather(saved=saved)]
        everywhere = set(nodes[0]).intersection(*nodes)
        self._held = {key for key in everywhere if set(range(ranks)) <= {r for node in nodes for r in node[key]}}

    def all_hold(self, checkpoint: Checkpoint) -> bool:
        return (checkpoint.launch, checkpoint.step) in self._held

    def _gather(self, **word: Any) -> list[Said]:
        with self._stopping_together():
            return self._peers.gather(self._pause, _ROUND_SECONDS, **word)

    def _pause(self) -> None:
        self._signals.raise_if_stopped()
        time.sleep(0.005)

    @contextlib.contextmanager
    def _stopping_together(self) -> Iterator[None]:
        try:
            yield
        except Lost as loss:
            if loss.stopped_with is None:
                raise Lost(f"{loss}, so this node has stopped too") from None
            self._console.say(f"{loss}, so this node has stopped too", "yellow")
            raise Interrupted(loss.stopped_with) from None
