"""A job on several nodes, from the meeting of its supervisors to their parting. Where that fails, it runs as typed."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Mapping
from dataclasses import replace

from swiftguard.core import EXIT_OWN_ERROR, Job, Meeting, UserError
from swiftguard.frameworks import TrainingCommand
from swiftguard.nodes.links import key_of
from swiftguard.nodes.peers import Lost, Peers
from swiftguard.nodes.store import SocketStore
from swiftguard.report.console import Console
from swiftguard.run.request import Request, Result
from swiftguard.run.several_nodes import SeveralNodes
from swiftguard.run.team import Disagreement, Team
from swiftguard.supervise import Interrupted, Signals


def run_together(
    training: TrainingCommand,
    job: Job,
    request: Request,
    environ: Mapping[str, str],
    signals: Signals,
    console: Console,
    run: Callable[[Job, Request, Team], Result],
) -> Result:
    def as_typed(reason: object, team: Team) -> Result:
        if not request.policy.train:
            raise UserError(f"this command cannot be searched: {reason}.")
        console.say(f"it runs once as typed: {reason}", "yellow")
        return run(replace(job, unsearchable=str(reason)), request, team)

    def with_all(team: SeveralNodes) -> Result:
        try:
            joint, policy = team.meet(job, request.policy, request.peer_wait)
            if policy.train and not training.saves_on_each_node:
                console.say(
                    "to resume after an OOM, the nodes need a shared output folder, or --save_on_each_node true"
                )
            return run(joint, replace(request, policy=policy), team)
        except Disagreement as disagreement:  # they stay in touch, so that one's failure still ends the others
            return as_typed(disagreement, team)

    meeting = job.meeting
    assert meeting is not None
    try:
        store = _open_store(meeting, request, {**environ, **job.command.env})
    except Lost as loss:
        return as_typed(loss, Team())
    peers = Peers(store, f"swiftguard/{meeting.port}", meeting.count, meeting.place)
    team, result = SeveralNodes(peers, signals, console), Result(EXIT_OWN_ERROR)
    try:
        result = with_all(team)
        return result
    except Interrupted as interrupted:
        result = Result(interrupted.exit_code)
        return result
    except Lost as loss:
        if team.has_met:
            raise
        reason = str(loss)
        if store.listens_on and ipaddress.ip_address(store.listens_on).is_loopback:
            reason += f". No other machine reaches {store.listens_on}: give node 0 the master address that they use"
    finally:
        peers.leave(result.exit_code, was_stopped=signals.stop is not None)
    return as_typed(reason, Team())


def _open_store(meeting: Meeting, request: Request, environ: Mapping[str, str]) -> SocketStore:
    port = request.peer_port or meeting.port + 1
    if port == meeting.port or port > 65535:
        raise Lost(f"--peer-port cannot be {port}")
    hosts = None if meeting.place is None else meeting.place == 0
    return SocketStore(meeting.host, port, key_of(meeting, environ), hosts=hosts)
