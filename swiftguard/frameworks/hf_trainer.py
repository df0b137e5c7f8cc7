"""Scripts built on transformers' Trainer."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from swiftguard.core import Job, PixelControl, UserError
from swiftguard.documents import DOCUMENT_SUFFIXES
from swiftguard.frameworks import further_trainers
from swiftguard.frameworks.bindings import Binding, Draft, attention, by_side_file, count, flag, switch
from swiftguard.frameworks.command.arguments import Precedence, whole_number
from swiftguard.frameworks.command.files import ConfigFile
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.modules import Module, Modules
from swiftguard.frameworks.command.reach import used_source
from swiftguard.frameworks.command.topology import Topology
from swiftguard.frameworks.framework import Framework
from swiftguard.frameworks.models import find_family
from swiftguard.frameworks.reading import NO_VISION_TOWER
from swiftguard.frameworks.writing import SPLIT, TrainingCommand
from swiftguard.runtime.attach.arguments import AS_REHEARSED, RENAMED
from swiftguard.runtime.shared.knobs import KNOBS, Settings

DEFAULT_BATCH = 8
_RENAMED_SINCE = (5, 23)  # of transformers

_DISTINCTIVE_FLAGS = frozenset(
    {"per_device_train_batch_size", "per_device_eval_batch_size", "per_gpu_train_batch_size", "save_strategy"}
    | {"eval_strategy", "evaluation_strategy", "save_total_limit", "overwrite_output_dir", "load_best_model_at_end"}
)
_BATCH_FLAGS = ("per_gpu_train_batch_size", "per_device_train_batch_size")
_EVAL_BATCH_FLAGS = ("per_gpu_eval_batch_size", "per_device_eval_batch_size")
# How other programs name their training batch, as a key or as the last part of a dotted flag or override.
_OTHER_BATCH_KEY = re.compile(
    r"(.*\.)?((micro|mini|global|total|local|train|training|per|device|gpu)_?)*(batch(_?size)?|bsz?|mbs)(_per_\w+)?"
)
_LENGTH_FLAGS = (
    *("max_seq_length", "model_max_length", "max_length", "max_seq_len", "cutoff_len", "block_size"),
    *("max_sequence_length", "seq_length", "max_source_length"),
)
_PIXEL_FLAGS = ("max_pixels", "image_max_pixels")

_TRL_METHODS = "SFT|DPO|KTO|ORPO|CPO|BCO|GRPO|RLOO|GKD|PPO|Reward|OnlineDPO|NashMD|XPO"
TRL_CONFIG = rf"\b({_TRL_METHODS})Config"
TRL_TRAINER = rf"\b({_TRL_METHODS}|Distillation)Trainer\b"
_ARGUMENT_CLASS = rf"(?:TrainingArguments|{TRL_CONFIG})"
_PARSER = r"HfArgumentParser|TrlParser"
_IMPORTS_THE_TRAINER = r"from transformers[\w.]* import (\([^)]*|.*)\b(Seq2Seq)?Trainer\b|\btransformers\.Trainer\b"
_EVALUATES = r"\.(evaluate|predict)\("
_SKIPS_TRAINING = re.compile(
    r"(eval|evaluate|test|predict)_only|only_(eval|evaluate|test|predict)|(skip|no)_train(ing)?"
)
_QUANTISES = r"BitsAndBytesConfig\(|load_in_[48]bit\s*=\s*True|prepare_model_for_(kbit|int8)_training\("


def _match(invocation: Invocation) -> int:
    if invocation.arguments.flags.find("help"):
        return 0
    source = source_of(invocation)
    invocation = copy.deepcopy(invocation)
    attach_config(invocation, strict=_parses(source))
    return int(_shows_a_trainer(source) or (_has_flags(invocation) and not _has_its_own_batch(invocation)))


def source_of(invocation: Invocation) -> str:
    """The script's own. Where that does not show the Trainer's arguments, also what it uses of its modules."""
    if invocation.source is None:
        own = invocation.script_source()
        used = "" if _parses(own) or _builds(own) else used_source(Modules(invocation))
        invocation.source = f"{own}\n{used}" if re.search(r"Trainer[()]", used) and _shows_a_trainer(used) else own
    return invocation.source


def _shows_a_trainer(source: str) -> bool:
    return _parses(source) or _builds(source) or _builds_a_trainer(source)


def _builds_a_trainer(source: str) -> bool:
    """Other libraries have classes of these names too."""
    calls = re.sub(r"\bclass \w+", "", source)
    of_trl = re.search(r"\b(from|import) trl\b", source) and re.search(TRL_TRAINER + r"\(", calls)
    return bool(of_trl or (re.search(_IMPORTS_THE_TRAINER, source) and "Trainer(" in calls))


def _parses(source: str) -> bool:
    return bool(re.search(_PARSER, source) and re.search(_ARGUMENT_CLASS, source))


def _builds(source: str) -> bool:
    return not _parses(source) and bool(re.search(_ARGUMENT_CLASS + r"\(", re.sub(r"\bclass \w+", "", source)))


def _has_flags(invocation: Invocation) -> bool:
    return not _DISTINCTIVE_FLAGS.isdisjoint(invocation.arguments.names())


def _has_its_own_batch(invocation: Invocation) -> bool:
    """A program may borrow some of the Trainer's names, and yet keep its batch size under another."""
    arguments = invocation.arguments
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


def attach_config(invocation: Invocation, *, strict: bool) -> None:
    """Takes a file for the Trainer's arguments only when it holds some. `strict`: a broken one is an error."""
    arguments = invocation.arguments
    item = arguments.flags.first_operand() or arguments.flags.find("config")
    if item is None or not item.values or not item.values[0].lower().endswith(DOCUMENT_SUFFIXES):
        return
    try:
        config = ConfigFile.load(invocation.path(item.values[0]), "the config", arguments.problems if strict else [])
    except UserError:
        if strict:
            raise
        return
    if config and not config.content.keys().isdisjoint({*_DISTINCTIVE_FLAGS, *(["output_dir"] if strict else [])}):
        arguments.config, arguments.config_flag = config, item
        # Scripts commonly read a file only when it is their sole argument.
        is_alone = not item.spelling and len(arguments.flags.items) == 1
        arguments.precedence = Precedence.FILE_ONLY if is_alone else Precedence.FLAGS_WIN
        if item.spelling:
            invocation.env_block, invocation.env_block_wins = "env", True


class ScriptCommand(TrainingCommand):
    framework = Framework("hf-trainer", is_script=True)
    match = staticmethod(_match)
    _default_output = "trainer_output"

    def __init__(self, invocation: Invocation, versions: Mapping[str, str], gpus: int | None) -> None:
        self._source = self._take_apart(invocation)
        self._set_in_code = self._sets_arguments_in_code(invocation)
        self._modules = self._own_modules(invocation)
        self._adjusts_batch = further_trainers.adjusts_batch(self._modules)
        self._flags_go_further = self._adjusts_batch or further_trainers.builds_several(self._modules)
        super().__init__(invocation, versions, gpus)

    def splits_by_flags(self, settings: Settings, original: Settings) -> bool:
        """A flag reaches every Trainer of a script, and is wrong for one that takes only half of the split from it."""
        parsed = self.job.settings
        if self._set_in_code or original.rows_per_step != parsed.rows_per_step:
            return False
        if settings.zero_stage:  # DeepSpeed's config is filled in from the flags, before any Trainer is built
            return True
        return not (self._flags_go_further or self.ignores_flags) and original.split == parsed.split

    def _changes_in_code(self, settings: Settings, original: Settings) -> dict[str, dict[str, object]]:
        by_flags = self.splits_by_flags(settings, original)
        if by_flags and original.trains_like(self.job.settings) and not self.ignores_flags:
            return {}
        own = original.with_values_of(settings, SPLIT) if by_flags else original
        return {
            name: {"from": getattr(own, knob), "to": getattr(settings, knob)}
            for knob, name in self._overridable.items()
            if knob in SPLIT or getattr(own, knob) != getattr(settings, knob)
        }

    @property
    def _overridable(self) -> dict[str, str]:
        """The knobs that can be set again after a script's code has set them, each with the Trainer's name for it."""
        bound = self.bindings.items()
        turnable = (pair for pair in bound if not (KNOBS[pair[0]].needs_restart or KNOBS[pair[0]].is_saver))
        return {knob: binding.attribute or binding.flags[-1] for knob, binding in turnable if binding.flags}

    def _sets_arguments_in_code(self, invocation: Invocation) -> bool:
        source = self._source
        if _builds(source):  # one that does so from flags of its own would reject those that a trial adds
            return not (_has_flags(invocation) and re.search(_PARSER, source))
        return _builds_a_trainer(source) and not (_parses(source) or _has_flags(invocation))

    def _own_modules(self, invocation: Invocation) -> list[Module]:
        return Modules(invocation).all()

    def _take_apart(self, invocation: Invocation) -> str:
        """Finds the config file and any launcher. Returns the source from which the rest must be guessed."""
        source = source_of(invocation)
        attach_config(invocation, strict=_parses(source))
        return source

    @property
    def _objective(self) -> str:
        return "script"

    @property
    def _checkpoints_by_default(self) -> bool:
        return False

    @property
    def _reads_max_pixels(self) -> bool:
        """The variable."""
        return not self._source or "MAX_PIXELS" in self._source

    @property
    def _output_dir(self) -> str:
        return self._invocation.path(self._arguments.text("output_dir") or self._default_output)

    def _names_of(self, old: str) -> tuple[str, ...]:
        """Of an argument that transformers has renamed: those that the installed version reads, the usual one last."""
        new, has_it = RENAMED[old], self._transformers and self._transformers >= _RENAMED_SINCE
        if self._transformers is None:
            return new, old
        return (new, old, new) if has_it else (old,)

    def _bind(self) -> dict[str, Binding]:
        arguments = self._arguments
        length = flag(
            arguments, *_LENGTH_FLAGS, value=max(0, arguments.integer(*_LENGTH_FLAGS, minimum=None) or 0) or None
        )
        return {
            "batch_size": count(arguments, *_BATCH_FLAGS, default=DEFAULT_BATCH),
            "grad_accum": count(arguments, "gradient_accumulation_steps", default=1),
            "eval_batch_size": count(arguments, *_EVAL_BATCH_FLAGS, default=DEFAULT_BATCH),
            "max_length": length if arguments.given(*_LENGTH_FLAGS) else _not_set("length"),
            "max_pixels": self._bind_pixels(),
            "checkpointing": self._bind_checkpointing(),
            "vision_checkpointing": NO_VISION_TOWER,
            "attention": self._bind_attention(),
        }

    def _bind_attention(self) -> Binding:
        if self._arguments.given("attn_implementation") and not self._set_in_code:
            return attention(self._arguments, "attn_implementation")
        return by_side_file("attention", self._invocation.command.files, "sdpa", None)

    def _bind_checkpointing(self) -> Binding:
        names = self._names_of("gradient_checkpointing")
        binding = switch(self._arguments, *names, default=self._checkpoints_by_default)

        def write(draft: Draft, is_on: bool) -> None:
            assert binding.write is not None
            binding.write(draft, is_on)
            for name, value in AS_REHEARSED.items() if is_on and not draft.settings.zero_stage else ():
                names = self._names_of(name) if name in RENAMED else (name,)
                if not self._arguments.given(*names) and (draft.ranks > 1 or not name.startswith("ddp")):
                    draft.arguments.set(names[-1], value)

        return replace(binding, write=write, attribute="gradient_checkpointing")

    def _bind_pixels(self) -> Binding:
        by_variable = whole_number(self._variables.get("MAX_PIXELS")) if self._reads_max_pixels else None
        name = self._arguments.given(*_PIXEL_FLAGS)
        if not (name or by_variable):
            return _not_set("pixel cap")
        cap = self._arguments.integer(*_PIXEL_FLAGS) or by_variable
        return Binding(cap, f"--{name}" if name else "MAX_PIXELS", _write_pixels, _PIXEL_FLAGS)

    def _describe(self, job: Job) -> Job:
        arguments, source = self._arguments, self._source
        adapts = any("lora" in name or "peft" in name for name in arguments.names()) or "LoraConfig(" in source
        job = replace(
            job,
            task="script",
            truncation="right",
            adjusts_batch=self._adjusts_batch,
            overridable=tuple(self._overridable),
            may_not_train=self._may_not_train,
            trains_all_weights=not (adapts or self._quantises()),
        )
        if self._set_in_code:
            return self._as_set_in_code(job)
        return replace(
            job,
            pixel_control=self._pixel_control(),
            evaluates=job.evaluates or arguments.boolean("do_eval"),
            output_dir=self._output_dir,
        )

    def _as_set_in_code(self, job: Job) -> Job:
        unknown = [knob for knob in KNOBS if knob not in self.bindings or self.bindings[knob].in_trainer]
        fixed = {
            knob: "the script sets its training arguments in code" for knob in unknown if knob not in self._overridable
        }
        return replace(
            job,
            set_in_code=True,
            origins={**job.origins, **dict.fromkeys(unknown, "unknown: set in the script")},
            fixed={**job.fixed, **fixed},
            zero_stages=(),
            offload_stages=(),
            evaluates=bool(re.search(_EVALUATES, self._source)),
        )

    def _inputs(self) -> list[str]:
        paths = (self._invocation.script_path(), *(module.path for module in self._modules))
        return [*filter(None, paths), *super()._inputs()]

    def _traits(self) -> dict[str, object]:
        source = self._source
        has_a_loop = "Accelerator(" in source and "add_argument(" in source
        # DeepSpeed's config is filled in from the flags before any Trainer is built, so no side file can stand in.
        flags_go_further = self._flags_go_further and not self._set_in_code
        return super()._traits() | {
            "spread_model": self._spare_gpus or (self._places_model and (self._visible or 0) > 1),
            "own_loop": has_a_loop and not re.search(r"Trainer\b|" + _PARSER, source),
            "further_trainer_under_zero" if self._zero.used else "further_trainer": flags_go_further,
        }

    @property
    def _may_not_train(self) -> bool:
        arguments, source = self._arguments, self._source
        if any(map(_SKIPS_TRAINING.fullmatch, arguments.names())):
            return True
        if arguments.boolean("do_train"):
            return False
        if source != self._invocation.script_source() and not _has_flags(self._invocation):
            return True  # the imported code that builds the Trainer may not be run at all
        if re.search(r"\.do_train\b", source) or (re.search(_EVALUATES, source) and ".train(" not in source):
            return True
        return any(map(arguments.boolean, ("do_eval", "do_predict"))) and not self._evaluates_during_training()

    @property
    def _spare_gpus(self) -> bool:
        return self._topology.ranks == 1 and not self._invocation.launcher.distributes and (self._visible or 0) > 1

    @property
    def _places_model(self) -> bool:
        return bool(self._arguments.given("device_map") or re.search(r"device_map\s*=\s*.auto", self._source))

    def _quantises(self) -> bool:
        switches = ("load_in_4bit", "load_in_8bit", "q_lora", "qlora", "use_qlora", "use_4bit", "use_4bit_quantization")
        bits = self._arguments.text("quantization_bit", "quant_bits", "bits")
        by_flag = bits in ("2", "3", "4", "8") or any(map(self._arguments.boolean, switches))
        return by_flag or bool(self._set_in_code and re.search(_QUANTISES, self._source))

    def _with_parallelism(self, topology: Topology) -> Topology:
        """One process with several GPUs gives each a micro-batch, through DataParallel."""
        replicates = "transformers" in self._source and not (self._places_model or self._quantises() or self._zero.used)
        return replace(topology, replicas=self._visible or 1) if self._spare_gpus and replicates else topology

    def _warnings(self) -> list[str]:
        warnings = super()._warnings()
        if (replicas := self._topology.replicas) > 1:
            warnings.append(
                f"{replicas} GPUs are visible to one process, so Trainer uses DataParallel, which loads the first GPU "
                f"most. Start it with torchrun --nproc_per_node {replicas}."
            )
        if "MAX_PIXELS" in self._variables and not self._reads_max_pixels:
            warnings.append("MAX_PIXELS is ms-swift's variable, and this script does not mention it.")
        if (self._transformers or ()) >= (4, 52) and self._arguments.given("evaluation_strategy"):
            warnings.append("--evaluation_strategy belongs to older versions of transformers. Use --eval_strategy.")
        return warnings

    def _pixel_control(self) -> PixelControl | None:
        binding, family = self.bindings["max_pixels"], find_family((), self._model)
        if binding.why_fixed:
            return None
        if family and family.qwen_utils:
            return PixelControl(binding.origin, family.pixels_per_token, family.step, family.default)
        return PixelControl(binding.origin, None, 28 * 28, None)

    def _evaluates_during_training(self) -> bool:
        return (self._arguments.text(*self._eval_strategy_flags) or "no").lower() not in ("no", "false")


def _not_set(what: str) -> Binding:
    return Binding(None, why_fixed=f"the command sets no {what}, and swiftguard knows no flag that would add one")


def _write_pixels(draft: Draft, cap: int | None) -> None:
    if cap is None:
        draft.arguments.remove(*_PIXEL_FLAGS)
        draft.remove_variable("MAX_PIXELS")
    elif name := draft.arguments.given(*_PIXEL_FLAGS):
        draft.arguments.set(name, cap)
        for least in ("min_pixels", "image_min_pixels"):
            if (whole_number(draft.arguments.text(least)) or 0) > cap:
                draft.arguments.set(least, cap)
    else:
        draft.set_variable("MAX_PIXELS", str(cap))


class UnreadScript(ScriptCommand):
    """Only a launch has shown that it has a Trainer, so no flag is known to reach that."""

    def _sets_arguments_in_code(self, invocation: Invocation) -> bool:
        return True
