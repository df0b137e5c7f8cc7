"""The fields that the search reads, the advice, and the JSON."""

import pytest

from swiftguard.core import GIB, MIB, Failure, Kind, Phase
from swiftguard.diagnose import advise, as_json, diagnose_text

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def traceback(*frames, error=OOM):
    lines = (f'  File "{path}", line 1, in {function}\n    {source}\n' for path, function, source in frames)
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def with_processes(processes):
    return diagnose_text(
        f"{OOM}. GPU 0 has a total capacty of 80.00 GiB of which 1.00 GiB is free. {processes} Of the allocated "
        "memory 26.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("processes", "others"),
    [
        (
            "Process 7 has 52.00 GiB memory in use. Including non-PyTorch memory, "
            "this process has 27.00 GiB memory in use.",
            52,
        ),
        ("Process 7 has 52.00 GiB memory in use. Process 8 has 27.00 GiB memory in use.", 52),
        ("Process 8 has 79.00 GiB memory in use.", 0),
    ],
)
def test_new_wording(processes, others):
    failure = with_processes(processes)
    assert (failure.free, failure.reserved_unused, failure.held_by_others) == (GIB, 512 * MIB, others * GIB)
    assert ("Other processes" in failure.advice) == bool(others)


def with_allocator(free, allowed):
    return diagnose_text(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
        f"79.00 GiB of which {free} is free. Including non-PyTorch memory, this process has 11.00 GiB memory in use. "
        f"{allowed}Of the allocated memory 9.00 GiB is allocated by PyTorch, and 1.50 GiB is reserved by PyTorch but "
        "unallocated."
    )


@pytest.mark.parametrize(
    ("free", "allowed", "sizes", "is_fragmentation"),
    [
        ("1.00 GiB", "", (79 * GIB, GIB), True),
        ("256.00 MiB", "", (79 * GIB, 256 * MIB), False),
        ("68.00 GiB", "10.75 GiB allowed; ", (10.75 * GIB, 256 * MIB), False),
        ("68.00 GiB", "11.50 GiB allowed; ", (11.5 * GIB, GIB), True),
        ("256.00 MiB", "40.00 GiB allowed; ", (79 * GIB, 256 * MIB), False),
    ],
)
def test_fragmentation_counts_what_is_free_under_the_cap(free, allowed, sizes, is_fragmentation):
    failure = with_allocator(free, allowed)
    assert ((failure.capacity, failure.free), failure.is_fragmentation) == (sizes, is_fragmentation)


def test_the_allocator_is_advised_where_free_memory_makes_up_the_rest():
    assert "expandable_segments" in with_allocator("68.00 GiB", "11.50 GiB allowed; ").advice
    assert "expandable_segments" not in with_allocator("68.00 GiB", "10.75 GiB allowed; ").advice


@pytest.mark.parametrize(
    ("check", "file", "kind"),
    [
        ("r", "c10/cuda/CUDACachingAllocator.cpp", Kind.GPU_OOM),
        ("DriverAPI::get()->nvmlInit_v2_()", "/pytorch/c10/cuda/CUDACachingAllocator.cpp", Kind.GPU_OOM),
        ("DriverAPI::get()->nvmlInit_v2_()", "/pytorch/aten/src/ATen/cuda/PeerToPeerAccess.cpp", Kind.OTHER_ERROR),
    ],
)
def test_an_nvml_assertion_is_an_oom_only_in_the_allocator(check, file, kind):
    line = f'RuntimeError: NVML_SUCCESS == {check} INTERNAL ASSERT FAILED at "{file}":1154, please report a bug'
    assert diagnose_text(line).kind is kind


def test_old_wording():
    failure = diagnose_text(
        f"{OOM} (GPU 0; 24.00 GiB total capacity; 19.00 GiB already allocated; 0 bytes free; "
        "22.50 GiB reserved in total by PyTorch)"
    )
    assert (failure.free, failure.reserved_unused, failure.held_by_others) == (0, 3.5 * GIB, None)
    assert "expandable_segments" in failure.advice


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        ([("t.py", "forward", "fail()")], Phase.FORWARD),
        ([("t.py", "main", "loss.backward()")], Phase.BACKWARD),
        ([("t.py", "main", "optimizer.step()")], Phase.OPTIMIZER),
        ([("t.py", "load_model", "fail()")], Phase.LOAD),
        ([("t.py", "_save_checkpoint", "fail()")], Phase.SAVE),
        ([("t.py", "evaluate", "model.generate(x)")], Phase.EVAL),
        ([("t.py", "main", "Trainer(model).train()"), ("t.py", "training_step", "model(x)")], Phase.FORWARD),
        ([("t.py", "main", "loss_fn(model, x)"), ("/m/modeling_gpt2.py", "forward", "self.mlp(x)")], Phase.FORWARD),
        ([("t.py", "_run_epoch", "next(rows)"), ("/torch/utils/data/dataloader.py", "__init__", "fail()")], None),
        ([("t.py", "_maybe_log_save_evaluate", "self.log(logs)")], None),
        ([("t.py", "main", "fail()")], None),
    ],
)
def test_phase_of_a_short_traceback(frames, phase):
    assert diagnose_text(traceback(*frames)).phase is phase


def test_vision_and_vllm_come_from_the_frames():
    vision = diagnose_text(traceback(("/envs/vllm/lib/modeling_x.py", "forward", "self.visual(pixel_values)")))
    vllm = diagnose_text(traceback(("/site-packages/vllm/worker.py", "execute_model", "run()")))
    assert (vision.in_vision, vision.in_vllm, vllm.in_vision, vllm.in_vllm) == (True, False, False, True)
    assert "MAX_PIXELS" in vision.advice
    assert "vllm_gpu_memory_utilization" in vllm.advice


@pytest.mark.parametrize(
    ("line", "killed"),
    [
        ("srun: error: n1: task 0: Out Of Memory", True),
        ("Memory cgroup out of memory: Killed process 77 (python) total-vm:9kB", True),
        ("OSError: [Errno 12] Cannot allocate memory", False),
        ("pyarrow.lib.ArrowMemoryError: realloc of size 4294967296 failed", False),
        ("OpenBLAS error: Memory allocation still failed after 10 retries, giving up.", False),
    ],
)
def test_a_kill_is_told_from_a_failed_allocation(line, killed):
    failure = diagnose_text(line)
    assert (failure.kind, failure.killed, failure.message) == (Kind.HOST_OOM, killed, line)


@pytest.mark.parametrize("phase", [*Phase, None])
def test_every_kind_and_phase_has_advice(phase):
    assert {kind for kind in Kind if not advise(Failure(kind, phase))} == {Kind.NONE}


def test_json_never_rounds_a_size_to_nothing():
    assert as_json(Failure(Kind.GPU_OOM, Phase.LOSS, 3, requested=2 * MIB, capacity=round(23.644 * GIB))) == {
        "kind": "gpu_oom",
        "phase": "loss",
        "requested_gib": 0.002,
        "capacity_gib": 23.64,
        "step": 3,
        "advice": None,
        "message": None,
    }
