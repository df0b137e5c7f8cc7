"""Without expandable segments, torch's allocator needs more than it has allocated. Is there room for that?"""

from __future__ import annotations

from dataclasses import replace

from swiftguard.core import Job, Verdict
from swiftguard.search.history import History
from swiftguard.search.memory.predictor import allowance

_UNSEEN = 0.2  # of the limit: the most that split segments have been seen to strand


def may_fragment(job: Job, verdict: Verdict) -> bool:
    """Whether fragmentation can take more than the room that the verdict's peak leaves."""
    if verdict.settings is None or not verdict.peak or not verdict.limit:
        return False
    stranded = allowance(job, verdict.settings, verdict.transient or round(verdict.limit * _UNSEEN))
    return stranded > max(0, verdict.limit - verdict.peak)


def with_allocator_settled(history: History, fits: Verdict) -> Verdict:
    """A typed command with room to spare keeps its own allocator. Where that may not hold, the evidence says so."""
    job, original = history.job, history.original
    if fits.settings == history.baseline != original and fits.limit and not history.known_to_oom(original):
        # The typed allocator has not run, so what loading the model strands under it is unknown too.
        unseen = max(fits.transient or 0, round(fits.limit * _UNSEEN))
        if not may_fragment(job, replace(fits, settings=original, transient=unseen)):
            return replace(fits, settings=original)
    is_overstated = fits.evidence == "worst-case" and may_fragment(job, fits)
    return replace(fits, evidence="first-steps") if is_overstated else fits
