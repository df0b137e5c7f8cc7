"""What a log shows of the job: from the command and settings that it echoes, and from the failure's traceback."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from swiftguard.core import Command, Setup
from swiftguard.diagnose.evidence import IS, ON, Evidence, Sign
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.phases import Frame
from swiftguard.diagnose.traits import read_task, read_traits
from swiftguard.families import OTHER, QWEN2, family_named, find_frame_control

BATCH_KEYWORD = b"batch"
STATES_THE_BATCH = lazy(rb"batch[-_ ]size\w{0,8}(?: per device)?\W{1,60}\d")

_SWIFT_COMMAND = "run sh: `"
_LAST_FRAMES = 3

# The first that shows is the trainer, since each builds on later ones. A path must go on into the package, or an
# environment with its name would count.
_TRAINERS = {
    "megatron-swift": Sign(
        r"/swift/(?:cli/_)?megatron/", r"swift/cli/_megatron/|Megatron\w{2,8}Arguments\(|megatron (?:sft|pt|rlhf) "
    ),
    "megatron": Sign(r"/megatron/(?:core/|training|legacy/|model/)", r"\| consumed samples:"),
    "ms-swift": Sign(
        r"/swift/(?:llm|cli|\w*trainers|pipelines|template|model|tuners)/",
        r"swift/cli/|[A-Z]:swift\]|swift (?:sft|pt|rlhf|rollout) |global_step/max_steps",
    ),
    "llama-factory": Sign(
        r"/(?:llamafactory|llmtuner)/(?:train|model|launcher|cli|data)", r"llamafactory(?:[./]\w+[./:]|-cli )|lmf train"
    ),
    "axolotl": Sign(
        r"/axolotl/(?:cli|core|train|utils|monkeypatch|loaders)", r"axolotl(?:\.(?:cli|train|utils)| train)"
    ),
    "trl": Sign(r"/trl/(?:trainer|scripts|cli|experimental)", r"trl (?:sft|dpo|kto|grpo|rloo|reward|vllm-serve) "),
    "transformers": Sign(r"/transformers/trainer\w*\.py", r"per_device_train_batch_size|Instantaneous batch size"),
}
FEATURES = {
    "lora": Sign(
        r"/peft/|/tuners/lora",
        rf"(?:train|tuner|sft|finetuning)_type{IS}lora|adapter{IS}q?lora|method: LoRA|use_peft{ON}",
    ),
    "quantisation": Sign(
        r"/bitsandbytes/(?:nn|autograd)|/lora/bnb\.py", rf"quant(?:_bits|ization_bit){IS}[1-8]|load_in_[48]bit{ON}"
    ),
    "small_optimizer": Sign(r"/bitsandbytes/optim/", r"adamw?(?:_bnb|_torch)?_[48]bit"),
    "fsdp": Sign(r"/distributed/(?:_composable/)?fsdp/", rf"fsdp{IS}(?:full_shard|fsdp2)|use_fsdp{ON}|: FSDP\b"),
    "offload": Sign(
        r"/cpu_adam\.py",
        r"(?:zero|z)[23][-_]offload|cpu_adam(?! \.)|DeepSpeedCPUAdam|offload_optimizer\W{1,8}device\W{1,5}(?:cpu|nvme)"
        rf"|optimizer_cpu_offload{ON}",
    ),
    "fused_loss": Sign(
        r"/liger_kernel/", rf"(?:use|enable)_liger(?:_kernel)?{ON}|liger_fused_linear_cross_entropy{ON}"
    ),
    "sequence_parallel": Sign(in_log=rf"(?:sequence|context)[-_]parallel[-_]size{IS}(?:[2-9]|1\d)"),
    "own_script": Sign(r" <module> "),  # the traceback is whole, so no other trainer is hidden above it
    "video_settings": Sign(in_log=r"(?:Using environment variable `|\s)(?:VIDEO_\w+|FPS\w*|\w*FRAMES)[`=]"),
    "swiftguard": Sign(r"/swiftguard/runtime/", r"swiftguard: "),
    "logits": Sign(
        r"\b(?:lm_head|output_layer|embed_out)\(|cross_entropy|ForCausalLMLoss"
        r"|(?m:^)(?!.*(?:model|forward|self)\().*\b(?:(?:student|teacher|shift|all)_)?logits\b.*\Z"
    ),
    "generation": Sign(r"unwrap_model_for_generation|/transformers/generation/"),
    "weight_sync": Sign(r" (?:_move_\w+_to_vllm|sync_weights|_sync_fsdp\w+) |/vllm_client\.py"),
    "waking": Sign(r"\bwake_up\b"),
    "rewarding": Sign(r" (?:_compute_rewards_per_func|_calculate_rewards|get_reward) "),
    "loading": Sign(r" load_(?:model|weights) "),
    "in_server": Sign(r"/swift/\S*/rollout\.py|/scripts/vllm_serve\.py|/vllm/entrypoints/openai/"),
    "server_log": Sign(in_log=r"swift(?:/cli/| )(?:rollout|deploy)\b"),
    "vllm": Sign(in_log=rf"Sleep mode freed|GPU KV cache size|# (?:GPU|cuda) blocks: |use_vllm{ON}"),
    "vllm_server": Sign(
        r"/vllm_client\.py|_with_flattened_tensor ",
        rf"vllm_(?:mode{IS}server|server_(?:host|base_url){IS}(?!None|0\.0\.0\.0)[\w\[])",
    ),
    "vllm_sleep": Sign(r" wake_up ", rf"Sleep mode freed|sleep_level{IS}[12]|vllm_enable_sleep_mode{ON}"),
    "vllm_offload": Sign(in_log=rf"offload_model{ON}"),
    # torch's own message suggests the option, whether or not it is set.
    "expandable_segments": Sign(in_log=r"(?<!tting\s)PYTORCH_\w*ALLOC_CONF\W{1,4}\S*expandable_segments:True(?!\s+to)"),
    # Windows, and the wording of torch 2.0 and older.
    "fixed_segments": Sign(
        r"(?m)^[A-Za-z]:/",
        r"expandable_segments not supported|\(GPU \d+;.{0,200}reserved in total.{0,99}max_split_size",
    ),
}
# Each holds where its option has that value.
_SWITCHES = {
    "trained_tower": ("freeze_vit", False),
    "frozen_tower": ("freeze_vit", True),
    "no_tower_checkpointing": ("vit_gradient_checkpointing", False),
    "teacher_offload": ("offload_teacher_model", True),
    "generates_sharded": ("ds3_gather_for_generation", False),
    "chooses_by_evaluation": ("load_best_model_at_end", True),
}
_SERVES = ("vllm-serve ", "vllm serve ", "Uvicorn running on", "vLLM API server", "(APIServer pid=", '"POST /')
# A name or a file, or the whole config, which nests three deep.
_TEACHERS_DEEPSPEED = (
    rf"teacher_deepspeed(?: config)?{IS}(\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})*\}}|[^\s`,]+)"
)
_ZERO_STAGES = {
    3: Sign(r"/zero/(?:stage3|partition_parameters|parameter_offload|partitioned_param_coordinator)\.py"),
    2: Sign(r"/zero/stage_1_and_2\.py"),
}
_ZERO_STAGE = (
    rf"""(?:deepspeed{IS}[^\s'"]*?(?:zero|z|stage)[-_]?|zero_optimization\W{{1,12}}stage{IS}|zero_stage{IS}"""
    r"|ZeRO stage |Detected DeepSpeed ZeRO-)([0-3])(?!\d)|zero_optimization_stage \.+ ([0-3])"
)
_BATCH = (
    r"(?:per_(?:device|gpu)_train_batch_size|per-device-train-batch-size|micro[-_]batch[-_]size(?:_per_gpu)?"
    rf"|atch size per device|--(?:train_)?batch[-_]size){IS}(\d{{1,6}})\b"
)
_EVAL_BATCH = rf"eval[-_]batch[-_]size{IS}(\d{{1,6}})\b|Num examples = \d+\n.{{0,99}} Batch size = (\d{{1,6}})"
_WORKERS = rf"dataloader_num_workers{IS}(\d{{1,6}})\b"
_CHECKPOINTING = rf"(?<!vit_)(?<!able_)(?<!no_)gradient[-_]checkpointing(?:{IS}([Ff]alse)|({ON}))"
_CHECKPOINTS = Sign(
    r"/utils/checkpoint\.py|/activation_checkpointing/",
    r"incompatible with gradient checkpointing|Gradient checkpointing enabled",
)
_RECOMPUTES = rf"recompute[-_]granularity{IS}(\w+)"
_ATTENTION = rf"(?:attn_impl(?:ementation)?|flash_attn){IS}(eager|sdpa|flash|fa2)|Using (Flash)Attention"
_EAGER = r"eager_attention_forward|(?:attn_|attention_)?(?:weights|scores) = .*(?:softmax|matmul)\("
_MODEL = (
    rf"""(?:--model|model_type|model_name_or_path|model_id_or_path|base_model|[ (]model(?==')){IS}([\w./-]{{3,200}})"""
)
_MODEL_FILE = r"/(?:transformers_modules/([^ ]+?)/)?(modeling_\w+)\.py"
# In a printed sample, and not in the tokenizer's list of special tokens. 151656 is Qwen's token for a video.
_VIDEO = Sign(
    r"video_(?:features|embeds|input)|encode_videos|\(pixel_values_videos?",
    r"(?:<\|video_pad\|>){2}|\[151656 \* |<video>(?![\"'])|to read video",
)
_AUDIO = r"audio_(?:tower|encoder)|get_audio_(?:features|embedding)|modeling_whisper"
_ACCELERATOR = r"\b(HIP|NPU|XPU|MLU|MUSA|MPS)(?: backend)? (?:out of memory|error)|(EL0004|ACL_ERROR|207001|NPU_OUT)"


def read_setup(command: Command | None, log: str, frames: Sequence[Frame], report: str, *, in_vision: bool) -> Setup:
    """Of a setting that is stated twice, the later value counts."""
    before, echo, after = log.rpartition(_SWIFT_COMMAND)
    if _SWIFT_COMMAND in before:  # an earlier run
        log = echo + after
    whole = Evidence(f"{_as_echoed(command)}\n{log}", "\n".join(" ".join(frame) + " " for frame in frames))
    seen = whole._replace(log=re.sub(_TEACHERS_DEEPSPEED, "", whole.log))  # or it would pass for the student's
    trainer = next((name for name, sign in _TRAINERS.items() if seen.shows(sign)), None)
    if trainer == "megatron" and seen.shows(_TRAINERS["ms-swift"]):
        trainer = "megatron-swift"
    device = re.search(_ACCELERATOR, report)
    stage = next((stage for stage, sign in _ZERO_STAGES.items() if seen.shows(sign)), None)
    task = read_task(seen)
    uses = _uses(seen, task, whole.last(_TEACHERS_DEEPSPEED))
    stated_stage = seen.number(_ZERO_STAGE)
    setup = Setup(
        trainer,
        accelerator=(device[1] or "NPU") if device else "CUDA",
        batch_size=seen.number(_BATCH),
        eval_batch_size=seen.number(_EVAL_BATCH),
        workers=seen.number(_WORKERS),
        zero_stage=stated_stage if "sharded_teacher" in uses and stated_stage else stage or stated_stage,
        checkpointing=_checkpointing(seen, trainer),
        attention=_attention(seen),
        uses=uses,
        task=task,
        traits=read_traits(seen, trainer, task),
    )
    if trainer == "ms-swift" and echo and re.match(r"(?!.*--config).* --model.*`", after):
        setup = _with_swift_defaults(setup)
    return _with_media(setup, seen, in_vision)


def _uses(seen: Evidence, task: str | None, teachers_deepspeed: str | None) -> tuple[str, ...]:
    shown = {name: seen.shows(sign) for name, sign in FEATURES.items()}
    shown |= {name: seen.option(option) is value for name, (option, value) in _SWITCHES.items()}
    is_colocated = seen.option("vllm_mode") == "colocate"  # and so any server in the log is a judge's, or a teacher's
    shown["server_log"] = not is_colocated and (shown["server_log"] or any(words in seen.log for words in _SERVES))
    shown["teacher"] = task in ("gkd", "distillation") or bool(seen.option("teacher_model"))
    shown["sharded_teacher"] = bool(re.search(rf"(?:zero|z|stage(?:{IS})?)[-_]?3", teachers_deepspeed or ""))
    shown["whole_teacher"] = teachers_deepspeed not in (None, "None", "null") and not shown["sharded_teacher"]
    return tuple(name for name, holds in shown.items() if holds)


def _as_echoed(command: Command | None) -> str:
    if command is None:
        return ""
    variables = (
        f"{name}={value}" for name, value in command.env.items() if name.endswith(("ALLOC_CONF", "INFONCE_USE_BATCH"))
    )
    return " ".join((*variables, *command.argv))


def _with_swift_defaults(setup: Setup) -> Setup:
    """Its whole command is in the log, so what that leaves out has the default."""
    return replace(
        setup,
        batch_size=setup.batch_size or 1,
        eval_batch_size=setup.eval_batch_size or 1,
        checkpointing=setup.checkpointing is not False,
    )


def _checkpointing(seen: Evidence, trainer: str | None) -> bool | None:
    if trainer and trainer.startswith("megatron"):
        granularity = seen.last(_RECOMPUTES)
        return None if granularity is None else granularity == "full"
    if seen.shows(_CHECKPOINTS):
        return True
    if trainer == "llama-factory":  # it overrides the Trainer's flag
        return not re.search(rf"disable_gradient_checkpointing{ON}", seen.log)
    stated = seen.last(_CHECKPOINTING)
    return None if stated is None else stated.lower() != "false"


def _attention(seen: Evidence) -> str | None:
    if re.search(_EAGER, "\n".join(seen.frames.splitlines()[-_LAST_FRAMES:])):
        return "eager"
    stated = "flash" if "/flash_attn/" in seen.frames else seen.last(_ATTENTION)
    return stated and stated.lower().replace("fa2", "flash")


def _with_media(setup: Setup, seen: Evidence, in_vision: bool) -> Setup:
    if re.search(_AUDIO, seen.frames):
        return replace(setup, medium="audio")
    stated = [name.rstrip("/").rpartition("/")[2] for name in dict.fromkeys(re.findall(_MODEL, seen.log))]
    files = [name for pair in re.findall(_MODEL_FILE, seen.frames) for name in pair]
    templates = re.findall(r"/templates?/(internvl|mplug)\.py", seen.frames)
    names = [*stated, *files, *templates]
    family = family_named(names)
    if in_vision and family in (None, OTHER):
        # Only Qwen's tower, and its copies, are called so.
        family = QWEN2 if re.search(r"\bvisual\(", seen.frames) else family
    if not in_vision and (family in (None, OTHER) or not _takes_media(seen, stated)):
        return setup
    setup = replace(setup, medium="video" if seen.shows(_VIDEO) and "get_image_" not in seen.frames else "images")
    if family is None:
        return setup
    flag = "--max_pixels" if family.obeys_flag else None
    frames = find_frame_control(names, family)
    return replace(
        setup,
        image_caps=tuple(filter(None, [family.variable or flag])),
        video_caps=tuple(filter(None, [frames.name if frames else None, family.video_variable])),
    )


def _takes_media(seen: Evidence, stated: Sequence[str]) -> bool:
    """Some files of code serve a text model and a vision model alike."""
    return family_named(stated) is not None or not re.search(r"modeling_(?:gemma3|qwen3_5|llama4)", seen.frames)
