"""A failure is read through what ranks, terminals, launchers and platforms do to its text."""

import textwrap

import pytest

from swiftguard.core import GIB, Kind, Phase
from swiftguard.diagnose import diagnose_text
from tests.diagnose.shapes import BACKWARD, BAR, FORWARD, LOSS, MESSAGE, OOM, allocator_message, traceback

SIZES = (3.25 * GIB, 39.5 * GIB)
HOST_OOM = "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory"


def essentials(text):
    failure = diagnose_text(text)
    return failure.kind, failure.phase, (failure.requested, failure.capacity)


def folded(line, width):
    return [line[at : at + width] for at in range(0, len(line), width)]


WRAPPERS = {
    "terminal": folded,
    "trimmed": lambda line, width: [piece.rstrip() for piece in folded(line, width)],
    "padded": lambda line, width: [f"{piece}  " for piece in folded(line, width)],
    "words": lambda line, width: textwrap.wrap(line, width, break_on_hyphens=False),
}


def wrapped(text, wrap, width, prefix=""):
    return "".join(f"{piece}\n" for line in text.splitlines() for piece in wrap(prefix + line, width))


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
@pytest.mark.parametrize(
    ("frames", "phase"), [(FORWARD, Phase.FORWARD), (LOSS, Phase.LOSS), (BACKWARD, Phase.BACKWARD)]
)
def test_wrapped_at_any_width(wrap, prefix, frames, phase):
    for width in range(72, 160, 7):
        text = BAR + wrapped(traceback(frames), WRAPPERS[wrap], width, prefix)
        assert essentials(text) == (Kind.GPU_OOM, phase, SIZES), width


def test_a_message_that_is_broken_in_mid_word():
    assert essentials(wrapped(traceback(LOSS, HOST_OOM), folded, 89))[:2] == (Kind.HOST_OOM, Phase.LOSS)


def test_a_log_that_was_copied_from_a_web_page():
    assert essentials(traceback(LOSS).replace(" ", "\xa0")) == (Kind.GPU_OOM, Phase.LOSS, SIZES)


def test_lines_of_one_length_do_not_swallow_a_report():
    assert diagnose_text(f"{'reading the next shard of the data set ' * 2}\n" * 5 + "Killed\n").kind is Kind.KILLED


@pytest.mark.parametrize(
    "error",
    [
        f"torchtorch..OutOfMemoryErrorOutOfMemoryError: : {MESSAGE}{MESSAGE}",
        f"{'torch.cuda' * 4}....{'OutOfMemoryError' * 4}: : : : {MESSAGE}",
        f"{'torch.cuda' * 8}........{'OutOfMemoryError' * 8}{': ' * 8}{MESSAGE}",
        f"RuntimeErrorRuntimeError: : {MESSAGE}",
        f"torch.cuda.OutOfMemoryErrortorch.cuda: .{MESSAGE}OutOfMemoryError\n: {MESSAGE}",
        f"torch.cudaOutOfMemoryError.    : {MESSAGE}",
        f"    return F.linear(input, self.weight)torch.cuda.OutOfMemoryError\n: {MESSAGE}",
        f"    return F.linear(input, self.weight){MESSAGE}",
    ],
    ids=range(8),
)
def test_ranks_that_write_at_once(error):
    assert essentials(BAR + traceback(FORWARD, error)) == (Kind.GPU_OOM, Phase.FORWARD, SIZES)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("MemoryErrorMemoryError", Kind.HOST_OOM),
        ("RuntimeErrorRuntimeError: : CUDA error: out of memory", Kind.GPU_OOM),
        ("json.decoderjson.decoder..JSONDecodeErrorJSONDecodeError: : Expecting value", Kind.OTHER_ERROR),
    ],
)
def test_other_exceptions_that_are_doubled(error, kind):
    assert diagnose_text(traceback(FORWARD, error)).kind is kind


@pytest.mark.parametrize(
    "form",
    [
        'ErrorMessage "{oom}"',
        'ErrorMessage ":RuntimeError: {message}',
        'ErrorMessage "RuntimeError\n {message}"',
        'ErrorMessage "{message}"',
        "UnexpectedStatusException: Error for Training job t-1: Failed. Reason: AlgorithmError: {message}",
        '  "FailureReason": "AlgorithmError: ExecuteUserScriptError:\\nExitCode 1\\nErrorMessage \\"{oom}',
        "[1,mpirank:0,algo-1]<stderr>:{oom}",
        "wandb: ERROR Run 4kq errored: OutOfMemoryError('{message}')",
        "Execution failed. User process 'python' exited with status code 1. Error: {oom}",
        "      Message:   {oom}",
        "训练失败：{message}",
    ],
)
def test_an_error_that_a_platform_passes_on(form):
    assert essentials(form.format(oom=OOM, message=MESSAGE)) == (Kind.GPU_OOM, None, SIZES)


@pytest.mark.parametrize(
    "line",
    [
        f'Retrying with half the batch after this error: "{OOM}"',
        f'WARNING step failed: "{OOM}"',
        f"{{'error': '{OOM}'}}",
        f'Example 3, error message: "{OOM}"',
        f'    raise RuntimeError("{MESSAGE}")',
        f'The user asks what "{OOM}" means',
    ],
    ids=range(6),
)
def test_a_quotation_is_no_failure(line):
    assert diagnose_text(line).kind is Kind.NONE


@pytest.mark.parametrize(
    "line",
    [
        "ClientError: Please use an instance type with more memory, or reduce the size of training data",
        "The replica workerpool0-0 ran out-of-memory and exited with a non-zero status of 137(SIGKILL).",
    ],
)
def test_a_platform_that_ran_out_of_ram(line):
    assert diagnose_text(line).kind is Kind.HOST_OOM


@pytest.mark.parametrize(("code", "kind"), [(1, Kind.OTHER_ERROR), (137, Kind.KILLED)])
def test_a_platform_that_gives_only_an_exit_code(code, kind):
    assert diagnose_text(f'ExitCode {code}\nErrorMessage ""\n').kind is kind


@pytest.mark.parametrize("flags", [1, 30, 300, 3000])
@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("[2025-03-04 10:12:45] [ERROR] [launch.py:325:sigkill_handler] {} exits with return code = -9", Kind.KILLED),
        (
            "[2025-03-04 10:12:45] [ERROR] [launch.py:325:sigkill_handler] {} exits with return code = 1",
            Kind.OTHER_ERROR,
        ),
        ("subprocess.CalledProcessError: Command '{}' died with <Signals.SIGKILL: 9>.", Kind.KILLED),
        ("subprocess.CalledProcessError: Command '{}' returned non-zero exit status 247.", Kind.KILLED),
        ("subprocess.CalledProcessError: Command '{}' returned non-zero exit status 1.", Kind.OTHER_ERROR),
    ],
)
def test_how_a_long_command_ended(flags, form, kind):
    line = form.format(["/env/bin/python", "tune.py", *["--seed", "7"] * flags])
    failure = diagnose_text(f"{line}\n")
    assert failure.kind is kind
    assert failure.message.endswith(line[-20:])


@pytest.mark.parametrize(
    "assertion",
    [
        "../aten/src/ATen/native/cuda/Indexing.cu:1146: indexSelectLargeIndex: block: [9,0,0], thread: [3,0,0] "
        "Assertion `srcIndex < srcSelectDimSize` failed.\n",
        f"/pytorch/aten/src/ATen/native/cuda/Loss.cu:250: void nll_loss_kernel({'long *, ' * 90}): block: [0,0,0], "
        "thread: [1,0,0] Assertion `t >= 0 && t < n_classes` failed.\n",
    ],
    ids=["index", "label"],
)
@pytest.mark.parametrize("library", ["CUDA error: CUBLAS", "cuDNN error: CUDNN"])
def test_a_library_that_fails_after_a_kernel_has_is_not_out_of_memory(assertion, library):
    crash = traceback(FORWARD, f"RuntimeError: {library}_STATUS_ALLOC_FAILED")
    assert diagnose_text(crash).kind is Kind.GPU_OOM
    for text in (assertion * 40 + crash, crash + assertion):
        assert diagnose_text(text).kind is Kind.OTHER_ERROR


SCRIPTED = (
    "RuntimeError: The following operation failed in the TorchScript interpreter.\n"
    'Traceback of TorchScript{} (most recent call last):\n  File "<string>", line 7, in <fused op>\n'
    "    return grad * gate\n           ~~~~~~~~~~~ <--- HERE\n"
)
ORIGINAL = "\nTraceback of TorchScript, original code (most recent call last):\n" + "/m/gate.py(12): forward\n" * 4


@pytest.mark.parametrize(
    "carrier",
    [
        SCRIPTED.format(""),
        SCRIPTED.format(", serialized code") + ORIGINAL,
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\n",
    ],
    ids=["scripted", "serialized", "compiled"],
)
@pytest.mark.parametrize(("frames", "phase"), [(FORWARD, Phase.FORWARD), (BACKWARD, Phase.BACKWARD)])
def test_the_phase_of_an_error_that_another_carries(carrier, frames, phase):
    assert essentials(traceback(frames, f"{carrier}RuntimeError: {MESSAGE}")) == (Kind.GPU_OOM, phase, SIZES)


@pytest.mark.parametrize(
    ("own", "others", "held"),
    [
        ("0 bytes", "", None),
        ("17179869184.00 GiB", "", None),
        ("0 bytes", "Process 12 has 0 bytes memory in use. ", None),
        ("31.00 GiB", "Process 12 has 7.25 GiB memory in use. ", 7.25 * GIB),
    ],
)
def test_a_size_that_the_process_cannot_have_blames_no_one(own, others, held):
    assert diagnose_text(f"RuntimeError: {allocator_message(own=own, others=others)}").held_by_others == held


def test_a_full_card_of_which_torch_holds_little_has_a_neighbour():
    message = allocator_message(own="0 bytes").replace("30.00 GiB", "1.00 GiB")
    assert diagnose_text(f"RuntimeError: {message}").held_by_others > 30 * GIB


@pytest.mark.parametrize(
    ("frame", "in_vllm"),
    [
        (("/cache/modeling_minicpmo.py", "get_vllm_embedding", "self.vpm(x)"), False),
        (("/work/vllm_test/train.py", "forward", "self.mlp(x)"), False),
        (("/envs/vllm/bin/swift", "<module>", "main()"), False),
        (("/src/vllm/v1/worker/gpu_worker.py", "wake_up", "allocator.wake_up()"), True),
        (("trl/trainer/grpo_trainer.py", "_move_model_to_vllm", "gather(x)"), True),
    ],
)
def test_only_vllm_is_vllm(frame, in_vllm):
    assert diagnose_text(traceback([frame])).in_vllm is in_vllm


@pytest.mark.parametrize(
    ("frame", "phase"),
    [
        (("megatron/training/training.py", "setup_model_and_optimizer", "fail()"), Phase.LOAD),
        (("megatron/core/extensions/transformer_engine.py", "__init__", "torch.empty("), Phase.LOAD),
        (("megatron/core/pipeline_parallel/schedules.py", "forward_step", "fail()"), Phase.FORWARD),
        (("megatron/core/pipeline_parallel/schedules.py", "backward_step", "fail()"), Phase.BACKWARD),
        (("megatron/core/optimizer/optimizer.py", "step", "fail()"), Phase.OPTIMIZER),
        (("megatron/core/models/gpt/gpt_model.py", "compute_language_model_loss", "fail()"), Phase.LOSS),
    ],
)
def test_phases_of_megatron(frame, phase):
    assert diagnose_text(traceback([("megatron/training/training.py", "pretrain", "go()"), frame])).phase is phase
