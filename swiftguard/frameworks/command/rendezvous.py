"""Where the nodes of a job find each other, as its launcher is told."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from swiftguard.core import Meeting
from swiftguard.frameworks.command.arguments import whole_number

LOOPBACK = "127.0.0.1"
STATIC_OPTIONS = ("nnodes", "node_rank", "master_addr", "master_port")
_STATIC_PORT, _C10D_PORT = "29500", "29400"
BY_DEEPSPEED = (
    "the deepspeed launcher starts its several nodes. To guard it, type this in its place on each of them: "
    "swiftguard torchrun --nnodes N --node_rank I --master_addr HOST --nproc_per_node GPUS"
)
BY_ACCELERATE = (
    "DeepSpeed's launcher starts its several nodes. To guard it, add --deepspeed_multinode_launcher standard, "
    "and type it on each of them with its own --machine_rank"
)


def of_torchrun(option: Callable[[str], str | None], nodes: int, ranks: int) -> Meeting | str:
    """Or why there is none. `option` gives the value of one of torchrun's, and `ranks` are those of a node."""
    backend, endpoint = option("rdzv_backend") or "static", option("rdzv_endpoint")
    least, _, most = (option("nnodes") or "").partition(":")
    if most not in ("", least):
        return "its number of nodes may change"
    if backend not in ("static", "c10d"):
        return f"its nodes meet through {backend}. Use the static or the c10d rendezvous"
    if backend == "c10d":
        return _meeting(*_split(endpoint or "localhost", _C10D_PORT), nodes, None, ranks)
    address = option("master_addr") or LOOPBACK, option("master_port") or _STATIC_PORT
    return _meeting(*(_split(endpoint, "") if endpoint else address), nodes, option("node_rank") or "0", ranks)


def torchrun_options(meeting: Meeting) -> dict[str, str]:
    return dict(zip(STATIC_OPTIONS, map(str, (meeting.count, meeting.place, meeting.host, meeting.port)), strict=True))


def of_ranks(variables: Mapping[str, str], ranks: int, on_this_node: int, place: str) -> Meeting | None:
    """For ranks that have a supervisor each. They can be started again only if rank 0 holds the job's own store."""
    if "TORCHELASTIC_RUN_ID" in variables or not variables.get("MASTER_ADDR"):
        return None
    port, device = (
        variables.get("MASTER_PORT", _STATIC_PORT),
        variables.get("LOCAL_RANK", variables.get("SLURM_LOCALID")),
    )
    found = _meeting(
        variables["MASTER_ADDR"], port, ranks, variables.get(place, ""), on_this_node, whole_number(device)
    )
    return found if isinstance(found, Meeting) else None


def _split(endpoint: str, default_port: str) -> tuple[str, str]:
    host, colon, port = endpoint.rpartition(":")
    return (host, port) if colon and "]" not in port else (endpoint, default_port)


def _meeting(
    host: str, port: str, count: int, place: str | None, ranks: int, device: int | None = None
) -> Meeting | str:
    number, index = whole_number(port), whole_number(place)
    if number is None or not 0 < number < 65536:
        return f"it runs on several nodes, and {port!r} is no fixed port"
    if place is not None and index not in range(count):
        return f"it runs on {count} nodes, and {place!r} is not the rank of one"
    return Meeting(host.strip("[]"), number, count, index, ranks, device)
