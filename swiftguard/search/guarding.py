"""Which way a command goes: guarded in its step or not, and rehearsed in its own launch or in another."""

from __future__ import annotations

from swiftguard.core import Job, Policy


def why_unguarded(job: Job, policy: Policy) -> str | None:
    return (job.unsearchable or job.why_unguarded) if policy.step_guard else "--no-step-guard was given"


def why_throwaway(job: Job, policy: Policy) -> str | None:
    """Why a rehearsal cannot be part of the real launch."""
    return (why_unguarded(job, policy) or job.why_throwaway) if policy.train else "no training is to follow"
