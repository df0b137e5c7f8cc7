"""The supervisors that run one job. On one node that is this one alone, and there is nothing to agree on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from swiftguard.core import Outcome, Policy, Trial, UserError, Verdict
from swiftguard.run.checkpoints import Checkpoint
from swiftguard.run.resolved import ResolvedJob
from swiftguard.supervise import Launch


class Disagreement(UserError):
    """The nodes cannot be searched together. All of them find that out in the same round."""


class Team:
    size = 1
    name = ""  # of this member, in the key of its journal

    def all_have(self, *values: object) -> bool:
        return True

    def least(self, limit: int | None) -> int | None:
        return limit

    def agree(self, step: Trial | Verdict, resolved: ResolvedJob, policy: Policy, outcomes: Sequence[Outcome]) -> None:
        """Raises Disagreement unless every node has planned the same."""

    def wait_for_all(self, launch: int) -> None:
        """Until no process of the launch before is left on any node."""

    def watch(self, process: Launch) -> None:
        """Ends it if it would wait for a node that has given up."""

    def is_any_at_work(self, is_at_work: bool) -> bool:
        """Takes whether a rank of this node's rehearsal does more than wait, and gives that for the whole job."""
        return is_at_work

    def pooled(self, outcome: Outcome, process: Launch, wait: Callable[[], object], is_probed: bool) -> Outcome:
        """That of the whole job, from this node's."""
        return outcome

    def compare_checkpoints(self, own: Callable[[], Mapping[Checkpoint, Sequence[int]]], ranks: int) -> None:
        """`own` gives those that this node could resume from, each with the ranks whose files it has."""

    def all_hold(self, checkpoint: Checkpoint) -> bool:
        """As of the last comparison."""
        return True
