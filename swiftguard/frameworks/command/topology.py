"""How many ranks a job has, and where its nodes find each other, as its launcher is told."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from swiftguard.core import Meeting
from swiftguard.frameworks.command.arguments import whole_number

Options = Mapping[str, str | None]  # torchrun's, by name

LOOPBACK = "127.0.0.1"
_STATIC_OPTIONS = ("nnodes", "node_rank", "master_addr", "master_port")
_STATIC_PORT, _C10D_PORT = "29500", "29400"
# What each starter of ranks tells them: their number, a rank's own place, and how many share its node.
_RANK_VARIABLES = (
    ("WORLD_SIZE", ("RANK", "LOCAL_RANK"), "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_SIZE", ("OMPI_COMM_WORLD_RANK",), "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", ("MV2_COMM_WORLD_RANK",), "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", ("PMI_RANK",), "MPI_LOCALNRANKS"),
)
_SLURM_VARIABLES = ("SLURM_NTASKS", ("SLURM_PROCID",), "SLURM_NTASKS_PER_NODE")


@dataclass(frozen=True)
class Topology:
    """The ranks, and how they share the rows."""

    ranks_per_node: int = 1
    nodes: int = 1
    origin: str = "no launcher"
    devices: str | None = None  # those that the launcher selects in place of CUDA_VISIBLE_DEVICES
    on_cpu: bool = False
    started_outside: bool = False  # the command is one of the ranks
    ranks_per_row: int = 1  # that work on the same rows, by sequence or model parallelism
    replicas: int = 1  # the GPUs to each of which one process gives a micro-batch
    rendezvous: Meeting | str = "it runs on several nodes"  # or why they cannot meet

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def meeting(self) -> Meeting | None:
        return self.rendezvous if isinstance(self.rendezvous, Meeting) else None

    def meeting_by(self, options: Options, variables: Mapping[str, str]) -> Topology:
        def setting(name: str) -> str | None:
            return options.get(name) or variables.get(f"PET_{name.upper()}")

        found = _of_torchrun(setting, self.nodes, self.ranks_per_node)
        return replace(self, rendezvous=found) if self.nodes > 1 else self

    @property
    def data_parallel(self) -> int:
        return max(1, self.ranks // self.ranks_per_row) * self.replicas


def count_devices(selection: str | None, gpus: int | None) -> int | None:
    if selection is None:
        return gpus
    count = 0
    for entry in map(str.strip, selection.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        count += 1
    # On a machine with no GPU the command is taken at its word, since it is being explained for another.
    by_index = "-" not in selection
    return min(count, gpus) if gpus and by_index else count


def read_count(value: object, origin: str, problems: list[str]) -> int:
    count = whole_number(value)
    if count is None or count < 1:
        problems.append(f"{origin} is {value!r}, which is not a whole number of at least 1")
        return 1
    return count


def torchrun_topology(
    options: Options, variables: Mapping[str, str], origin: str, visible: int | None, problems: list[str]
) -> Topology:
    per_node, most_nodes = options.get("nproc_per_node", "1"), str(options.get("nnodes", "1")).rpartition(":")[2]
    if per_node in ("gpu", "auto", "cpu"):
        cores = os.cpu_count() or 1
        on_cores = per_node == "cpu" or (per_node == "auto" and visible == 0)
        per_node = str(cores if on_cores else visible or 1)
    ranks, nodes = read_count(per_node, origin, problems), read_count(most_nodes, "the node count", problems)
    return Topology(ranks, nodes, origin).meeting_by(options, variables)


def options_in(variables: Mapping[str, str]) -> dict[str, str]:
    """For a program that starts torchrun itself, and takes each option from the variable of that name."""
    return {name: variables[name.upper()] for name in ("nproc_per_node", *_STATIC_OPTIONS) if name.upper() in variables}


def torchrun_options(meeting: Meeting) -> dict[str, str]:
    return dict(zip(_STATIC_OPTIONS, map(str, (meeting.count, meeting.place, meeting.host, meeting.port)), strict=True))


def outside_topology(variables: Mapping[str, str], *, reads_slurm: bool) -> Topology | None:
    """Where the command is itself one of several ranks. Slurm's tasks are ranks only to a script that makes them so."""
    for total, places, local in (*_RANK_VARIABLES, *[_SLURM_VARIABLES] * reads_slurm):
        ranks = whole_number(variables.get(total)) or 1
        if ranks > 1 and any(variables.get(place, "").isdecimal() for place in places):
            per_node = whole_number(variables.get(local)) or ranks
            per_node = per_node if per_node > 0 and ranks % per_node == 0 else ranks
            topology = Topology(per_node, ranks // per_node, total, started_outside=True)
            # A rank of MPI cannot join its job a second time.
            is_restartable = total in ("WORLD_SIZE", "SLURM_NTASKS")
            meeting = _of_ranks(variables, ranks, per_node, places[0]) if is_restartable else None
            return replace(topology, rendezvous=meeting) if meeting else topology
    return None


def _of_torchrun(option: Callable[[str], str | None], nodes: int, ranks: int) -> Meeting | str:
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


def _of_ranks(variables: Mapping[str, str], ranks: int, on_this_node: int, place: str) -> Meeting | None:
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
