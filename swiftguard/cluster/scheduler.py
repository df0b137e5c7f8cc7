"""Each search as a Ray task that reserves its target's devices."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from swiftguard.cluster import runner
from swiftguard.cluster.findings import Finding, Part, Search
from swiftguard.cluster.gang import Gang
from swiftguard.cluster.plan import Target
from swiftguard.report.results import CONCLUSIVE, ERROR, UNSCHEDULABLE
from swiftguard.store.secrets import Secrets

MAX_ATTEMPTS = 3
_NODE_POLL_SECONDS = 2
Resources = Mapping[str, float]


def search_task(search: Search, environ: Mapping[str, str] | None, part: Part | None = None) -> Finding:
    finding = None if part else search.stored()  # an attempt may have been lost after it was done
    if finding is None:
        devices = ",".join(map(str, ray.get_gpu_ids()))
        finding = runner.run(search, {**(environ or os.environ), "CUDA_VISIBLE_DEVICES": devices}, part)
        finding = replace(finding, node=os.uname().nodename)
        if part is None or (part.meeting.place == 0 and finding.status in CONCLUSIVE):  # else another was lost, maybe
            search.store(finding)
    return finding


class Scheduler:
    def __init__(self, environ: Mapping[str, str] | None, node_wait: float, warn: Callable[[str], None]) -> None:
        """Trainers get `environ`, or else their node's. A target may go unserved for `node_wait` seconds."""
        self.attempts: Counter[str] = Counter()
        self._environ = environ and ray.put(environ)
        self._node_wait = node_wait
        self._warn = warn
        # Ray's own retries have no bound when its memory monitor kills. A worker never opens a GPU, so it is reused.
        self._task = ray.remote(max_retries=0, max_calls=0)(search_task)
        self._pending: dict[Any, Search] = {}
        self._gangs: dict[str, Gang] = {}
        self._unserved_since: dict[Target, float] = {}
        self._nodes: list[Resources] = []

    def run(self, searches: Sequence[Search], on_tick: Callable[[], None]) -> Iterator[tuple[Search, Finding]]:
        """One finding for each search, as they come."""
        self._nodes, polled = _living_nodes(), time.monotonic()
        # The widest first: single GPUs fill the gaps that they leave, but would never leave room for them.
        for search in sorted(searches, key=lambda search: (-search.pair.target.nodes, -search.pair.target.gpus)):
            if self._node_wait or self._is_served(search.pair.target):
                self._submit(search)  # what cannot be placed yet is what makes an autoscaler add a node
            else:
                yield search, self._unschedulable(search.pair.target)
        while self._pending:
            for reference in ray.wait(list(self._pending), timeout=0.5)[0]:
                search = self._pending.pop(reference)
                if finding := self._collect(search, reference):
                    yield search, finding
            if time.monotonic() - polled > _NODE_POLL_SECONDS:
                self._nodes, polled = _living_nodes(), time.monotonic()
                yield from self._give_up_on_unserved()
            on_tick()

    def _submit(self, search: Search) -> None:
        target = search.pair.target
        needs = _needs(target)
        if target.memory_limit and not target.gpus:  # host memory is the device, so searches must not share it
            most = max((node.get("memory", 0) for node in self._nodes if node.get("CPU")), default=0)
            needs |= {"memory": int(min(target.memory_limit, most))} if most else {}
        self.attempts[search.pair.name] += 1

        def start(part: Part | None = None, **options: Any) -> Any:
            task = self._task.options(name=search.pair.name, **_as_options(needs), **options)
            return task.remote(search, self._environ, part)

        if target.nodes == 1:
            self._pending[start()] = search
        else:
            gang = self._gangs[search.pair.name] = Gang(search, needs, start)
            self._pending[gang.awaited] = search

    def _release(self, search: Search) -> None:
        if gang := self._gangs.pop(search.pair.name, None):
            gang.release()

    def _collect(self, search: Search, reference: Any) -> Finding | None:
        gang = self._gangs.get(search.pair.name)
        try:
            finding: Finding | None = gang.advance() if gang else ray.get(reference)
            if gang and finding is None:
                self._pending[gang.awaited] = search
            else:
                self._release(search)
            return finding
        except ray.exceptions.RayError as error:
            self._release(search)
            cause = getattr(error, "cause", error)
            reason = Secrets(search.pair.job.command, os.environ).hide(str(cause).strip().partition("\n")[0][:300])
            if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(cause, runner.Lost):
                return Finding(ERROR, f"its task failed: {reason}")
        if self.attempts[search.pair.name] >= MAX_ATTEMPTS:
            return Finding(ERROR, f"it was lost with its worker or node {MAX_ATTEMPTS} times: {reason}")
        self._warn(f"{search.pair.name} was lost with its worker or node, and is run again")
        self._submit(search)
        return None

    def _give_up_on_unserved(self) -> Iterator[tuple[Search, Finding]]:
        now, before = time.monotonic(), self._unserved_since
        targets = {search.pair.target for search in self._pending.values()}
        self._unserved_since = {target: before.get(target, now) for target in targets if not self._is_served(target)}
        for target in self._unserved_since.keys() - before.keys():
            self._warn(f"no node serves the target {target.name}: waiting up to {self._node_wait:g} s for one")
        for reference, search in list(self._pending.items()):
            if now - self._unserved_since.get(search.pair.target, now) > self._node_wait:
                ray.cancel(reference)
                self._release(search)
                del self._pending[reference]
                yield search, search.stored() or self._unschedulable(search.pair.target)

    def _is_served(self, target: Target) -> bool:
        needs = _needs(target).items()
        serving = (all(node.get(name, 0) >= amount for name, amount in needs) for node in self._nodes)
        return sum(serving) >= target.nodes

    def _unschedulable(self, target: Target) -> Finding:
        wanted = f"{target.gpus} × {target.accelerator or 'GPU'}" if target.gpus else "a CPU for tasks"
        offers = sorted({_describe_gpus(node) for node in self._nodes if node.get("GPU")})
        lack = "no node has" if target.nodes == 1 else f"fewer than {target.nodes} nodes have"
        return Finding(UNSCHEDULABLE, f"{lack} {wanted}; the nodes have {', '.join(offers) or 'no GPU'}")


def _needs(target: Target) -> dict[str, float]:
    """Of each of its nodes."""
    kind = {f"accelerator_type:{target.accelerator}": 0.001} if target.accelerator else {}  # as much as Ray would ask
    return {"GPU": target.gpus, **kind} if target.gpus else {"CPU": 1}


def _as_options(needs: Resources) -> dict[str, Any]:
    own = {"num_gpus": needs.get("GPU", 0), "num_cpus": needs.get("CPU", 0), "memory": needs.get("memory")}
    return {**own, "resources": {name: needs[name] for name in needs.keys() - {"GPU", "CPU", "memory"}}}


def _living_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _describe_gpus(node: Resources) -> str:
    kinds = (name.partition(":")[2] for name in node if name.startswith("accelerator_type:"))
    return f"{node['GPU']:g} × {next(kinds, 'GPU')}"
