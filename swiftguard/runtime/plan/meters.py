"""Reading memory from inside the trainer. Every reading has one entry for each device of this rank."""

from __future__ import annotations

import os
import re
import resource
import threading
import time
from typing import Any, Union

import torch

from ..offload.host_memory import free_for_a_rank
from ..offload.streamed_tensor import StreamedTensor
from ..shared.protocol import Parts
from ..weights import plain_optimizer, shard_of, trained_weights
from . import gpu_limit

UNLIMITED = 1 << 60


def _address_space() -> tuple[int, int]:
    """The most that it has ever been, and how much of it is now not data. Some sandboxes give no peak."""
    with open("/proc/self/status", "rb") as file:
        sizes = {name: int(size) << 10 for name, size in re.findall(rb"Vm(\w+):\s+(\d+) kB", file.read())}
    return sizes.get(b"Peak", 0), sizes.get(b"Size", 0) - sizes.get(b"Data", 0)


def _data_segment(statm: int) -> int:
    return int(os.pread(statm, 128, 0).split()[5]) * resource.getpagesize()


class HostMeter:
    """The data segment, which is what RLIMIT_DATA limits. The kernel keeps no peak of it, so a thread samples it.

    A spike between two samples still shows if it is the highest so far, since it raises VmPeak.
    """

    def __init__(self) -> None:
        self.devices = [torch.device("cpu")]
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._peak = 0
        self._at_start = _address_space()
        self._measuring = threading.Event()
        usual = threading.stack_size(256 << 10)  # a thread's stack counts against the limit too
        self._is_closed = False
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        threading.stack_size(usual)

    def limits(self) -> list[int | None]:
        return [None]

    def close(self) -> None:
        self._is_closed = True
        self._measuring.set()
        self._sampler.join()
        os.close(self._statm)

    def _sample(self) -> None:
        while self._measuring.wait() and not self._is_closed:
            self._peak = max(self.now()[0], self._peak)
            time.sleep(0.001)

    def now(self) -> list[int]:
        return [_data_segment(self._statm)]

    def start(self) -> None:
        self._peak = 0
        self._at_start = _address_space()
        self._measuring.set()

    def stop(self) -> list[int]:
        self._measuring.clear()
        (earlier_most, earlier_other), (most, other) = self._at_start, _address_space()
        spike = most - max(other, earlier_other) if most > earlier_most else 0
        return [max(self._peak, spike, *self.now())]


class CudaMeter:
    """What is allocated, plus what lies outside the allocator. With expandable segments, no more is needed."""

    def __init__(self, model: Any, device: Any, gpus_file: str | None) -> None:
        holding = {parameter.device.index for parameter in model.parameters() if parameter.device.type == "cuda"}
        self._indices = sorted(holding | {torch.cuda.current_device() if device.index is None else device.index})
        self._gpus_file = gpus_file
        self.devices = [torch.device("cuda", index) for index in self._indices]

    def limits(self) -> list[int | None]:
        return [gpu_limit.available(torch, index, self._gpus_file) for index in self._indices]

    def close(self) -> None:
        pass

    def _with_outside(self, allocated: Any) -> list[int]:
        return [allocated(index) + self._outside(index) for index in self._indices]

    def _outside(self, index: int) -> int:
        cap = gpu_limit.caps.get(index)
        return cap.follow() if cap else gpu_limit.outside(torch, index, self._gpus_file)

    def now(self) -> list[int]:
        return self._with_outside(torch.cuda.memory_allocated)

    def start(self) -> None:
        for index in self._indices:
            torch.cuda.reset_peak_memory_stats(index)

    def stop(self) -> list[int]:
        for index in self._indices:
            torch.cuda.synchronize(index)
        return self._with_outside(torch.cuda.max_memory_allocated)


Meter = Union[HostMeter, CudaMeter]


def meter_for(trainer: Any, gpus_file: str | None) -> Meter:
    device = trainer.args.device
    if device.type == "cpu":
        return HostMeter()
    if device.type == "cuda":
        return CudaMeter(trainer.model, device, gpus_file)
    raise NotImplementedError(f"memory cannot be measured on a {device.type} device")


def room(device: Any) -> int:
    """What this process could still allocate. On the host, only a limit of its own counts."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    with open("/proc/self/statm") as file:
        used = _data_segment(file.fileno())
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return UNLIMITED if limit == resource.RLIM_INFINITY else limit - used


def most_on_the_host() -> int:
    """What this process has, and could still get."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    with open("/proc/self/statm") as file:
        most = _data_segment(file.fileno()) + free_for_a_rank()
    return most if limit == resource.RLIM_INFINITY else min(most, limit)


def held_outside(device: Any) -> int:
    """Of a card, all that is not in this process's allocator: its context, and its neighbours."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free - torch.cuda.memory_reserved(device))


def state_of(optimizer: Any) -> list[Any]:
    states = (state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict))
    return [value for state in states for value in state.values() if torch.is_tensor(value)]


def static_parts(trainer: Any, meter: Meter) -> Parts:
    """What stays on the fullest device between batches. State that does not exist yet is estimated."""
    resident, device = max(zip(meter.now(), meter.devices), key=lambda pair: pair[0])

    def size(tensor: Any) -> int:
        if isinstance(tensor, StreamedTensor) and tensor.matrix.on_card is None:
            return 0
        tensor = shard_of(tensor)
        return int(tensor.numel() * tensor.element_size()) if tensor.device == device else 0

    models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    parameters = [parameter for model in models for parameter in model.parameters()]
    weights = sum(map(size, parameters))
    trained = sum(map(size, trained_weights(trainer)))
    stage = trainer.model_wrapped.zero_optimization_stage() if trainer.is_deepspeed_enabled else 0
    ranks = trainer.args.world_size

    optimizer = plain_optimizer(trainer)
    states = state_of(optimizer)
    state = sum(map(size, states))
    if stage:  # the optimizer steps a copy of its share of the weights
        state += sum(size(copy) for group in optimizer.param_groups for copy in group["params"])
    return Parts(
        weights=weights,
        gradients=trained // ranks if stage == 2 else trained,
        optimizer=state if states else 2 * trained // (ranks if stage in (1, 2) else 1),
        runtime=max(0, resident - weights - state),
    )
