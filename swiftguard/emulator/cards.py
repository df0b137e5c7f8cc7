"""The cards of an emulated machine, and the variables that put a command on them."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from swiftguard.core import MIB
from swiftguard.emulator import build

NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST = 3, 4, 15  # NVML's errors
_SIZES = struct.Struct("8Q")  # one for each card. The ledger begins with the peaks, then what the neighbours hold


@dataclass(frozen=True)
class Card:
    mib: int
    neighbour_mib: int = 0
    # What lies outside torch's allocator. These are typical figures, not measured ones.
    driver_share: float = 1 / 90
    context_mib: int = 416  # taken by a process when it first uses the card
    kernels_mib: int = 96  # and at its first kernel launch
    parent: int = -1  # for a MIG instance, its card's place in the list
    pid_offset: int = 0  # in a container, NVML lists the host's process ids
    has_virtual_memory: bool = True  # expandable segments need it, and some virtual GPUs lack it
    handle_error: int = 0  # NVML's answer when asked for the card. CUDA then leaves the card out
    memory_error: int = 0
    processes_error: int = 0
    release_seconds: float = 0  # from a dead process's last allocation until its memory is free

    @property
    def usable_mib(self) -> int:
        return self.mib - 2 * round(self.mib * self.driver_share / 2)

    def line(self) -> str:
        sizes = [mib * MIB for mib in (self.mib, self.usable_mib, self.context_mib, self.kernels_mib)]
        errors = [self.handle_error, self.memory_error, self.processes_error]
        values = [*sizes, self.parent, self.pid_offset, int(self.has_virtual_memory), *errors, self.release_seconds]
        return " ".join(map(str, values))


class Emulator:
    """Its state is in `folder`, which all processes on the cards share."""

    def __init__(self, folder: str | Path, *cards: Card) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._ledger = self.folder / "ledger"
        self._ledger.write_bytes(bytes(2 * _SIZES.size))
        self.install(*cards)

    def install(self, *cards: Card) -> None:
        """Processes that are running keep the cards that they saw, but meet the new neighbours."""
        self.cards = cards
        (self.folder / "cards").write_text("".join(f"{card.line()}\n" for card in cards))
        with self._ledger.open("r+b") as ledger:
            ledger.seek(_SIZES.size)
            ledger.write(struct.pack(f"{len(cards)}Q", *(card.neighbour_mib * MIB for card in cards)))

    def remove_driver(self) -> None:
        (self.folder / "cards").unlink()

    def peaks(self) -> tuple[int, ...]:
        """The most that was ever in use on each card, cached memory and neighbours included."""
        return _SIZES.unpack_from(self._ledger.read_bytes())[: len(self.cards)]

    def readings(self) -> int:
        """How often NVML has been asked for a card's memory."""
        return int.from_bytes(self._ledger.read_bytes()[2 * _SIZES.size :][:8], "little")

    def with_nvml(self, env: dict[str, str]) -> dict[str, str]:
        """`env` for programs that need no CUDA."""
        return env | {"EMULATED_GPU": str(self.folder)} | _put_first(env, "LD_LIBRARY_PATH", build.nvml())

    def with_cuda(self, env: dict[str, str], torch: Path, *, shapes: bool) -> dict[str, str]:
        """`env` for programs that use the torch in this folder. With `shapes`, large tensors are not computed."""
        libraries = build.cuda(torch)
        return {
            **{
                name: value
                for name, value in env.items()
                if name not in ("CUDA_VISIBLE_DEVICES", "EMULATED_GPU_SHAPES")
            },
            **_put_first(env, "LD_PRELOAD", libraries / "libcuda.so.1"),
            **_put_first(env, "LD_LIBRARY_PATH", libraries),
            **({"EMULATED_GPU_SHAPES": "1"} if shapes else {"THP_MEM_ALLOC_ENABLE": "1"}),  # far fewer page faults
            "EMULATED_GPU": str(self.folder),
            "EMULATED_GPU_OPS": str(build.ops(torch)),
            "CUDA_HOME": str(libraries),
            # Triton's kernels would do nothing.
            "TORCH_DISABLE_NATIVE_JIT": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }


def _put_first(env: dict[str, str], name: str, path: Path) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, (str(path), env.get(name))))}
