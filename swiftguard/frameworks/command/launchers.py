"""What starts the ranks: python, torchrun, accelerate launch, deepspeed."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from swiftguard.core import Meeting
from swiftguard.frameworks.command.arguments import whole_number
from swiftguard.frameworks.command.files import ConfigFile, SideFiles, absolute, head_of
from swiftguard.frameworks.command.flags import Flag, Flags
from swiftguard.frameworks.command.topology import (
    LOOPBACK,
    Topology,
    count_devices,
    read_count,
    torchrun_options,
    torchrun_topology,
)
from swiftguard.frameworks.command.wrappers import CommandEnvironment

PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# For a torchrun that the trainer's own program starts: --standalone, with which the system chooses a free port.
STANDALONE_VARIABLES = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": LOOPBACK}
_NODES_BY_DEEPSPEED = (
    "the deepspeed launcher starts its several nodes. To guard it, type this in its place on each of them: "
    "swiftguard torchrun --nnodes N --node_rank I --master_addr HOST --nproc_per_node GPUS"
)
_NODES_BY_ACCELERATE = (
    "DeepSpeed's launcher starts its several nodes. To guard it, add --deepspeed_multinode_launcher standard, "
    "and type it on each of them with its own --machine_rank"
)


@dataclass
class Launcher:
    """No launcher: the program is the one process."""

    head: list[str]  # up to the launcher's options
    target: list[str]  # the script, `-m` and a module, or `swift`
    options: Flags = field(default_factory=Flags)
    is_module: bool = False
    config: ConfigFile | None = None  # its own

    SWITCHES: ClassVar[frozenset[str]] = frozenset()

    @property
    def program(self) -> str:
        """The executable whose Python runs the trainer."""
        return (self.head or self.target)[0]

    @property
    def distributes(self) -> bool:
        return type(self) is not Launcher

    def load(self, environment: CommandEnvironment, problems: list[str]) -> None:
        """Reads the launcher's own files, once the command is known to train."""

    def topology(self, variables: Mapping[str, str], gpus: int | None, problems: list[str]) -> Topology:
        return Topology()

    def with_ranks(self, ranks: int, port: int | None) -> Launcher:
        """A launcher of that many ranks on this node alone, on whatever devices it is shown."""
        head = [*self.head, "-m", "torch.distributed.run"] if self.head else ["torchrun"]
        options = Flags([Flag("-m")] if self.is_module else [])
        return Torchrun(head, self.target[-1:], options, self.is_module).with_ranks(ranks, port)

    def join(self, meeting: Meeting) -> None:
        """After `with_ranks`: makes this node one of several, if the launcher can."""

    def without_deepspeed(self) -> Launcher:
        """Nor FSDP: neither runs on the CPU."""
        return self

    def words(self, side: SideFiles) -> list[str]:
        return [*self.head, *self.options.words(), *self.target]


class Torchrun(Launcher):
    SWITCHES = frozenset({"standalone", "m", "module", "no_python", "run_path", "use_env", "virtual_local_rank"})

    def topology(self, variables: Mapping[str, str], gpus: int | None, problems: list[str]) -> Topology:
        options = {item.name: self.options.text(item.name) for item in self.options.items}
        options["nproc_per_node"] = options.get("nproc_per_node") or variables.get("PET_NPROC_PER_NODE", "1")
        options["nnodes"] = self.options.text("nnodes", "nnode") or variables.get("PET_NNODES", "1")
        visible = count_devices(variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        return torchrun_topology(options, variables, "torchrun --nproc_per_node", visible, problems)

    def with_ranks(self, ranks: int, port: int | None) -> Launcher:
        self.options.remove("standalone", "nnode", "node_rank", "local_addr")
        self.options.remove("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf")
        self.options.set("nproc_per_node", ranks)
        if port is None:
            self.options.set("standalone", [])
        else:
            self.options.set("nnodes", 1)
            self.options.set("master_addr", LOOPBACK)
            self.options.set("master_port", port)
        return self

    def join(self, meeting: Meeting) -> None:
        for name, value in torchrun_options(meeting).items():
            self.options.set(name, value)


class DeepSpeedRunner(Launcher):
    SWITCHES = frozenset(
        {"module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "q", "quiet"}
        | {"bind_cores_to_rank", "elastic_training"}
    )

    hosts: Mapping[str, int] = {}  # the hostfile's slots

    def load(self, environment: CommandEnvironment, problems: list[str]) -> None:
        path = absolute(self.options.text("hostfile", "H") or "/job/hostfile", environment.cwd)
        text = head_of(path, 1 << 20).decode(errors="replace")
        self.hosts = {host: int(slots) for host, slots in re.findall(r"(?m)^\s*([^#\s]+)\s+slots=(\d{1,6})", text)}

    def topology(self, variables: Mapping[str, str], gpus: int | None, problems: list[str]) -> Topology:
        include, exclude = self.options.text("include", "i"), self.options.text("exclude", "e")
        limit = self.options.text("num_gpus", "num_accelerators")
        limit = None if limit == "-1" else limit
        if not (self.hosts or include or exclude or limit):
            visible = count_devices(variables.get("CUDA_VISIBLE_DEVICES"), gpus)
            return Topology(visible or 1, origin="deepspeed: one rank for each visible GPU")
        # Any of these options makes the runner discard CUDA_VISIBLE_DEVICES.
        hosts = self.hosts or {"localhost": gpus or 1}
        slots = {host: [str(slot) for slot in range(count)] for host, count in hosts.items()}
        if include:
            slots = {host: chosen or slots.get(host, ["0"]) for host, chosen in _host_slots(include).items()}
        for host, dropped in _host_slots(exclude or "").items():
            slots[host] = [slot for slot in slots.get(host, []) if dropped and slot not in dropped]
        nodes = [chosen for chosen in slots.values() if chosen] or [["0"]]
        if (most_nodes := whole_number(self.options.text("num_nodes")) or 0) > 0:
            nodes = nodes[:most_nodes]
        per_node = read_count(limit, "deepspeed --num_gpus", problems) if limit else len(nodes[0])
        devices = map(str, range(min(per_node, 1024))) if limit else nodes[0]
        option = "--include" if include else "--num_gpus" if limit else "--exclude" if exclude else "--hostfile"
        return Topology(per_node, len(nodes), f"deepspeed {option}", ",".join(devices), rendezvous=_NODES_BY_DEEPSPEED)

    def with_ranks(self, ranks: int, port: int | None) -> Launcher:
        if port is not None:
            self.options.remove("include", "i", "exclude", "e", "num_gpus", "num_accelerators", "num_nodes")
            self.options.remove("hostfile", "H", "force_multi", "no_ssh", "node_rank", "launcher", "launcher_args")
            if self.hosts and os.path.exists("/job/hostfile"):
                self.options.set("hostfile", os.devnull)
            self.options.set("master_addr", LOOPBACK)
            self.options.set("master_port", port)
        return self

    def without_deepspeed(self) -> Launcher:
        options = Flags([item for item in self.options.items if item.name in ("module", "no_python")])
        return Torchrun([os.path.join(os.path.dirname(self.program), "torchrun")], self.target, options, self.is_module)


def _host_slots(text: str) -> dict[str, list[str]]:
    entries = (entry.partition(":") for entry in text.split("@") if entry)
    return {host: [slot for slot in slots.split(",") if slot] for host, _, slots in entries}


class Accelerate(Launcher):
    SWITCHES = frozenset(
        {"q", "quiet", "cpu", "multi_gpu", "tpu", "m", "module", "no_python", "debug", "same_network", "downcast_bf16"}
        | {"use_deepspeed", "use_fsdp", "use_megatron_lm", "use_parallelism_config", "use_xpu", "ipex"}
        | {"enable_cpu_affinity", "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation"}
        | {"tpu_cluster", "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval"}
    )
    MODES: ClassVar[Mapping[str, str]] = {
        "use_deepspeed": "DEEPSPEED",
        "use_fsdp": "FSDP",
        "use_megatron_lm": "MEGATRON_LM",
        "multi_gpu": "MULTI_GPU",
        "cpu": "NO",
    }

    def load(self, environment: CommandEnvironment, problems: list[str]) -> None:
        variables = environment.variables()
        cache = variables.get("XDG_CACHE_HOME") or os.path.join(variables.get("HOME", "~"), ".cache")
        home = variables.get("HF_HOME") or os.path.join(cache, "huggingface")
        typed = self.options.text("config_file", "config")
        path = absolute(typed or os.path.join(home, "accelerate", "default_config.yaml"), environment.cwd)
        if typed or (os.path.isfile(path) and not self.options.find("cpu")):
            self.config = ConfigFile.load(path, "the accelerate config", problems)
        if self.mode and not re.fullmatch(r"[A-Z_]+", self.mode):
            problems.append(f"the accelerate config has the distributed_type {self.mode!r}, which accelerate refuses")

    @property
    def mode(self) -> str | None:
        """accelerate's distributed_type; None where it goes by the number of GPUs."""
        for switch, mode in self.MODES.items():
            if self.options.find(switch):
                return mode
        # YAML reads an unquoted NO as false.
        return str(self.config.content.get("distributed_type") or "NO").upper() if self.config else None

    @property
    def distributes(self) -> bool:
        return self.mode in ("DEEPSPEED", "FSDP", "MULTI_GPU")

    def setting(self, name: str) -> str | None:
        section = self._section(name)
        in_file = None if section is None or section[name] is None else str(section[name])
        return self.options.text(name) or in_file

    def set(self, name: str, value: int | str) -> None:
        # Older versions let the file's deepspeed_config beat the options, so both must agree.
        section = self._section(name)
        if self.config and section is not None and section[name] != value:
            section[name] = value
            self.config.edited = True
        if section is None or self.options.find(name):
            self.options.set(name, value)

    def topology(self, variables: Mapping[str, str], gpus: int | None, problems: list[str]) -> Topology:
        devices = self.setting("gpu_ids")
        devices = None if devices is None or devices == "all" else devices.strip("[]").replace(" ", "")
        on_cpu = bool(self.options.find("cpu")) or self.setting("use_cpu") == "True"
        nodes = read_count(self.setting("num_machines") or 1, "accelerate's num_machines", problems)
        if self.mode == "NO" or (self.mode == "MULTI_CPU" and nodes == 1):
            return Topology(origin="accelerate, not distributed", devices=devices, on_cpu=on_cpu)
        typed = self.setting("num_processes")
        visible = count_devices(variables.get("CUDA_VISIBLE_DEVICES"), gpus)
        ranks = read_count(typed, "accelerate's num_processes", problems) if typed else visible or 1
        if self.mode is None and visible == 1:
            ranks = 1
        origin = "accelerate's num_processes" if typed else "accelerate: one rank for each visible GPU"
        topology = Topology(max(1, ranks // nodes), nodes, origin, devices, on_cpu)
        if self.mode == "MULTI_CPU":
            return replace(topology, rendezvous="MPI starts the ranks of its several nodes")
        if self.mode == "DEEPSPEED" and self.setting("deepspeed_multinode_launcher") != "standard":
            return replace(topology, rendezvous=_NODES_BY_ACCELERATE)
        host, port = self.setting("main_process_ip"), self.setting("main_process_port") or "29500"
        options = {"rdzv_endpoint": host and f"{host}:{port}", "master_port": port}
        options |= {"rdzv_backend": self.setting("rdzv_backend"), "node_rank": self.setting("machine_rank")}
        return topology.meeting_by(options, {})

    def with_ranks(self, ranks: int, port: int | None) -> Launcher:
        if port is None and self.distributes:
            return self
        if self.mode not in ("DEEPSPEED", "FSDP"):
            self._set_mode("MULTI_GPU" if ranks > 1 else "NO")
        self.options.remove("gpu_ids", "deepspeed_hostfile", "deepspeed_inclusion_filter", "deepspeed_exclusion_filter")
        owned: dict[str, int | str] = {"gpu_ids": "all", "num_machines": 1, "machine_rank": 0, "use_cpu": False}
        owned |= {"main_process_ip": LOOPBACK, "rdzv_backend": "static"}
        for name, value in owned.items():
            if self.setting(name) is not None:
                self.set(name, value)
        self.set("num_processes", ranks)
        if port is not None:
            self.set("main_process_port", port)
        return self

    def join(self, meeting: Meeting) -> None:
        if self.mode == "DEEPSPEED":
            self.set("deepspeed_multinode_launcher", "standard")
        elif self.mode != "FSDP":
            self._set_mode("MULTI_GPU")
        self.set("num_processes", meeting.count * meeting.ranks_on_the_node)
        self.set("num_machines", meeting.count)
        self.set("machine_rank", meeting.place or 0)
        self.set("main_process_ip", meeting.host)
        self.set("main_process_port", meeting.port)

    def without_deepspeed(self) -> Launcher:
        self._set_mode("NO")
        self.options.remove("deepspeed_config_file")
        return self

    def _set_mode(self, mode: str) -> None:
        if mode == self.mode and not self.options.find("cpu"):
            return
        self.options.remove(*self.MODES)
        if self.config:
            self.config.set("distributed_type", mode)
            for section in ("deepspeed_config", "fsdp_config"):
                self.config.remove(section)
            self.config.edited = True
        elif mode == "MULTI_GPU":
            self.options.set("multi_gpu", [])

    def words(self, side: SideFiles) -> list[str]:
        if self.config and self.config.edited:
            self.options.set("config" if self.options.find("config") else "config_file", self.config.copy_to(side))
        return super().words(side)

    def _section(self, name: str) -> dict[str, Any] | None:
        content = self.config.content if self.config else {}
        sections = (content, *map(content.get, ("deepspeed_config", "fsdp_config", "dynamo_config")))
        return next((section for section in sections if isinstance(section, dict) and name in section), None)


# By the name of the program or module: the launcher, and the subcommand that it needs.
LAUNCHERS: Mapping[str, tuple[type[Launcher], list[str]]] = {
    "torchrun": (Torchrun, []),
    "torch.distributed.run": (Torchrun, []),
    "torch.distributed.launch": (Torchrun, []),
    "accelerate": (Accelerate, ["launch"]),
    "accelerate.commands.accelerate_cli": (Accelerate, ["launch"]),
    "accelerate-launch": (Accelerate, []),
    "accelerate.commands.launch": (Accelerate, []),
    "deepspeed": (DeepSpeedRunner, []),
    "ds": (DeepSpeedRunner, []),
    "deepspeed.launcher.runner": (DeepSpeedRunner, []),
}


def is_launcher(program: str, programs: Collection[str]) -> bool:
    name = os.path.basename(program)
    return name in LAUNCHERS or name in programs or bool(PYTHON.fullmatch(name))


def split_launcher(words: list[str], programs: Collection[str]) -> tuple[Launcher, list[str]] | None:
    """The launcher, and the words that its target receives. None unless Python or one of `programs` is started."""
    python = _python_words(words)
    is_module = words[len(python) : len(python) + 1] == ["-m"]
    start = len(python) + is_module
    if start >= len(words) or words[start].startswith("-"):
        return None
    name = os.path.basename(words[start])
    if name in LAUNCHERS:
        kind, subcommand = LAUNCHERS[name]
        end = start + 1 + len(subcommand)
        options, rest = Flags.parse_leading(words[end:], kind.SWITCHES)
        if words[start + 1 : end] != subcommand or not rest:
            return None
        inner = len(_python_words(rest)) if options.find("no_python") else 0
        launcher = kind(words[:end], rest[: inner + 1], options, bool(options.find("m", "module")))
        return launcher, rest[inner + 1 :]
    if python or name in programs or name.endswith(".py"):
        return Launcher(python, words[len(python) : start + 1], is_module=is_module), words[start + 1 :]
    return None


def _python_words(words: list[str]) -> list[str]:
    """The interpreter and its own options, if the command starts with one."""
    if not words or not PYTHON.fullmatch(os.path.basename(words[0])):
        return []
    end = 1
    while end < len(words) and re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].*", words[end]):
        end += 2 if words[end] in ("-W", "-X") else 1
    return words[:end]
