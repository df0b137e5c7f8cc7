"""A search on several nodes: a placement group holds a share of each, and a task on each runs that node's part."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from swiftguard.cluster.findings import Finding, Part, Search
from swiftguard.core import Meeting
from swiftguard.report.results import ERROR, TIMED_OUT
from swiftguard.run.placement import free_ports

_PARTING_SECONDS = 20  # the parts end together, so one that takes longer is stuck


def _address(search: Search) -> Finding | tuple[str, list[int]]:
    """Runs on the first node, once the group is placed. An attempt may have been lost after it was done."""
    return search.stored() or (ray.util.get_node_ip_address(), free_ports(2))


class Gang:
    def __init__(self, search: Search, bundle: Mapping[str, float], start: Callable[..., Any]) -> None:
        """`start` submits a part's task, with the given options."""
        self._search = search
        self._start = start
        self._group = ray.util.placement_group([dict(bundle)] * search.pair.target.nodes, "STRICT_SPREAD")
        self._parts: list[Any] = []
        task = ray.remote(max_retries=0, num_cpus=0)(_address)
        self.awaited = task.options(scheduling_strategy=self._on(0)).remote(search)

    def advance(self) -> Finding | None:
        """Once `awaited` is ready. None: there is a new one. Raises Ray's error if any part was lost."""
        first = ray.get(self.awaited)
        if isinstance(first, Finding):
            ended = (
                ray.wait(self._parts, num_returns=len(self._parts), timeout=_PARTING_SECONDS)[0] if self._parts else []
            )
            parts = [first, *ray.get(ended)]
            hosts = dict.fromkeys(part.node for part in parts if part.node)
            return replace(_of_all(parts), node=", ".join(hosts) or None)
        (host, (port, peer_port)), target = first, self._search.pair.target
        key = secrets.token_hex()
        for place in range(target.nodes):
            part = Part(Meeting(host, port, target.nodes, place, max(target.gpus, 1)), peer_port, key)
            self._parts.append(self._start(part, scheduling_strategy=self._on(place)))
        self.awaited = self._parts[0]
        return None

    def release(self) -> None:
        """That also ends its tasks."""
        ray.util.remove_placement_group(self._group)

    def _on(self, place: int) -> Any:
        return PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=place)


def _of_all(parts: list[Finding]) -> Finding:
    """The first node's, unless it only saw another go: then the one that ran out of time, or that ended first."""
    if parts[0].status != ERROR:
        return parts[0]
    failed = (found for found in parts if found.status in (ERROR, TIMED_OUT))
    return min(failed, key=lambda found: (found.status != TIMED_OUT, found.seconds))
