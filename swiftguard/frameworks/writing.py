"""From a Job back to a command: with other settings, as a trial, or for other devices."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from swiftguard.core import Command, Meeting, UserError
from swiftguard.frameworks import file_edits, objectives, zero
from swiftguard.frameworks.bindings import Draft
from swiftguard.frameworks.command.arguments import Arguments
from swiftguard.frameworks.command.files import SideFiles
from swiftguard.frameworks.command.invocation import DEVICE_VARIABLES, Invocation, choosing_the_cpu
from swiftguard.frameworks.command.launchers import STANDALONE_VARIABLES
from swiftguard.frameworks.command.topology import LOOPBACK, Topology, torchrun_options
from swiftguard.frameworks.file_edits import FileEdits
from swiftguard.frameworks.reading import OUTPUT_FLAGS, CommandReader
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.shared.recipe_plan import RecipePlan
from swiftguard.side_files.plans import with_plan

SPLIT = ("batch_size", "grad_accum")
_AS_TYPED = Plan()
_TRACKERS_OFF = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "COMET_MODE": "disabled"}
_NOT_IN_A_TRIAL = (
    *("resume_from_checkpoint", "resume_only_model", "ignore_data_skip", "load_best_model_at_end"),
    *("create_checkpoint_symlink", "enable_jit_checkpoint", "eval_on_start", "eval_delay", "do_predict"),
)


@dataclass(frozen=True)
class TrialRun:
    """A throw-away run of `steps` optimizer steps that writes only to `output_dir`."""

    output_dir: Path
    steps: int
    evaluate: bool


@dataclass(frozen=True)
class TrainerConfig:
    """A command as a config file of its trainer."""

    text: str
    suffix: str
    env: Mapping[str, str]  # must still be set outside the file
    words_before_path: tuple[str, ...]
    words_after_path: tuple[str, ...] = ()

    def argv(self, path: str | os.PathLike[str]) -> tuple[str, ...]:
        return (*self.words_before_path, os.fspath(path), *self.words_after_path)


class TrainingCommand(CommandReader):
    """A training command that has been read, and can be written anew. Each framework has a subclass."""

    ignores_flags = False  # a launch has shown it, so from then on a side file sets them too
    _takes_rank_variables = False  # its program can start torchrun, as NPROC_PER_NODE, NNODES and the like say

    def render(
        self,
        settings: Settings,
        side_dir: Path,
        *,
        original: Settings | None = None,
        trial: TrialRun | None = None,
        resume: Path | None = None,
        plan: Plan = _AS_TYPED,
        anew: bool = False,
    ) -> Command:
        """The command with the fewest changes. The files that it needs are returned in it, not written.

        `original` is what the trainer made of the typed command, where that is not `job.settings`. `plan` is for what
        no setting says; a side file carries it, with the savers that have no flag. `anew` leaves out the checkpoint
        that the typed command merely goes on from.
        """
        parsed = self.job.settings
        original = original or parsed
        anew = anew and self.goes_on_from is not None
        if settings.asks_like(original):  # the arguments stay as they were typed
            asked = parsed if settings == original else settings.with_arguments_of(parsed)
            return self._edited(asked, side_dir, trial, resume, plan, anew)
        command = self._edited(self._by_arguments(settings, original), side_dir, trial, resume, plan, anew)
        changes = self._changes_in_code(settings, original)
        return self._following(command, RecipePlan(Plan(training=plan.training), changes), side_dir)

    def _changes_in_code(self, settings: Settings, original: Settings) -> dict[str, dict[str, object]]:
        """The Trainer's arguments that no flag can be trusted to set, as a plan holds them."""
        return {}

    @property
    def goes_on_from(self) -> str | None:
        """The typed checkpoint, unless the training would be another one without it."""
        arguments = self._arguments
        is_a_start = arguments.boolean("resume_only_model") or arguments.boolean("ignore_data_skip")
        names_the_model = not (self.framework.is_script or arguments.given(*self._model_flags))
        if is_a_start or names_the_model or self.job.set_in_code or not arguments.given("resume_from_checkpoint"):
            return None
        return self.job.resume_from

    def splits_by_flags(self, settings: Settings, original: Settings) -> bool:
        """Otherwise a plan sets the batch size and the accumulation."""
        return True

    def retarget(
        self,
        *,
        gpus: int,
        port: int,
        effective_batch: int | None = None,
        side_dir: Path,
        meeting: Meeting | None = None,
    ) -> Command:
        """The command for a node with a rank on each GPU, alone or in `meeting`. The caller sets the devices."""
        ranks = max(gpus, 1) * (meeting.count if meeting else 1)
        draft = self._draft(self._spread(effective_batch, ranks), ranks, side_dir)
        for name in DEVICE_VARIABLES:
            draft.remove_variable(name)
        sharded = self._zero.used or self._uses_fsdp
        if gpus:
            draft.arguments.remove("use_cpu", "no_cuda")
            for name in choosing_the_cpu(self._variables):
                draft.remove_variable(name)
        if ranks > 1 or not gpus:
            draft.arguments.remove("device_map", "device_map_config", "max_memory", "device_max_memory")
        self._write_knobs(draft, in_trainer=not self.job.set_in_code)
        if self._moves_to_the_cpu(gpus):
            draft.side.texts.clear()
            self._move_to_cpu(draft)
            sharded = False
        if ranks > 1 or sharded or self._has_launcher:
            self._set_ranks(draft, max(gpus, 1), port)
        if meeting:
            self._set_nodes(draft, meeting)
        return draft.join(draft.side)

    def left_out_on(self, gpus: int) -> tuple[str, ...]:
        """What `retarget` takes out of the command, since it needs a GPU."""
        used = {"DeepSpeed": self._zero.used, "FSDP": self._uses_fsdp}
        return tuple(name for name, is_used in used.items() if is_used and self._moves_to_the_cpu(gpus))

    def _moves_to_the_cpu(self, gpus: int) -> bool:
        return not gpus and self._variables.get("DS_ACCELERATOR") != "cpu"

    def as_config(self) -> TrainerConfig:
        raise UserError("a script has no config format that swiftguard knows. Export it as a shell script instead.")

    def edits_to_the_file(self, settings: Settings, side_dir: Path, original: Settings) -> FileEdits | None:
        """What `render` changes, for someone who would rather edit their own config. None if they have none."""
        draft = self._draft(self._by_arguments(settings, original), self.job.world_size, side_dir)
        self._write_knobs(draft, in_trainer=not (self.job.set_in_code or settings.asks_like(original)))
        return file_edits.between(self._arguments, draft.arguments)

    def _by_arguments(self, settings: Settings, original: Settings) -> Settings:
        if self.splits_by_flags(settings, original):
            return settings
        return settings.with_values_of(self.job.settings, (*SPLIT, "eval_batch_size"))

    def _draft(self, settings: Settings, ranks: int, side_dir: Path) -> Draft:
        return Draft(**vars(copy.deepcopy(self._invocation)), settings=settings, ranks=ranks, side=SideFiles(side_dir))

    def _edited(
        self,
        settings: Settings,
        side_dir: Path,
        trial: TrialRun | None,
        resume: Path | None,
        plan: Plan,
        anew: bool,
    ) -> Command:
        job = self.job
        if settings == job.settings and not (trial or resume or anew):
            return self._following(job.command, RecipePlan(plan), side_dir)
        draft = self._draft(settings, job.world_size, side_dir)
        if anew:
            draft.arguments.remove("resume_from_checkpoint")
        in_trainer = not job.set_in_code and bool(trial or resume or not settings.asks_like(job.settings))
        self._write_knobs(draft, in_trainer=in_trainer)
        if trial:
            for name, value in _TRACKERS_OFF.items():
                draft.set_variable(name, value)
            if "TENSORBOARD_LOGGING_DIR" in self._variables:
                draft.set_variable("TENSORBOARD_LOGGING_DIR", str(trial.output_dir / "runs"))
        if in_trainer and settings.zero_stage and not self._zero.used and not job.started_outside:
            self._set_ranks(draft, job.world_size, None)
        if in_trainer and trial:
            self._write_trial(draft, trial)
        if in_trainer and resume:
            self._write_resume(draft, resume)
        plan = plan.with_switches(dict.fromkeys(draft.savers, "sdpa"))
        return self._following(draft.join(draft.side), RecipePlan(plan, {}, "gradient_sync" in draft.savers), side_dir)

    def _following(self, command: Command, plan: RecipePlan, side_dir: Path) -> Command:
        return with_plan(command, self._invocation.environment.inherited, side_dir, plan)

    def _write_knobs(self, draft: Draft, *, in_trainer: bool) -> None:
        """`in_trainer`: the trainer's arguments may be edited too."""
        settings, parsed = draft.settings, self.job.settings
        for knob, wanted in vars(settings).items():
            binding = self.bindings.get(knob)
            if binding and binding.write and (in_trainer or not binding.in_trainer):
                is_due = binding.always or (knob == "grad_accum" and settings.split != parsed.split)
                if is_due or wanted != binding.value_with(settings):
                    binding.write(draft, wanted)
        if in_trainer:
            self._keep_generation_batch(draft)

    def _keep_generation_batch(self, draft: Draft) -> None:
        rows_before = self.job.settings.batch_size * self.job.world_size
        objectives.keep_generation_batch(draft.arguments, rows_before, draft.settings.batch_size * draft.ranks)

    def _write_resume(self, draft: Invocation, checkpoint: Path) -> None:
        draft.arguments.remove("resume_only_model", "ignore_data_skip")
        draft.arguments.set("resume_from_checkpoint", str(checkpoint))

    def _write_trial(self, draft: Invocation, trial: TrialRun) -> None:
        arguments = draft.arguments
        steps = min(trial.steps, self.job.max_steps or trial.steps)
        if arguments.boolean("load_best_model_at_end") and not arguments.given("metric_for_best_model"):
            arguments.set("metric_for_best_model", "loss")  # the flag implied it, and early stopping insists on it
        arguments.remove(*_NOT_IN_A_TRIAL)
        arguments.set("output_dir", str(trial.output_dir))
        redirect_outputs(arguments, trial)
        arguments.set("max_steps", steps)
        arguments.set("save_strategy", "no")
        arguments.set("report_to", ["none"])
        arguments.replace("push_to_hub", False)
        if self._evaluates_during_training():
            # Always stated: ms-swift would follow save_strategy, and then keep no validation split.
            arguments.set(arguments.given(*self._eval_strategy_flags) or self._eval_strategy_flags[0], "steps")
            arguments.set("eval_steps", steps if trial.evaluate else steps + 1)

    def _spread(self, effective_batch: int | None, ranks: int) -> Settings:
        parsed = self.job.settings
        rows = self.job.effective_batch if effective_batch is None else effective_batch
        target = Topology(ranks, ranks_per_row=self._topology.ranks_per_row)
        data_parallel = target.data_parallel
        if ranks % target.ranks_per_row:
            raise UserError(f"a parallel size of {target.ranks_per_row} does not divide the target's {ranks} rank(s).")
        if self.job.set_in_code:
            if effective_batch is not None or data_parallel != self.job.data_parallel:
                raise UserError(
                    "the script sets its batch size in code, so its effective batch cannot be held on this target. "
                    "Give it a target with its own number of ranks and no effective_batch."
                )
            return parsed
        rows_per_step, spare_rows = divmod(rows, data_parallel)
        if spare_rows or rows_per_step < 1:
            raise UserError(
                f"an effective batch of {rows} cannot be divided among {data_parallel} ranks. "
                f"Set effective_batch to a multiple of {data_parallel}."
            )
        batch_size = next(
            size for size in range(min(parsed.batch_size, rows_per_step), 0, -1) if rows_per_step % size == 0
        )
        return replace(parsed, batch_size=batch_size, grad_accum=rows_per_step // batch_size)

    def _move_to_cpu(self, draft: Invocation) -> None:
        draft.launcher = draft.launcher.without_deepspeed()
        if not self.job.set_in_code:
            draft.arguments.remove(*zero.FLAG_NAMES, "fsdp", "fsdp_config")
            draft.arguments.replace("ddp_backend", "gloo")
            self._write_cpu_flag(draft)

    def _write_cpu_flag(self, draft: Invocation) -> None:
        if not draft.arguments.boolean("no_cuda"):
            draft.arguments.set("use_cpu", True)

    def _set_ranks(self, draft: Invocation, ranks: int, port: int | None) -> None:
        """With no port, only makes sure of a process group, which DeepSpeed needs even for one rank."""
        if port is None and self._has_launcher:
            return
        if not self._takes_rank_variables:
            draft.launcher = draft.launcher.with_ranks(ranks, port)
            return
        draft.set_launch_variables({"NPROC_PER_NODE": str(ranks)})
        if port is None:
            draft.set_launch_variables(STANDALONE_VARIABLES)
        else:
            for name in STANDALONE_VARIABLES.keys() & self._variables.keys():
                draft.remove_variable(name)
            alone = {name: value for name, value in (("NNODES", "1"), ("NODE_RANK", "0")) if name in self._variables}
            draft.set_launch_variables({"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port), **alone})

    def _set_nodes(self, draft: Invocation, meeting: Meeting) -> None:
        if self._takes_rank_variables:
            draft.set_launch_variables({name.upper(): value for name, value in torchrun_options(meeting).items()})
        else:
            draft.launcher.join(meeting)


def redirect_outputs(arguments: Arguments, trial: TrialRun) -> None:
    for name in OUTPUT_FLAGS:
        arguments.replace(name, str(trial.output_dir / name))
