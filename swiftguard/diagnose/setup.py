"""What a log shows of the job: from the command and settings that it echoes, and from the failure's traceback."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from swiftguard.core import Command, Setup
from swiftguard.diagnose.patterns import lazy
from swiftguard.diagnose.phases import Frame
from swiftguard.families import OTHER, QWEN2, family_named, find_frame_control

BATCH_KEYWORD = b"batch"
STATES_THE_BATCH = lazy(rb"batch[-_ ]size\w{0,8}(?: per device)?\W{1,60}\d")

# As a flag, in a list of arguments, a dataclass, JSON or YAML, or in the dotted tables of Megatron and DeepSpeed.
_IS = r"""['"]?(?: ?[:=] *|, ?(?=['"])| \.{2,} *| +)['"]?"""
_ON = rf"""(?:{_IS}(?:[Tt]rue|1)\b|(?= +--|['"], ?['"]--|`|\n))"""
_SWIFT_COMMAND = "run sh: `"
_LAST_FRAMES = 3


class Sign(NamedTuple):
    """Something shows in the traceback's frames, each as `path function source`, or anywhere in the log."""

    in_frames: str = r"(?!)"
    in_log: str = r"(?!)"


# The first that shows is the trainer, since each builds on later ones. A path must go on into the package, or an
# environment with its name would count.
_TRAINERS = {
    "megatron-swift": Sign(
        r"/swift/(?:cli/_)?megatron/", r"swift/cli/_megatron/|Megatron\w{2,8}Arguments\(|megatron (?:sft|pt|rlhf) "
    ),
    "megatron": Sign(r"/megatron/(?:core/|training|legacy/|model/)", r"\| consumed samples:"),
    "ms-swift": Sign(
        r"/swift/(?:llm|cli|\w*trainers|pipelines|template|model|tuners)/",
        r"swift/cli/|[A-Z]:swift\]|swift (?:sft|pt|rlhf) |global_step/max_steps",
    ),
    "llama-factory": Sign(
        r"/(?:llamafactory|llmtuner)/(?:train|model|launcher|cli|data)", r"llamafactory(?:[./]\w+[./:]|-cli )|lmf train"
    ),
    "axolotl": Sign(
        r"/axolotl/(?:cli|core|train|utils|monkeypatch|loaders)", r"axolotl(?:\.(?:cli|train|utils)| train)"
    ),
    "trl": Sign(r"/trl/(?:trainer|scripts|cli|experimental)", r"trl (?:sft|dpo|kto|grpo) "),
    "transformers": Sign(r"/transformers/trainer\w*\.py", r"per_device_train_batch_size|Instantaneous batch size"),
}
FEATURES = {
    "lora": Sign(
        r"/peft/|/tuners/lora",
        rf"(?:train|tuner|sft|finetuning)_type{_IS}lora|adapter{_IS}q?lora|method: LoRA|use_peft{_ON}",
    ),
    "quantisation": Sign(
        r"/bitsandbytes/(?:nn|autograd)|/lora/bnb\.py", rf"quant(?:_bits|ization_bit){_IS}[1-8]|load_in_[48]bit{_ON}"
    ),
    "small_optimizer": Sign(r"/bitsandbytes/optim/", r"adamw?(?:_bnb|_torch)?_[48]bit"),
    "fsdp": Sign(r"/distributed/(?:_composable/)?fsdp/", rf"fsdp{_IS}(?:full_shard|fsdp2)|use_fsdp{_ON}|: FSDP\b"),
    "offload": Sign(
        r"/cpu_adam\.py",
        r"(?:zero|z)[23][-_]offload|cpu_adam(?! \.)|DeepSpeedCPUAdam|offload_optimizer\W{1,8}device\W{1,5}(?:cpu|nvme)"
        rf"|optimizer_cpu_offload{_ON}",
    ),
    "fused_loss": Sign(
        r"/liger_kernel/", rf"(?:use|enable)_liger(?:_kernel)?{_ON}|liger_fused_linear_cross_entropy{_ON}"
    ),
    "sequence_parallel": Sign(in_log=rf"(?:sequence|context)[-_]parallel[-_]size{_IS}(?:[2-9]|1\d)"),
    "own_script": Sign(r" <module> "),  # the traceback is whole, so no other trainer is hidden above it
    "video_settings": Sign(in_log=r"(?:Using environment variable `|\s)(?:VIDEO_\w+|FPS\w*|\w*FRAMES)[`=]"),
    "pairs": Sign(r"/(?:dpo|kto|orpo|cpo)(?:_trainer\.py|/trainer\.py)", rf"rlhf_type{_IS}(?:dpo|kto|orpo|cpo|simpo)"),
    "vllm": Sign(in_log=rf"Sleep mode freed|GPU KV cache size|# (?:GPU|cuda) blocks: |use_vllm{_ON}"),
    "vllm_server": Sign(r"/vllm_client\.py", rf"vllm_mode{_IS}server"),
    "vllm_sleep": Sign(r" wake_up ", rf"Sleep mode freed|sleep_level{_IS}[12]|vllm_enable_sleep_mode{_ON}"),
    "vllm_offload": Sign(in_log=rf"offload_model{_ON}"),
    # torch's own message suggests the option, whether or not it is set.
    "expandable_segments": Sign(in_log=r"(?<!tting\s)PYTORCH_\w*ALLOC_CONF\W{1,4}\S*expandable_segments:True(?!\s+to)"),
    # Windows, and the wording of torch 2.0 and older.
    "fixed_segments": Sign(
        r"(?m)^[A-Za-z]:/",
        r"expandable_segments not supported|\(GPU \d+;.{0,200}reserved in total.{0,99}max_split_size",
    ),
}
_ZERO_STAGES = {
    3: Sign(r"/zero/(?:stage3|partition_parameters|parameter_offload|partitioned_param_coordinator)\.py"),
    2: Sign(r"/zero/stage_1_and_2\.py"),
}
_ZERO_STAGE = (
    rf"""(?:deepspeed{_IS}[^\s'"]*?(?:zero|z|stage)[-_]?|zero_optimization\W{{1,12}}stage{_IS}|zero_stage{_IS}"""
    r"|ZeRO stage |Detected DeepSpeed ZeRO-)([0-3])(?!\d)|zero_optimization_stage \.+ ([0-3])"
)
_BATCH = (
    r"(?:per_(?:device|gpu)_train_batch_size|per-device-train-batch-size|micro[-_]batch[-_]size(?:_per_gpu)?"
    rf"|atch size per device|--(?:train_)?batch[-_]size){_IS}(\d{{1,6}})\b"
)
_EVAL_BATCH = rf"eval[-_]batch[-_]size{_IS}(\d{{1,6}})\b|Num examples = \d+\n.{{0,99}} Batch size = (\d{{1,6}})"
_WORKERS = rf"dataloader_num_workers{_IS}(\d{{1,6}})\b"
_CHECKPOINTING = rf"(?<!vit_)(?<!able_)(?<!no_)gradient[-_]checkpointing(?:{_IS}([Ff]alse)|({_ON}))"
_CHECKPOINTS = Sign(
    r"/utils/checkpoint\.py|/activation_checkpointing/",
    r"incompatible with gradient checkpointing|Gradient checkpointing enabled",
)
_RECOMPUTES = rf"recompute[-_]granularity{_IS}(\w+)"
_ATTENTION = rf"(?:attn_impl(?:ementation)?|flash_attn){_IS}(eager|sdpa|flash|fa2)|Using (Flash)Attention"
_EAGER = r"eager_attention_forward|(?:attn_|attention_)?(?:weights|scores) = .*(?:softmax|matmul)\("
_MODEL = (
    rf"""(?:--model|model_type|model_name_or_path|model_id_or_path|base_model|[ (]model(?==')){_IS}([\w./-]{{3,200}})"""
)
_MODEL_FILE = r"/(?:transformers_modules/([^ ]+?)/)?(modeling_\w+)\.py"
# In a printed sample, and not in the tokenizer's list of special tokens. 151656 is Qwen's token for a video.
_VIDEO = Sign(
    r"video_(?:features|embeds)|encode_videos|\(pixel_values_videos?",
    r"(?:<\|video_pad\|>){2}|\[151656 \* |<video>(?![\"'])|to read video",
)
_AUDIO = r"audio_(?:tower|encoder)|get_audio_(?:features|embedding)|modeling_whisper"
_ACCELERATOR = r"\b(HIP|NPU|XPU|MLU|MUSA|MPS)(?: backend)? (?:out of memory|error)|(EL0004|ACL_ERROR|207001|NPU_OUT)"


def read_setup(command: Command | None, log: str, frames: Sequence[Frame], report: str, *, in_vision: bool) -> Setup:
    """Of a setting that is stated twice, the later value counts."""
    before, echo, after = log.rpartition(_SWIFT_COMMAND)
    if _SWIFT_COMMAND in before:  # an earlier run
        log = echo + after
    seen = _Evidence(f"{_as_echoed(command)}\n{log}", "\n".join(" ".join(frame) + " " for frame in frames))
    trainer = next((name for name, sign in _TRAINERS.items() if seen.shows(sign)), None)
    if trainer == "megatron" and seen.shows(_TRAINERS["ms-swift"]):
        trainer = "megatron-swift"
    device = re.search(_ACCELERATOR, report)
    stage = next((stage for stage, sign in _ZERO_STAGES.items() if seen.shows(sign)), None)
    setup = Setup(
        trainer,
        accelerator=(device[1] or "NPU") if device else "CUDA",
        batch_size=seen.number(_BATCH),
        eval_batch_size=seen.number(_EVAL_BATCH),
        workers=seen.number(_WORKERS),
        zero_stage=stage or seen.number(_ZERO_STAGE),
        checkpointing=_checkpointing(seen, trainer),
        attention=_attention(seen),
        uses=tuple(name for name, sign in FEATURES.items() if seen.shows(sign)),
    )
    if trainer == "ms-swift" and echo and re.match(r"(?!.*--config).* --model.*`", after):
        setup = _with_swift_defaults(setup)
    return _with_media(setup, seen, in_vision)


def _as_echoed(command: Command | None) -> str:
    if command is None:
        return ""
    variables = (f"{name}={value}" for name, value in command.env.items() if name.endswith("ALLOC_CONF"))
    return " ".join((*variables, *command.argv))


class _Evidence(NamedTuple):
    log: str
    frames: str

    def shows(self, sign: Sign) -> bool:
        return bool(re.search(sign.in_frames, self.frames) or re.search(sign.in_log, self.log))

    def last(self, pattern: str) -> str | None:
        """The one group that matched."""
        found = re.findall(pattern, self.log)
        return "".join(found[-1]) if found else None

    def number(self, pattern: str) -> int | None:
        digits = self.last(pattern)
        return int(digits) if digits else None


def _with_swift_defaults(setup: Setup) -> Setup:
    """Its whole command is in the log, so what that leaves out has the default."""
    return replace(
        setup,
        batch_size=setup.batch_size or 1,
        eval_batch_size=setup.eval_batch_size or 1,
        checkpointing=setup.checkpointing is not False,
    )


def _checkpointing(seen: _Evidence, trainer: str | None) -> bool | None:
    if trainer and trainer.startswith("megatron"):
        granularity = seen.last(_RECOMPUTES)
        return None if granularity is None else granularity == "full"
    if seen.shows(_CHECKPOINTS):
        return True
    if trainer == "llama-factory":  # it overrides the Trainer's flag
        return not re.search(rf"disable_gradient_checkpointing{_ON}", seen.log)
    stated = seen.last(_CHECKPOINTING)
    return None if stated is None else stated.lower() != "false"


def _attention(seen: _Evidence) -> str | None:
    if re.search(_EAGER, "\n".join(seen.frames.splitlines()[-_LAST_FRAMES:])):
        return "eager"
    stated = "flash" if "/flash_attn/" in seen.frames else seen.last(_ATTENTION)
    return stated and stated.lower().replace("fa2", "flash")


def _with_media(setup: Setup, seen: _Evidence, in_vision: bool) -> Setup:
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


def _takes_media(seen: _Evidence, stated: Sequence[str]) -> bool:
    """Some files of code serve a text model and a vision model alike."""
    return family_named(stated) is not None or not re.search(r"modeling_(?:gemma3|qwen3_5|llama4)", seen.frames)
