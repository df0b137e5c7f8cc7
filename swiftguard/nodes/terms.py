"""What the nodes must have in common to be searched together, and the strictest of what their users allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from swiftguard import __version__
from swiftguard.core import Job, Policy
from swiftguard.nodes.messages import Terms, digest
from swiftguard.runtime.shared.knobs import KNOBS

_VERSION = "the version of swiftguard"
_OF_THE_JOB = (
    *("framework", "task", "world_size", "data_parallel", "on_cpu", "on_cuda", "truncation", "packing", "streams"),
    *("evaluates", "max_steps", "set_in_code", "may_not_train", "unrehearsable", "why_unguarded", "why_throwaway"),
)


def terms_of(job: Job, policy: Policy) -> Terms:
    facts = {
        _VERSION: __version__,
        **vars(job.settings),
        **{name: getattr(job, name) for name in _OF_THE_JOB},
        "the subcommand": policy.train,
        "--no-rehearse": policy.rehearse,
        "--no-step-guard": policy.step_guard,
        "--fastest": policy.fastest,
    }
    return Terms(
        {name: digest(value) for name, value in facts.items()},
        tuple(job.fixed),
        policy.keep,
        policy.headroom,
        policy.max_data_loss,
        policy.max_token_loss,
        policy.min_length,
        policy.min_pixels,
        policy.max_trials,
        policy.asks_first,
    )


def have_one_version(everyones: Sequence[Terms]) -> bool:
    return len({terms.facts.get(_VERSION) for terms in everyones}) == 1


def difference(everyones: Sequence[Terms], own: Terms) -> str | None:
    first = everyones[0].facts
    for place, terms in enumerate(everyones):
        if names := [name for name in own.facts if terms.facts.get(name) != first.get(name)]:
            return f"node {place} and node 0 differ in {', '.join(names)}"
    return None


def strictest(job: Job, policy: Policy, everyones: Sequence[Terms]) -> tuple[Job, Policy]:
    """`everyones` has this node's own, so no other's can allow more."""
    fixed = {name: f"node {p} cannot change it" for p, t in enumerate(everyones) for name in t.fixed if name in KNOBS}
    stages = () if "offload" in fixed else job.offload_stages
    token_losses = (terms.max_token_loss for terms in everyones if terms.max_token_loss is not None)
    return replace(job, fixed={**fixed, **job.fixed}, offload_stages=stages), replace(
        policy,
        keep=tuple(name for name in KNOBS if any(name in terms.keep for terms in everyones)),
        headroom=max(terms.headroom for terms in everyones),
        max_data_loss=min(terms.max_data_loss for terms in everyones),
        max_token_loss=min(token_losses, default=None),
        min_length=max(terms.min_length for terms in everyones),
        min_pixels=max(terms.min_pixels for terms in everyones),
        max_trials=min(terms.max_trials for terms in everyones),
        asks_first=any(terms.asks_first for terms in everyones),
    )
