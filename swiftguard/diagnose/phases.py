"""What a traceback says about where in training it was raised."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from swiftguard.core import Phase
from swiftguard.diagnose.lines import split_prefix
from swiftguard.diagnose.patterns import lazy

_FRAME = lazy(r'File ?"([^"]*)", ?line ?\d+,? *in *([\w<>.]+)|[│|] (\S*):\d+ in(?: ([\w<>]+)| *[│|])')
_NUMBERED = lazy(r" +\d+(?: |$)")
_WRAPPED_FRAME = lazy(r"[│|] (?:\S*:\d+ )?(?:in )?([\w<>]+) +[│|]$")
_NOTEBOOK_FRAME = lazy(r"\bFile (\S+):\d+, in (?:[\w<>]+\.)*(\w+)\(")
_MARKED_SOURCE = lazy(r"(?:[│|] [❱>?]|->) +\d+ (.*)")


class Frame(NamedTuple):
    path: str
    function: str
    source: str = ""


class PhasePattern(NamedTuple):
    """A frame shows a phase by its function's whole name, by part of its path, or by part of its source line."""

    phase: Phase
    function: str
    path: str
    source: str

    def matches(self, frame: Frame) -> bool:
        return bool(
            re.fullmatch(self.function, frame.function)
            or re.search(self.path, frame.path)
            or re.search(self.source, frame.source)
        )


_EVAL = PhasePattern(
    Phase.EVAL,
    r"_?evaluate|evaluation_loop|prediction_(?:loop|step)|predict|_evalscope_eval|(?:eval|validation)_step|validate",
    r"/evaluation_loop\.py",
    r"\._?evaluate\(|\.predict\(",
)
_SAVE = PhasePattern(
    Phase.SAVE,
    r"_?save(?:_(?!to_state|for_backward)\w+)?|get_state_dict|_zero3_consolidated_16bit_state_dict",
    r"/checkpoint/state_dict_saver\.py",
    r"\._?save(?:_model|_checkpoint|_pretrained|_state)?\(",
)
_LOAD = PhasePattern(
    Phase.LOAD,
    r"_?from_(?:pretrained|config)|_?load_(?:\w*(?:model|checkpoint|state_dict|dataset|weights|adapter)\w*|optimizer\w*)"
    r"|get_model_(?:tokenizer|processor)\w*|_?prepare_(?:model\w*|deepspeed|fsdp|dataset|for_training|vllm\w*)"
    r"|_move_model_to_device|_wrap_model|get_peft_model|dispatch_model|deepspeed_(?:init|load_checkpoint)"
    r"|init_process_group|_configure_(?:distributed_model|\w*optimizer)|_initialize_kv_caches|from_engine_args"
    r"|initialize_optimizer_states|_setup_for_real_optimizer"
    r"|setup_model_and_optimizer|get_model|get_megatron_optimizer|get_mcore_model|model_provider|initialize_megatron",
    r"/deepspeed/__init__\.py",
    r"from_pretrained\(|accelerator\.prepare\(|deepspeed\.initialize\(|model\.(?:to|cuda)\(|[tT]rainer(?:_cls)?\(",
)
_GENERATE = PhasePattern(
    Phase.GENERATE,
    r"_?generate|_generate_(?:completions|single_turn)|_fast_infer|_infer(?:_single\w*)?|_engine_infer|_?rollout|wake_up"
    r"|_move_\w*model_to_vllm|_?unwrap_model_for_generation|generate_on_policy_outputs|sync_weights",
    r"/transformers/generation/|-packages/vllm/",
    r"\.generate\(",
)
_BACKWARD = PhasePattern(
    Phase.BACKWARD, r"(?:_|custom_|_engine_run_)?backward|backward_step", r"/autograd/graph\.py", r"\.backward\("
)
_OPTIMIZER = PhasePattern(
    Phase.OPTIMIZER,
    r"_?optimizer_step|_take_model_step|_?clip_grad_norm_?|_get_grad_norm|_init_group|_(?:multi|single)_tensor_\w+",
    r"/optim/|/accelerate/optimizer\.py|/ops/adam/|/megatron/core/optimizer/|/fused_adam\.py",
    r"(?:optimizer|optim|opt)\.step\(|self\.engine\.step\(",
)
_LOSS = PhasePattern(
    Phase.LOSS,
    r"\w*cross_entropy\w*|For\w+Loss|\w*loss_func\w*|\w*log_softmax|nll_loss|get_batch_logps|_?convert_to_fp32"
    r"|_?compute_acc|entropy_from_logits|compute_language_model_loss",
    r"/loss(?:/|\.py|_utils\.py)",
    r"loss_f(?:ct|n|unc|unction)\(|cross_entropy\(|logits\.(?:float\(|to\(torch\.float)|shift_logits|log_softmax\(",
)
_FORWARD = PhasePattern(Phase.FORWARD, r"\w*forward|forward_step|_call_impl", r"(?!)", r"\bmodel\(")

# These enclose forward passes, and the outermost one in a traceback wins.
_STAGES = (_EVAL, _SAVE, _LOAD, _GENERATE, _BACKWARD, _OPTIMIZER)

_TRAINING_LOOP = ("_inner_training_loop", "_run_epoch", "training_step")
_CONSTRUCTED = lazy(r"/(?:torch/nn|transformers|deepspeed|peft|trl|vllm|swift/\w*trainers|megatron/core)/")
_IN_MODEL = lazy(r"/modeling_\w+\.py|/gpt_model\.py|\bmodel\(")
_FETCHING = lazy(r"/torch/utils/data/|/accelerate/data_loader\.py")
_VISION = lazy(
    r"(?i)\bvisual\b|vision_(?:tower|model|encoder)|get_(?:image|video)_features|extract_feature|\bvpm\b"
    r"|modeling_\w*(?:siglip|clip|vit\b|vision|aimv2)|pixel_values\w*\b.*grid_thw|\.patch_embed\(|visual_tokenizer"
    r"|encode_(?:images|videos)|get_vision_embedding"
)
# The package, and not an environment or a folder that is named after it.
_VLLM_FILE = lazy(
    r"-packages/vllm(?:_\w+)?/|/vllm_(?:engine|generation|client)\.py"
    r"|/vllm/(?:v1|worker|engine|executor|model_executor|device_allocator|entrypoints|distributed|attention)/"
)
_ROLLS_OUT = lazy(r"(?:trainer|rollout)\w*\.py")


def read_frames(lines: Iterable[str]) -> list[Frame]:
    """The frames of Python's tracebacks and of rich's, outermost first."""
    frames: list[Frame] = []
    for line in lines:
        if found := list(_FRAME().finditer(line)):
            frames += (Frame((at[1] or at[3] or "").replace("\\", "/"), at[2] or at[4] or "") for at in found)
        elif cell := _NOTEBOOK_FRAME().search(line):
            frames.append(Frame(cell[1], cell[2]))
        elif frames and (marked := _MARKED_SOURCE().search(line)):
            frames[-1] = frames[-1]._replace(source=marked[1])
        elif not frames or frames[-1].source or _NUMBERED().match(line):
            continue
        elif "│" not in line:
            frames[-1] = frames[-1]._replace(source=split_prefix(line)[1])
        elif wrapped := _WRAPPED_FRAME().search(line):
            frames[-1] = frames[-1]._replace(function=frames[-1].function or wrapped[1])
    return frames


def phase_of(frames: Sequence[Frame]) -> Phase | None:
    stepping = False
    # What calls the training loop is the user's own code, whose names prove nothing.
    frames = frames[next((at for at, frame in enumerate(frames) if frame.function in _TRAINING_LOOP), 0) :]
    for index, frame in enumerate(frames):
        if _FETCHING().search(frame.path):
            return None
        stepping = stepping or frame.function in ("training_step", "compute_loss", "forward")
        stage = next((pattern for pattern in _STAGES if pattern.matches(frame)), None)
        if frame.function == "__init__" and _CONSTRUCTED().search(frame.path):
            stage = _LOAD
        if stage is _BACKWARD and any(_is_engine_step(inner) for inner in frames[index:]):
            return Phase.OPTIMIZER
        if stage and not (stepping and stage in (_LOAD, _SAVE)):
            return stage.phase
    return _phase_within_step(frames)


def _is_engine_step(frame: Frame) -> bool:
    # Under DeepSpeed, accelerate takes the optimizer step inside its own `backward`.
    return (frame.function == "step" and "/deepspeed/" in frame.path) or "engine.step(" in frame.source


def _phase_within_step(frames: Sequence[Frame]) -> Phase | None:
    if not frames:
        return None
    # A function named for the loss may itself run the model.
    in_model = max((at for at, frame in enumerate(frames) if _IN_MODEL().search(frame.path + frame.source)), default=0)
    if any(_LOSS.matches(frame) for frame in frames[in_model:]):
        return Phase.LOSS
    innermost = frames[-1]
    if "loss" in innermost.function and not _FORWARD.matches(innermost):
        return Phase.LOSS
    if any(_FORWARD.matches(frame) for frame in frames):
        return Phase.FORWARD
    return Phase.OPTIMIZER if innermost.function == "step" and re.search("optim|adam", innermost.path) else None


def is_in_vllm(frames: Sequence[Frame]) -> bool:
    # In a model's own code, the word means a vision LLM.
    return any(
        _VLLM_FILE().search(frame.path) or ("vllm" in frame.function and _ROLLS_OUT().search(frame.path))
        for frame in frames
    )


def is_in_vision(frames: Sequence[Frame]) -> bool:
    return any(_VISION().search(f"{frame.path.rpartition('/')[2]} {frame.function} {frame.source}") for frame in frames)
