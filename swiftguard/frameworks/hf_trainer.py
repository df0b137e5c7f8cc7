"""Scripts built on transformers' Trainer, TRL's included."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from swiftguard.core import Job, PixelControl, UserError
from swiftguard.frameworks.command.arguments import Arguments, Precedence, whole_number
from swiftguard.frameworks.command.files import ConfigFile
from swiftguard.frameworks.command.installation import parse_version
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.framework import Framework
from swiftguard.frameworks.models import find_family
from swiftguard.frameworks.trainer_base import ACCUMULATION, CHECKPOINTING, TrainingCommand
from swiftguard.knobs import KNOBS, Settings

DEFAULT_BATCH = 8
TRL_CHECKPOINTS_SINCE = (0, 22)

_DISTINCTIVE_FLAGS = frozenset(
    {"per_device_train_batch_size", "per_device_eval_batch_size", "per_gpu_train_batch_size", "save_strategy"}
    | {"eval_strategy", "evaluation_strategy", "save_total_limit", "overwrite_output_dir", "load_best_model_at_end"}
)
_BATCH_FLAGS = ("per_gpu_train_batch_size", "per_device_train_batch_size")
# How other programs name their training batch, as a key or as the last part of a dotted flag or override.
_OTHER_BATCH_KEY = re.compile(
    r"(.*\.)?((micro|mini|global|total|local|train|training|per|device|gpu)_?)*(batch(_?size)?|bsz?|mbs)(_per_\w+)?"
)
_LENGTH_FLAGS = (
    *("max_seq_length", "model_max_length", "max_length", "max_seq_len", "cutoff_len", "block_size"),
    *("max_sequence_length", "seq_length", "max_source_length"),
)
_PIXEL_FLAGS = ("max_pixels", "image_max_pixels")
_TUNABLE_IN_CODE = ("batch_size", "grad_accum", "eval_batch_size", "checkpointing", "expandable_segments")

_TRL_CONFIG = r"(SFT|DPO|KTO|ORPO|CPO|GRPO|GKD|PPO|Reward)Config"
_ARGUMENT_CLASS = rf"(?:TrainingArguments|\b{_TRL_CONFIG})"
_PARSER = r"HfArgumentParser|TrlParser"
_IN_A_COPY = rf"(\breplace|{_ARGUMENT_CLASS})\((?:[^()]|\([^()]*\))*?\b"
_ASSIGNS_BATCH = rf"(\.|{_IN_A_COPY})(per_device_train_batch_size|{ACCUMULATION})\s*[*/]*=(?!=)"
_EVALUATES = r"\.(evaluate|predict)\("
_SKIPS_TRAINING = re.compile(
    r"(eval|evaluate|test|predict)_only|only_(eval|evaluate|test|predict)|(skip|no)_train(ing)?"
)
_QUANTISES = r"BitsAndBytesConfig\(|load_in_[48]bit\s*=\s*True|prepare_model_for_(kbit|int8)_training\("


def _match(invocation: Invocation) -> int:
    invocation = copy.deepcopy(invocation)
    if invocation.arguments.flags.find("help") or invocation.launcher.target[-1] in ("swift", "megatron"):
        return 0
    source = invocation.script_source()
    _attach_config(invocation, strict=_parses(source))
    return int(_parses(source) or _builds(source) or (_has_flags(invocation) and not _has_its_own_batch(invocation)))


def _parses(source: str) -> bool:
    return bool(re.search(_PARSER, source) and re.search(_ARGUMENT_CLASS, source))


def _builds(source: str) -> bool:
    return not _parses(source) and bool(re.search(_ARGUMENT_CLASS + r"\(", re.sub(r"\bclass \w+", "", source)))


def _has_flags(invocation: Invocation) -> bool:
    return not _DISTINCTIVE_FLAGS.isdisjoint(invocation.arguments.names())


def _has_its_own_batch(invocation: Invocation) -> bool:
    """A program may borrow some of the Trainer's names, and yet keep its batch size under another."""
    arguments = invocation.arguments
    if "axolotl" in re.split(r"[./]", invocation.launcher.target[-1]):  # its config need not name the batch at all
        return True
    if arguments.given(*_BATCH_FLAGS):
        return False
    words = (word for item in arguments.flags.items for word in item.values)
    overrides = [word.partition("=")[0].lstrip("+") for word in words if "=" in word]
    in_file = _keys(arguments.config.content) if arguments.config else ()
    return any(map(_OTHER_BATCH_KEY.fullmatch, (*arguments.names(), *overrides, *in_file)))


def _keys(section: Mapping[str, object]) -> Iterator[str]:
    for key, value in section.items():
        yield str(key)
        if isinstance(value, dict) and key != "deepspeed":  # whose batch fields follow the Trainer's
            yield from _keys(value)


def _attach_config(invocation: Invocation, *, strict: bool) -> None:
    """Takes a file for the Trainer's arguments only when it holds some. `strict`: a broken one is an error."""
    arguments = invocation.arguments
    items = arguments.flags.items
    first = items[0] if items and not items[0].spelling else None
    flag = first or arguments.flags.find("config")
    if flag is None or not flag.values or not flag.values[0].endswith((".json", ".yaml", ".yml")):
        return
    try:
        config = ConfigFile.load(invocation.path(flag.values[0]), "the config", arguments.problems if strict else [])
    except UserError:
        if strict:
            raise
        return
    if config and not config.content.keys().isdisjoint({*_DISTINCTIVE_FLAGS, *(["output_dir"] if strict else [])}):
        arguments.config, arguments.config_flag = config, flag
        # Scripts commonly read a file only when it is their sole argument.
        arguments.precedence = Precedence.FILE_ONLY if first and len(items) == 1 else Precedence.FLAGS_WIN
        if flag is not first:
            invocation.env_block, invocation.env_block_wins = "env", True


class ScriptCommand(TrainingCommand):
    _batch_flags = _BATCH_FLAGS
    _eval_batch_flags = ("per_gpu_eval_batch_size", "per_device_eval_batch_size")
    _length_flags = _LENGTH_FLAGS

    def __init__(
        self, framework: Framework, invocation: Invocation, versions: Mapping[str, str], gpus: int | None
    ) -> None:
        self._source = source = invocation.script_source()
        _attach_config(invocation, strict=_parses(source))
        # A script that builds its arguments from flags of its own would reject those that a trial adds.
        set_in_code = _builds(source) and not (_has_flags(invocation) and re.search(_PARSER, source))
        super().__init__(framework, invocation, versions, gpus)
        arguments = self._arguments
        self._read_zero()
        trl = re.search(rf"\b{_TRL_CONFIG}", source)
        self._quantised = _quantised_by_flag(arguments) or bool(set_in_code and re.search(_QUANTISES, source))
        self._places_model = bool(arguments.given("device_map") or re.search(r"device_map\s*=\s*.auto", source))
        self._pixel_flag = arguments.given(*_PIXEL_FLAGS)
        reads_variable = not source or "MAX_PIXELS" in source
        self._pixel_variable = whole_number(self._variables.get("MAX_PIXELS")) if reads_variable else None
        # The objective's rules go by the task's name, which for a script is only known from its source.
        job = replace(self._describe(bool(trl)), task=trl[1].lower() if trl else "script")
        if set_in_code:
            job = replace(_as_set_in_code(job), evaluates=bool(re.search(_EVALUATES, source)))
        splits_model = self._spare_gpus or (self._places_model and (self._visible or 0) > 1)
        self.job = replace(self._complete(job, splits_model=splits_model, quantised=self._quantised), task="script")

    @property
    def _spare_gpus(self) -> bool:
        return self._topology.ranks == 1 and not self._invocation.launcher.distributes and (self._visible or 0) > 1

    def _describe(self, uses_trl: bool) -> Job:
        arguments = self._arguments
        trl = parse_version(self._versions.get("trl"))
        length = arguments.integer(*_LENGTH_FLAGS, minimum=None) or 0
        settings = Settings(
            batch_size=arguments.integer(*self._batch_flags) or DEFAULT_BATCH,
            grad_accum=arguments.integer(ACCUMULATION) or 1,
            eval_batch_size=arguments.integer(*self._eval_batch_flags) or DEFAULT_BATCH,
            max_length=length if length > 0 else None,
            max_pixels=arguments.integer(*_PIXEL_FLAGS) or self._pixel_variable,
            checkpointing=arguments.boolean(CHECKPOINTING, uses_trl and bool(trl and trl >= TRL_CHECKPOINTS_SINCE)),
        )
        control = self._pixel_control()
        fixed = (
            {} if control else {"max_pixels": "the command sets no pixel cap, and scripts have no common flag for it"}
        )
        if not arguments.given(*_LENGTH_FLAGS):
            fixed["max_length"] = "the command sets no length, and scripts have no common flag for it"
        replicas = self._replicas()
        script = self._invocation.script_path()
        adapts = any("lora" in name or "peft" in name for name in arguments.names()) or "LoraConfig(" in self._source
        return Job(
            command=self._invocation.command,
            framework=self.framework.name,
            settings=settings,
            data_parallel=self._topology.ranks * replicas,
            origins={"max_pixels": control.name if control else "default"},
            warnings=tuple(self._own_warnings(replicas)),
            unsearchable="the script has its own training loop" if self._has_own_loop else None,
            fixed=fixed,
            truncation="right",
            pixel_control=control,
            evaluates=self._evaluates_during_training() or arguments.boolean("do_eval"),
            adjusts_batch="trainer" in self._source.lower() and bool(re.search(_ASSIGNS_BATCH, self._source)),
            may_not_train=self._may_not_train,
            output_dir=self._invocation.path(arguments.text("output_dir") or "trainer_output"),
            inputs=(script,) if script else (),
            trains_all_weights=not (adapts or self._quantised),
        )

    @property
    def _has_own_loop(self) -> bool:
        source = self._source
        return "Accelerator(" in source and "add_argument(" in source and not re.search(r"Trainer\b|" + _PARSER, source)

    @property
    def _may_not_train(self) -> bool:
        arguments, source = self._arguments, self._source
        if any(map(_SKIPS_TRAINING.fullmatch, arguments.names())):
            return True
        if arguments.boolean("do_train"):
            return False
        if re.search(r"\.do_train\b", source) or (re.search(_EVALUATES, source) and ".train(" not in source):
            return True
        return any(map(arguments.boolean, ("do_eval", "do_predict"))) and not self._evaluates_during_training()

    def _replicas(self) -> int:
        """One process with several GPUs gives each a micro-batch, through DataParallel."""
        replicates = "transformers" in self._source and not (self._places_model or self._quantised or self._zero.used)
        return self._visible or 1 if self._spare_gpus and replicates else 1

    def _own_warnings(self, replicas: int) -> list[str]:
        warnings = []
        if replicas > 1:
            warnings.append(
                f"{replicas} GPUs are visible to one process, so Trainer uses DataParallel, which loads the first GPU "
                f"most. Start it with torchrun --nproc_per_node {replicas}."
            )
        if "MAX_PIXELS" in self._variables and self._source and "MAX_PIXELS" not in self._source:
            warnings.append("MAX_PIXELS is ms-swift's variable, and this script does not mention it.")
        transformers = parse_version(self._versions.get("transformers")) or ()
        if transformers >= (4, 52) and self._arguments.given("evaluation_strategy"):
            warnings.append("--evaluation_strategy belongs to older versions of transformers. Use --eval_strategy.")
        return warnings

    def _pixel_control(self) -> PixelControl | None:
        name = f"--{self._pixel_flag}" if self._pixel_flag else "MAX_PIXELS" if self._pixel_variable else None
        family = find_family((), self._model)
        if name and family and family.qwen_utils:
            return PixelControl(name, family.pixels_per_token, family.step, family.default)
        return PixelControl(name, None, 28 * 28, None) if name else None

    def _evaluates_during_training(self) -> bool:
        return (self._arguments.text(*self._eval_strategy_flags) or "no").lower() not in ("no", "false")

    def _write_pixels(self, draft: Invocation, cap: int | None) -> None:
        if cap is None:
            draft.arguments.remove(*_PIXEL_FLAGS)
            draft.remove_variable("MAX_PIXELS")
        elif self._pixel_flag:
            draft.arguments.set(self._pixel_flag, cap)
            for name in ("min_pixels", "image_min_pixels"):
                if (whole_number(self._arguments.text(name)) or 0) > cap:
                    draft.arguments.set(name, cap)
        elif self._pixel_variable:
            draft.set_variable("MAX_PIXELS", str(cap))


def _quantised_by_flag(arguments: Arguments) -> bool:
    switches = ("load_in_4bit", "load_in_8bit", "q_lora", "qlora", "use_qlora", "use_4bit", "use_4bit_quantization")
    bits = arguments.text("quantization_bit", "quant_bits", "bits")
    return bits in ("2", "3", "4", "8") or any(map(arguments.boolean, switches))


def _as_set_in_code(job: Job) -> Job:
    reason = "the script sets its training arguments in code"
    unknown = [knob for knob in KNOBS if knob != "expandable_segments"]
    return replace(
        job,
        set_in_code=True,
        origins=dict.fromkeys(unknown, "unknown: set in the script"),
        fixed={knob: reason for knob in KNOBS if knob not in _TUNABLE_IN_CODE},
        pixel_control=None,
        output_dir=None,
    )


HF_TRAINER = Framework("hf-trainer", _match, ScriptCommand, is_script=True)
