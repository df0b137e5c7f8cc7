"""Axolotl: `axolotl train`, and the module that it starts."""

from __future__ import annotations

import re
from dataclasses import replace

from swiftguard.core import Job
from swiftguard.frameworks import allocator, program
from swiftguard.frameworks.bindings import Binding, count
from swiftguard.frameworks.command.flags import Flag, Flags
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.command.launchers import Accelerate, Torchrun
from swiftguard.frameworks.command.topology import Topology
from swiftguard.frameworks.writing import TrialRun

_DEFAULT_LENGTH = 512
_LAUNCHERS = {"accelerate": (Accelerate, program.ACCELERATE_OPTIONS), "torchrun": (Torchrun, program.TORCHRUN_OPTIONS)}
_ONLY_FLAGS = re.compile(r"launcher|accelerate|cloud|sweep|debug\w*|prompter|shard|\w+__\w+")
_TAKE_A_FILE = ("cloud", "sweep", "deepspeed", "config_file")
_ATTENTION_SWITCHES = re.compile(r"(flash|flex|sdp|xformers|sage|s2|eager)_attention")
_NOT_IN_A_TRIAL = re.compile(
    r"""(saves|evals)_per_epoch | save_(steps|first_step) | early_stopping_patience | auto_resume_from_checkpoints
    | hub_model_id | (use_)?(wandb|mlflow|comet|trackio|swanlab|tensorboard)\w*""",
    re.VERBOSE,
)


def _subcommand(invocation: Invocation) -> str | None:
    return program.subcommand(invocation, AxolotlCommand.framework.programs, r"axolotl\.cli\.main")


def _match(invocation: Invocation) -> int:
    return 3 if _subcommand(invocation) == "train" or program.names_its_code(invocation, r"axolotl\.cli\.train") else 0


def _put_the_path_first(flags: Flags) -> bool:
    """Of the config, which may stand anywhere among the flags. False if there is none."""
    places = [(item, index) for item in flags.items for index in range(len(item.values))]
    free = [(item, index) for item, index in places if index or item.name not in _TAKE_A_FILE]
    named = [(item, index) for item, index in free if item.values[index].lower().endswith((".yml", ".yaml"))]
    for item, index in (*named, *(place for place in free if not place[0].spelling)):
        path = item.values.pop(index)
        flags.items = [other for other in flags.items if other.values or other.name not in ("", "config")]
        flags.items.insert(0, Flag("", [path]))
        return True
    return False


class AxolotlCommand(program.ProgramCommand):
    NAME = "Axolotl"
    framework = replace(program.ProgramCommand.framework, programs=("axolotl",), packages=("axolotl.cli",))
    match = staticmethod(_match)
    _model_flags = ("base_model",)
    _default_output = "model-out"

    def _read_command(self, invocation: Invocation) -> None:
        arguments = invocation.arguments
        self._through_cli = _subcommand(invocation) is not None
        if self._through_cli:
            invocation.take_subcommand()
            self._choose_launcher(invocation)
        if _put_the_path_first(arguments.flags):
            invocation.take_config(arguments.flags.items[0], self.NAME)
        else:
            arguments.problems.append("Axolotl is given no config file")
        arguments.edits_the_file = True
        for item in arguments.flags.items:
            item.may_negate = True
        if arguments.config and arguments.config.content.get("strict"):
            keys = arguments.config.content
            for item in list(filter(self._belongs_in_a_file, arguments.flags.items)):
                if item.name not in keys:
                    invocation.notes.append(f"{item.spelling} has no effect: with strict, its key must be in the file.")
                    arguments.flags.remove(item.name)
        self._looks_for_a_checkpoint = arguments.boolean("auto_resume_from_checkpoints")

    def _choose_launcher(self, invocation: Invocation) -> None:
        """It passes on what follows `--`, and any option that it does not know."""
        words = invocation.arguments.flags.words()
        end = words.index("--") if "--" in words else len(words)
        flags = invocation.arguments.flags = Flags.parse(words[:end])
        name = "python" if flags.find("no_accelerate") else flags.text("launcher") or "accelerate"
        if name in _LAUNCHERS and not invocation.launcher.distributes:
            kind, known = _LAUNCHERS[name]
            _put_the_path_first(flags)
            options = Flags([*flags.take(known).items, *Flags.parse(words[end + 1 :]).items])
            invocation.start_through(kind, options, words[end : end + 1])

    def _belongs_in_a_file(self, item: Flag) -> bool:
        return super()._belongs_in_a_file(item) and not _ONLY_FLAGS.fullmatch(item.name)

    def _set_ranks(self, draft: Invocation, ranks: int, port: int | None) -> None:
        if self._through_cli and not self._has_launcher:
            draft.arguments.flags.remove("accelerate")
            draft.arguments.flags.set("launcher", "torchrun")
            draft.start_through(Torchrun, Flags(), ["--"])
        super()._set_ranks(draft, ranks, port)

    def _with_parallelism(self, topology: Topology) -> Topology:
        context = self._arguments.integer("context_parallel_size", "sequence_parallel_degree") or 1
        return replace(topology, ranks_per_row=context * (self._arguments.integer("tensor_parallel_size") or 1))

    @property
    def _objective(self) -> str:
        arguments = self._arguments
        if method := arguments.text("rl"):
            return {"ipo": "dpo", "gdpo": "grpo"}.get(method, method)
        return "rm" if arguments.boolean("reward_model") else "pt" if arguments.given("pretraining_dataset") else "sft"

    @property
    def _losses(self) -> list[str]:
        return self._arguments.values("dpo_loss_type") or []

    @property
    def _uses_fsdp(self) -> bool:
        return super()._uses_fsdp or bool(self._arguments.mapping("fsdp_config"))

    @property
    def _streams(self) -> bool:
        return super()._streams or bool(self._arguments.given("pretraining_dataset"))

    @property
    def _compiles(self) -> bool:
        return self._arguments.text("torch_compile") == "auto" or super()._compiles

    @property
    def _packs(self) -> bool:
        return self._arguments.boolean("sample_packing")

    def _names_of(self, old: str) -> tuple[str, ...]:
        return (old,)  # its keys are its own, whatever transformers calls them

    def _bind(self) -> dict[str, Binding]:
        arguments = self._arguments
        batch = count(arguments, "micro_batch_size", default=1)
        evaluation = count(arguments, "eval_batch_size", default=lambda settings: settings.batch_size)
        why_length = program.PACKING_SETS_THE_STEP if self._packs or self._objective == "pt" else None
        if arguments.text("excess_length_strategy") == "raise":
            why_length = "excess_length_strategy would raise an error at a longer row"
        bindings = super()._bind() | {
            "batch_size": replace(batch, attribute="per_device_train_batch_size"),
            "eval_batch_size": replace(evaluation, attribute="per_device_eval_batch_size"),
            "max_length": self._bind_length("sequence_len", default=_DEFAULT_LENGTH, why_fixed=why_length),
        }
        if self._through_cli and not allocator.is_configured(self._variables):
            bindings["expandable_segments"] = allocator.turned_on_by(self.NAME)
        return bindings

    def _bind_checkpointing(self) -> Binding:
        arguments = self._arguments
        offloads = (arguments.text("activation_offloading") or "false").lower() != "false"
        if offloads or (arguments.text("gradient_checkpointing") or "").startswith("offload"):
            origin = arguments.origin("gradient_checkpointing", "activation_offloading")
            return Binding(True, origin, why_fixed="Axolotl offloads the checkpoints itself")
        return super()._bind_checkpointing()

    def _bind_attention(self) -> Binding:
        chosen = filter(self._arguments.boolean, filter(_ATTENTION_SWITCHES.fullmatch, self._arguments.names()))
        if set(chosen) - {"eager_attention"}:
            return Binding(None, why_fixed="it is not eager")
        return super()._bind_attention()

    def _describe(self, job: Job) -> Job:
        truncates = self._arguments.text("excess_length_strategy") == "truncate"
        return replace(
            super()._describe(job),
            truncation="right" if truncates else "delete",
            packing=self._packs,
            trains_all_weights=not self._arguments.text("adapter"),
        )

    def _evaluates_during_training(self) -> bool:
        arguments = self._arguments
        has_data = arguments.number("val_set_size", 0) > 0 or arguments.values("test_datasets")
        return bool(has_data) and (arguments.text(*self._eval_strategy_flags) or "").lower() not in ("no", "false")

    def _traits(self) -> dict[str, object]:
        arguments = self._arguments
        return super()._traits() | {
            "ray": arguments.boolean("use_ray"),
            "cloud": arguments.given("cloud"),
            "sweep": arguments.given("sweep"),
            "unread_rollouts": self._objective in ("grpo", "ebft") and self.NAME,
            "counts_steps_by_batch": arguments.given("batch_size"),
            "packs_by_batch": self._packs,
        }

    def _warnings(self) -> list[str]:
        meant = {"per_device_train_batch_size": "micro_batch_size", "per_device_eval_batch_size": "eval_batch_size"}
        meant |= dict.fromkeys(("max_length", "max_seq_length", "cutoff_len"), "sequence_len")
        foreign = filter(self._arguments.given, meant)
        warnings = [f"Axolotl does not read {name}. Its key is {meant[name]}." for name in foreign]
        if self._arguments.given("batch_size"):
            warnings.append("batch_size does not set Axolotl's accumulation. Use gradient_accumulation_steps instead.")
        return [*super()._warnings(), *warnings]

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        draft.arguments.remove(*filter(_NOT_IN_A_TRIAL.fullmatch, draft.arguments.names()))
        super()._write_trial(draft, trial)
