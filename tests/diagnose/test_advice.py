"""Advice uses what the log shows, and names only settings that this trainer, model and accelerator read."""

import pytest

from swiftguard.core import Command, Failure, Kind, Setup
from swiftguard.diagnose import Scanner, advise, diagnose_text
from swiftguard.runtime.shared.codec import decode, encode
from tests.diagnose.shapes import BAR, EVAL, FORWARD, LOAD, LOSS, OPTIMIZER, STEP, allocator_message, traceback

SWIFT = (("swift/cli/sft.py", "<module>", "sft_main()"),)
FACTORY = (("llamafactory/launcher.py", "<module>", "run_exp()"),)
AXOLOTL = (("axolotl/cli/train.py", "<module>", "do_cli()"),)
TRL = (("trl/scripts/sft.py", "<module>", "main()"),)
SCRIPT = (("/work/tune.py", "<module>", "trainer.train()"),)
MEGATRON = (("swift/cli/_megatron/sft.py", "<module>", "megatron_sft_main()"),)
RUN_SH = "run sh: `/env/bin/python /env/swift/cli/sft.py --model m {}`\n"
SMALLER_BATCH = "lower per_device_train_batch_size"


def check(text, named, unnamed):
    advice = diagnose_text(text).advice
    assert [word for word in named if word not in advice] == [], advice
    assert [word for word in unnamed if word in advice] == [], advice


@pytest.mark.parametrize(
    "echo",
    [
        RUN_SH.format("--per_device_train_batch_size {}"),
        "+ torchrun tune.py --per-device-train-batch-size={} --bf16",
        "[INFO] [runner.py:607:main] cmd = ['python', 'tune.py', '--per_device_train_batch_size', '{}']",
        "[INFO:swift] args: SftArguments(\nper_device_eval_batch_size=8,\nper_device_train_batch_size={},\n)",
        "[INFO|trainer.py:2409] >>   Instantaneous batch size per device = {}\nTotal train batch size = 64",
        "[INFO] [config.py:1003:print]   train_batch_size ..... 64\n train_micro_batch_size_per_gpu  {}",
        "  micro_batch_size ................................ {}",
        '  "micro_batch_size": {},\n  "batch_size": 16,',
        "\\        /    Batch size per device = {} | Gradient accumulation steps = 4",
    ],
    ids=range(9),
)
def test_a_batch_of_one_is_not_to_be_lowered(echo):
    crash = f"\n{BAR}{traceback(FORWARD)}"
    check(echo.format(1) + crash, ["already 1"], ["lower per_device", "lower micro"])
    check(echo.format(16) + crash, [SMALLER_BATCH, "16 now"], ["already"])


def test_settings_are_remembered_through_a_long_run_and_the_last_run_counts():
    chatter = "[INFO] read another shard of the dataset from disk\n" * 15_000
    first, second = RUN_SH.format("--batch_size 8 --deepspeed zero3"), RUN_SH.format("--batch_size 1")
    check(first + chatter + BAR + chatter + traceback(FORWARD), ["8 now", "more devices"], ["ZeRO-3"])
    check(first + chatter + second + chatter + BAR + chatter + traceback(FORWARD), ["already 1", "ZeRO-3"], [])


def test_the_supervisor_knows_the_command():
    argv = ("trl", "sft", "--per_device_train_batch_size", "1")
    scanner = Scanner(Command(argv, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}))
    scanner.feed(f"RuntimeError: {allocator_message(unused='8.00 GiB')}\n".encode())
    assert "already 1" in scanner.failure.advice
    assert "expandable" not in scanner.failure.advice


@pytest.mark.parametrize(
    ("flags", "frames", "named", "unnamed"),
    [
        ("", FORWARD, ["already 1", "flash_attn", "ZeRO-3"], ["checkpointing"]),
        ("--gradient_checkpointing false", FORWARD, ["turn on --gradient_checkpointing;"], []),
        ("--vit_gradient_checkpointing false", FORWARD, [], ["checkpointing"]),
        ("--attn_impl flash_attn --deepspeed zero3", FORWARD, ["offload"], ["flash", "ZeRO"]),
        ("--deepspeed configs/ds_z3_offload.json", FORWARD, ["more devices"], ["offload", "ZeRO"]),
        ("--attn_impl eager", FORWARD, ["sdpa"], []),
        ("--sequence_parallel_size 4", FORWARD, [], ["sequence_parallel"]),
        ("--use_vllm true --vllm_mode colocate", FORWARD, ["--sleep_level 1"], []),
        ("--use_vllm true --vllm_mode server", FORWARD, [], ["vLLM", "vllm"]),
        ("--use_liger_kernel true", LOSS, [], ["liger"]),
        ("--use_liger_kernel false", LOSS, ["liger"], []),
        ("--rlhf_type dpo", LOSS, [], ["liger"]),
        ("--per_device_eval_batch_size 4", EVAL, ["lower per_device_eval_batch_size"], []),
        ("--per_device_eval_batch_size 1", EVAL, ["already 1"], ["lower per_device"]),
        ("--tuner_type lora --quant_bits 4", LOAD, ["ZeRO-3"], ["LoRA", "quantise"]),
        ("--tuner_type full --deepspeed zero2", OPTIMIZER, ["ZeRO-3", "offload", "LoRA"], ["ZeRO-2"]),
        ("--optim adamw_bnb_8bit", OPTIMIZER, ["ZeRO-2"], ["8-bit"]),
        ("--fsdp fsdp2", OPTIMIZER, ["more devices"], ["ZeRO"]),
    ],
)
def test_what_is_in_use_is_not_advised(flags, frames, named, unnamed):
    check(RUN_SH.format(flags) + traceback(frames), named, unnamed)


@pytest.mark.parametrize(
    ("path", "unnamed"),
    [
        ("torch/utils/checkpoint.py", "checkpointing"),
        ("deepspeed/runtime/zero/stage3.py", "ZeRO"),
        ("torch/distributed/fsdp/fully_sharded_data_parallel.py", "ZeRO"),
        ("flash_attn/flash_attn_interface.py", "flash"),
    ],
)
def test_what_the_traceback_goes_through_is_in_use(path, unnamed):
    check(traceback(FORWARD), [unnamed], [])
    check(traceback([*FORWARD, (path, "forward", "run()")]), [], [unnamed])


@pytest.mark.parametrize(
    ("frames", "named", "unnamed"),
    [
        ((*FACTORY, *LOSS), ["enable_liger_kernel", "cutoff_len"], ["use_liger", "max_length", "checkpointing"]),
        ((*AXOLOTL, *FORWARD), ["micro_batch_size", "sequence_len"], ["per_device", "max_length"]),
        ((*TRL, *FORWARD), ["attn_implementation", "max_length"], ["attn_impl ", "sequence_parallel"]),
        (
            (*TRL, ("vllm/worker/worker.py", "init_device", "go()")),
            ["vllm_enable_sleep_mode"],
            ["sleep_level", "offload"],
        ),
        ((*MEGATRON, *FORWARD[3:]), ["micro_batch_size", "recompute_granularity"], ["ZeRO", "per_device", "accumul"]),
        ((*MEGATRON, *OPTIMIZER), ["optimizer_cpu_offload", "tensor_model_parallel_size"], ["ZeRO", "8-bit"]),
        ((("/envs/megatron/lib/tune.py", "forward", "self.mlp(x)"),), ["batch size"], ["micro_batch", "per_device"]),
    ],
    ids=range(7),
)
def test_each_trainer_is_advised_in_its_own_words(frames, named, unnamed):
    check(traceback(frames), named, unnamed)


def test_megatron_under_ms_swift_is_told_by_the_logger():
    crash = traceback([("megatron/core/transformer/mlp.py", "forward", "self.linear_fc1(x)")])
    check(crash, ["seq_length"], [])
    check(f"[INFO:swift] Start time of running main\n{crash}", ["--max_length", "micro_batch_size"], ["seq_length"])


def tower(model, source="features = self.vision_tower(pixel_values)"):
    return (*STEP, (f"/cache/transformers_modules/{model}.py", "forward", source))


VIDEO = "features = self.get_video_features(pixel_values_videos)"


@pytest.mark.parametrize(
    ("frames", "named", "unnamed"),
    [
        ((*SWIFT, *tower("x/modeling_qwen2_vl")), ["(MAX_PIXELS)"], ["frames"]),
        ((*SWIFT, *tower("x/modeling_qwen3_vl_moe")), ["IMAGE_MAX_TOKEN_NUM"], []),
        ((*SWIFT, *tower("InternVL3-8B/modeling_internvl_chat")), ["(MAX_NUM)"], ["MAX_PIXELS"]),
        ((*SWIFT, *tower("x/modeling_internvl")), ["--max_pixels"], ["MAX_"]),
        ((*SWIFT, *tower("x/modeling_minicpmv")), ["MAX_SLICE_NUMS"], ["MAX_PIXELS"]),
        ((*SWIFT, *tower("Ovis2-8B/modeling_ovis")), ["MAX_PARTITION"], ["MAX_PIXELS"]),
        ((*SWIFT, *tower("x/modeling_llava_onevision")), ["--max_pixels"], ["MAX_"]),
        ((*SWIFT, *tower("x/modeling_glm4v", "self.visual(x)")), ["--max_pixels"], ["MAX_"]),
        ((*SWIFT, *tower("x/modeling_gemma3")), ["fewer images"], ["MAX_", "max_pixels"]),
        ((*SWIFT, *tower("x/modeling_qwen3_vl", VIDEO)), ["FPS_MAX_FRAMES", "VIDEO_MAX_TOKEN_NUM"], ["IMAGE_MAX"]),
        ((*SWIFT, *tower("x/modeling_internvl_chat", VIDEO)), ["VIDEO_SEGMENTS"], ["FPS"]),
        ((*SWIFT, *tower("x/modeling_llava_next_video", VIDEO)), ["frames"], ["FPS", "MAX_"]),
        ((*SWIFT, *tower("x/modeling_qwen2_5_omni", "self.audio_tower(x)")), ["audio"], ["MAX_", "vision"]),
        ((*SWIFT, *tower("x/modeling_qwen2_vl", "self.mlp(x)")), ["MAX_PIXELS", "--max_length"], ["tower"]),
        ((*SWIFT, *tower("x/modeling_gemma3", "self.mlp(x)")), [], ["image"]),
        ((*FACTORY, *tower("x/modeling_qwen2_vl")), ["image_max_pixels"], ["MAX_"]),
        ((*FACTORY, *tower("x/modeling_qwen2_vl", VIDEO)), ["video_maxlen"], ["MAX_"]),
        ((*SCRIPT, *tower("x/modeling_qwen2_vl")), ["image processor"], ["MAX_"]),
    ],
    ids=range(18),
)
def test_each_model_is_advised_the_caps_that_it_reads(frames, named, unnamed):
    check(traceback(frames), named, unnamed)


def test_the_model_is_known_from_the_command_too():
    echo = RUN_SH.format("--model /models/InternVL2_5-8B/")
    check(echo + traceback(tower("x/vit")), ["(MAX_NUM)"], [])
    check(f"{echo}[INFO:swift] [INPUT] <video>What happens?<|im_end|>\n{traceback(FORWARD)}", ["VIDEO_SEGMENTS"], [])


def test_a_job_is_not_one_of_videos_because_its_tokenizer_knows_them():
    crash = traceback((*SWIFT, *tower("x/modeling_qwen2_vl")))
    check(f'151656: AddedToken("<|video_pad|>"), "<video>"\n{crash}', ["(MAX_PIXELS)"], ["frames"])
    check(f"+ FPS_MAX_FRAMES=64\n{crash}", ["(MAX_PIXELS)", "FPS_MAX_FRAMES"], [])


OLD_WORDING = (
    "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 24.00 GiB total capacity; 17.00 GiB already allocated; "
    "90.00 MiB free; 22.50 GiB reserved in total by PyTorch) If reserved memory is >> allocated memory try setting "
    "max_split_size_mb to avoid fragmentation."
)


@pytest.mark.parametrize(
    ("message", "named", "unnamed"),
    [
        (allocator_message(unused="8.00 GiB"), ["PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"], []),
        (allocator_message("HIP", unused="8.00 GiB"), ["PYTORCH_HIP_ALLOC_CONF"], ["CUDA"]),
        (allocator_message("XPU", unused="8.00 GiB"), ["PYTORCH_ALLOC_CONF"], ["CUDA", "flash"]),
        (allocator_message("MLU", unused="8.00 GiB"), ["PYTORCH_MLU_ALLOC_CONF"], ["CUDA"]),
        (OLD_WORDING, ["max_split_size_mb"], ["expandable"]),
        (OLD_WORDING.replace("CUDA", "NPU").replace("GPU", "NPU"), ["PYTORCH_NPU_ALLOC_CONF=expandable"], ["CUDA"]),
        (allocator_message("HIP", own="30.50 GiB"), ["rocm-smi"], ["nvidia"]),
        ("MPS backend out of memory (MPS allocated: 17.00 GB, max allowed: 18.13 GB).", [], ["ZeRO", "flash", "CUDA"]),
    ],
    ids=range(8),
)
def test_each_accelerator_is_advised_in_its_own_words(message, named, unnamed):
    check(traceback(FORWARD, f"RuntimeError: {message}"), named, unnamed)


def test_an_allocator_option_that_is_set_is_not_advised():
    crash = traceback(FORWARD, f"RuntimeError: {allocator_message(unused='8.00 GiB')}")
    check(f"+ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n{RUN_SH.format('')}{crash}", [], ["expandable"])


def test_lossless_remedies_come_first():
    advice = diagnose_text(traceback((*SWIFT, *tower("x/modeling_qwen2_vl", "self.mlp(x)")))).advice
    places = [advice.index(word) for word in (SMALLER_BATCH, "checkpointing", "ZeRO-3", "MAX_PIXELS", "--max_length")]
    assert places == sorted(places)


def test_no_workers_are_not_to_be_fewer():
    assert "workers" in advise(Failure(Kind.SHM_EXHAUSTED))
    assert "workers" not in advise(Failure(Kind.SHM_EXHAUSTED, setup=Setup(workers=0)))


def test_a_journal_keeps_the_setup():
    failure = diagnose_text(RUN_SH.format("--tuner_type lora") + traceback(tower("x/modeling_qwen2_vl")))
    assert decode(Failure, encode(failure)) == failure
