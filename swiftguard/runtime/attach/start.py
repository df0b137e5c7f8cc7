"""Just before step 1: check, rehearse, put everything back, prove that, and set the guard."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import traceback
from dataclasses import replace
from typing import Callable, Iterable, Iterator, NoReturn, Sequence

import torch

from .. import ranks
from ..check.before import Checker, without_parts
from ..check.comparing import Comparer
from ..check.observing import Observer
from ..check.rollouts import RolloutChecker
from ..check.rules import by_rule, why_flags_differ
from ..offload import streamers
from ..patches import around, replaced
from ..plan import allocator, heap, meters
from ..plan.rehearsal import Rehearsal
from ..redo import oom
from ..redo.reach import of_everything
from ..redo.snapshot import Irreversible, Snapshot
from ..redo.together import JointSnapshot, Together
from ..shared.plan import FOR_SPEED, Plan
from ..shared.protocol import (
    Attached,
    Check,
    Failed,
    Fault,
    GpuLimit,
    Guard,
    Message,
    Reached,
    Rehearse,
    Train,
    Unguarded,
)
from ..shared.search import Search
from ..step.run import Stepper
from ..step.splitter import Splitter
from ..trainers.hf import TrainerAdapter
from ..trainers.hf_rows import BrokenData, Source
from ..weights import trained_weights
from . import longest_completion, streaming, unsupervised
from .carrying import Carrier
from .channel import Channel
from .course import Course
from .evaluation import EvaluationGuard
from .orders import Orders
from .reporter import NoWayBack, Reporter
from .rollouts import RolloutGuard
from .sigterm import Sigterm
from .stopping import Stopper, take_up
from .training import TrainingGuard
from .trials import Recover, Trials

_FULL = 128 << 20  # bytes that a device has left


class Start:
    def __init__(self, orders: Orders, adapter: TrainerAdapter, training: int, undo: contextlib.ExitStack) -> None:
        """`undo` is closed when the training ends. The rehearsal and its findings are for a script's first one."""
        self._orders = orders
        self._hooks = orders.hooks
        self._listener = orders.listener
        self._adapter = adapter
        self._trainer = adapter.trainer
        self._training = training
        self._undo = undo
        self._reporter = Reporter(self._listener, self._trainer, training)
        self.carrier = Carrier(self._trainer, self._reporter, self._hooks.carried)
        undo.enter_context(self.carrier.installed())
        self._check: Check | None = None
        self._checker: Checker | None = None
        self._survives_oom = not ranks.are_several()
        self._rehearsal: Rehearsal | None = None
        self._step_guard: TrainingGuard | None = None
        self._together: Together | None = None

    @property
    def _sharing(self) -> Together | None:
        """Before step 1, most ranks that do not share their state can take anything back on their own."""
        return self._together if self._together and self._adapter.checks_together() else None

    @functools.cached_property
    def _comparer(self) -> Comparer:
        return Comparer(Observer(Stepper(self._adapter), self._listener.progress))

    @property
    def _channel(self) -> Channel:
        assert self._orders.channel is not None
        return self._orders.channel

    def prepare(self, begin_callbacks: Callable[[], object]) -> None:
        try:
            self._prepare(begin_callbacks)
        except Exception as error:
            if self._sharing and not isinstance(error, NoWayBack):  # the other ranks may be in a step of the check
                self._give_up()
            raise

    def _prepare(self, begin_callbacks: Callable[[], object]) -> None:
        hooks = self._hooks
        guard = self._orders.guard_of(self._trainer)
        config = hooks.rehearse if self._training == 1 else None
        plan = self._orders.plan_for(self._training, guard.plan if guard else None)
        if (guard or config or hooks.is_trial or plan.changes_steps) and not self._adapter.why_unguarded():
            self._together = Together.of(self._trainer, self._undo)
        if not config:  # a rehearsal begins with all
            streamers.turn(plan.streamed_layers)
        why_unchecked = self._why_unchecked()
        if not (why_unchecked or guard or hooks.is_trial or plan.changes_steps):
            why_unchecked = "the run has no guard in its step"
        if why_unchecked:  # a rehearsal may still measure it
            earlier = guard.check if guard and guard.plan.training == self._training else None
            self._check = earlier or self._told(by_rule(self._adapter, why_unchecked))
        if config and not (config.only_in_place and self._adapter.why_irreversible()):
            guard = self._rehearse(config, plan, begin_callbacks)
            plan = self._orders.plan_for(self._training, guard.plan)
        elif self._check is None:
            self._make_check(plan)
            if guard and guard.fast_parts:
                plan = self._fastest(guard, plan).over(plan)
        self._check_parts(plan.switches)
        self._prove_the_undo()
        self._set_course(guard, plan, self._check or self._told(by_rule(self._adapter, "the rehearsal failed")))
        if config and not hooks.is_trial:
            self._listener.try_to_send(Reached("training"))

    def take_up(self, *, resumes: bool) -> None:
        if resumes and self._hooks.resume:
            take_up(self._trainer, self._hooks.resume.path, self._undo)

    def stop_at_a_sigterm(self) -> None:
        """After the callbacks have begun, and so have set any handler of their own."""
        if not (self._hooks.notice and Sigterm.is_free()) or self._trainer.control.should_training_stop:
            return
        is_guarded = self._orders.guard_of(self._trainer) and not self._adapter.why_unguarded()
        snapshot = self._comparer.observer.stepper.snapshot if is_guarded else None

        def guards_snapshot() -> Snapshot | None:
            return self._step_guard.start_of_the_step if self._step_guard else None

        Stopper(self._adapter, self._reporter, self._hooks.notice, snapshot, guards_snapshot).install(self._undo)

    def _rehearse(self, config: Rehearse, plan: Plan, begin_callbacks: Callable[[], object]) -> Guard:
        """Returns only if the training is to follow in this launch."""
        self._channel.send(Attached(self._trainer.args.world_size))
        why_irreversible = self._adapter.why_irreversible()
        with contextlib.ExitStack() as rehearsing:
            snapshot = None
            stage = ""
            try:
                if self._hooks.is_trial:
                    begin_callbacks()  # one that objects to a trial's arguments may well accept the real run's
                # A model that leaves no room for a few samples of its weights leaves none for a step.
                stage = "load" if meters.room(self._trainer.args.device) < _FULL else ""
                snapshot = None if why_irreversible else rehearsing.enter_context(self._undone())
                stage = ""
                if config.turns_allocator:
                    allocator.turn_on(self._trainer)
                stepper = self._comparer.observer.stepper
                self._rehearsal = Rehearsal(stepper, plan, config, self._hooks.gpus, self._listener.progress)
                rehearsing.callback(self._rehearsal.close)
                self._make_check(plan, self._rehearsal.rows, self._rehearsal.eval_rows)
                self._survives_oom &= snapshot is not None
                why_throwaway = "it is a trial" if self._hooks.is_trial else why_irreversible
                surveyed = self._rehearsal.survey(survives_oom=self._survives_oom, why_throwaway=why_throwaway)
                recover = functools.partial(self._recover, snapshot if self._survives_oom else None)
                trials = self._trials(self._rehearsal, self._channel.send, self._hooks.gpu_limit, recover)
                self._channel.send(surveyed)
            except Exception as error:
                self._channel.send(self._recover(None if ranks.are_several() else snapshot, error, stage))
            while isinstance(request := self._channel.receive(), Search):
                self._channel.send(trials.answer(request, surveyed.survey, self._allowed))
        assert isinstance(request, Train)
        self._rehearsal = None
        return request.guard

    def _trials(
        self, rehearsal: Rehearsal, tell: Callable[[Message], None], cap: GpuLimit | None, recover: Recover
    ) -> Trials:
        return Trials(self._trainer, rehearsal, tell, cap, recover, self._sharing if self._survives_oom else None)

    def _fastest(self, guard: Guard, plan: Plan) -> Plan:
        """With no supervisor to start it again, sizes are measured only where the launch would survive an OOM."""
        parts = self._allowed(guard.fast_parts)
        unsized = Plan().with_switches(dict.fromkeys({*parts} - {"spared_layers"}, True))
        if not (parts and self._survives_oom) or self._adapter.is_sharded:  # an OOM in its update would be final
            return unsized
        config = unsupervised.rehearsal_for(self._trainer, guard)
        with self._undone() as snapshot, contextlib.ExitStack() as rehearsing:
            if config.turns_allocator:
                allocator.turn_on(self._trainer)
            try:
                stepper = self._comparer.observer.stepper
                rehearsal = Rehearsal(stepper, plan, config, None, self._listener.progress)
                rehearsing.callback(rehearsal.close)
                survey = rehearsal.survey(survives_oom=True).survey
            except Exception as error:
                self._listener.try_to_send(Fault("plan for speed", oom.described(error)))
                survey = None
            if not all(ranks.from_all(survey is not None)) or survey is None:
                return unsized

            def recover(error: Exception, stage: str) -> Failed:
                failed = Failed(oom.described(error), stage, survived=True)
                self._put_back(snapshot)
                rehearsal.start_anew()
                return failed

            search = unsupervised.search_for(self._adapter, guard, lambda name: bool(self._allowed([name])))
            trials = self._trials(rehearsal, self._listener.try_to_send, None, recover)
            found = trials.answer(search, survey, self._allowed)
        if isinstance(found, Failed):
            self._listener.try_to_send(Fault("plan for speed", found.traceback))
            return unsized
        return unsupervised.plan_of(found)

    def _allowed(self, names: Sequence[str]) -> list[str]:
        """Those that a comparison has shown to give the typed step: switches, "pieces" and "regrouping"."""
        if self._check is None or self._check.inconclusive or self._adapter.why_unguarded():
            return []
        self._check_parts(names)
        check = self._check
        splitter = Splitter(self._adapter, self._comparer.observer.stepper, in_lockstep=check.in_lockstep)
        allowed = {name: not why for name, why in check.savers.items()}
        allowed.update(checkpointing=check.checkpointing, pieces=bool(check.weighting))
        allowed["regrouping"] = check.weighting == "scaled" and not check.keeps_width and splitter.may_regroup()
        return [name for name in names if all(ranks.from_all(allowed.get(name, False)))]

    def _recover(self, snapshot: Snapshot | JointSnapshot | None, caught: Exception, stage: str) -> Failed:
        """Without a snapshot, the launch ends here."""
        error = caught.__cause__ if isinstance(caught, BrokenData) and caught.__cause__ else caught
        if isinstance(caught, BrokenData) and self._meets_every_row():
            self._channel.send(Reached("broken data"))
            traceback.print_exception(type(error), error, error.__traceback__)
            raise SystemExit(1)
        failed = Failed(oom.described(error), stage)
        oom.described(caught)
        with contextlib.suppress(Exception):
            if snapshot is not None and (self._sharing is None or self._sharing.drain.is_recovering):
                self._put_back(snapshot)
                if self._rehearsal is not None:
                    self._rehearsal.start_anew()
                if self._rehearsal is None or not self._rehearsal.holds_a_failed_batch():
                    return replace(failed, survived=True)
        self._channel.send(failed)
        return _wait_to_be_ended()

    def _meets_every_row(self) -> bool:
        """A broken row that the real run may never reach is no reason to withhold that run."""
        args, dataset, config = self._trainer.args, self._trainer.train_dataset, self._hooks.rehearse
        if not (self._hooks.is_trial and config and hasattr(dataset, "__len__")) or args.dataloader_drop_last:
            return False
        steps = config.steps(args.max_steps)
        return bool(steps * self._adapter.effective_batch >= len(dataset) if steps else args.num_train_epochs >= 1)

    def _make_check(self, plan: Plan, rows: Source | None = None, eval_rows: Source | None = None) -> None:
        adapter = self._adapter
        if adapter.is_fsdp and not self._sharing:
            self._check = self._told(by_rule(adapter, "FSDP keeps its gradients to itself"))
            self._survives_oom = False
            return
        generates = adapter.has_guarded_rollouts()
        typed = Plan(checkpointing=plan.checkpointing).without(["checkpointing"])
        guard = self._orders.guard_of(self._trainer)
        may_pack = bool(guard and guard.packs_rollouts)
        checker = RolloutChecker(self._comparer, may_pack=may_pack) if generates else Checker(self._comparer, typed)
        self._checker = checker

        def check() -> Check:
            found = checker.check(rows)
            if eval_rows is not None and not (found.inconclusive or generates):
                evaluation = EvaluationGuard(Course(adapter, self._reporter, None, Plan(), found))
                reasons = ranks.from_all(evaluation.why_whole(eval_rows))
                found = replace(found, why_evaluation_whole=next(filter(None, reasons), None))
            return found

        found = self._comparing(check, checker.after_a_failure)
        if checker.fault:
            self._listener.try_to_send(Fault("check", checker.fault))
        is_on_its_own = not (generates or any(ranks.from_all(self._comparer.observer.has_collectives)))
        self._survives_oom = bool(self._sharing) or is_on_its_own
        self._check = self._told(found)

    def _why_unchecked(self) -> str | None:
        """The check of a trainer that generates runs made-up completions, and so can be undone."""
        return None if self._adapter.has_guarded_rollouts() else self._adapter.why_irreversible()

    def _comparing(self, compare: Callable[[], Check], otherwise: Callable[[Exception], Check]) -> Check:
        """Sharded ranks all give it up if it fails on one."""
        if self._why_unchecked():
            return compare()
        with self._undone():
            if self._sharing is None:
                return compare()
            try:
                with replaced(self._sharing.drain, on_expiry=self._say_there_is_no_way_back):
                    return self._sharing.attempt(compare, any_error=True)
            except Exception as error:
                if not self._sharing.drain.is_recovering:
                    self._give_up()
                return otherwise(error)

    def _check_parts(self, names: Iterable[str]) -> None:
        """Those for speed among them that have no verdict yet. All ranks must name the same."""
        check = self._check
        if check is None or self._checker is None:
            return
        if names := [name for name in names if name in FOR_SPEED and name not in check.savers]:
            compare = functools.partial(self._checker.with_parts, check, names)
            self._check = self._told(self._comparing(compare, functools.partial(without_parts, check, names)))

    def _prove_the_undo(self) -> None:
        if self._checker is not None and not self._hooks.is_trial:
            with self._undone():
                try:
                    self._checker.prove_the_undo()
                except Exception:
                    self._give_up()

    def _told(self, check: Check) -> Check:
        steps = self._trainer.state.max_steps
        if self._hooks.is_trial:  # which has been cut short
            config = self._hooks.rehearse
            steps = (config and config.steps(self._trainer.args.max_steps)) or math.inf
        why = why_flags_differ(self._adapter, check.weighting, steps)
        check = replace(check, why_flags_differ=why, training=self._training, vision_names=self._adapter.vision_names())
        self._listener.try_to_send(check)
        return check

    @contextlib.contextmanager
    def _undone(self) -> Iterator[Snapshot | JointSnapshot]:
        """No callback hears of what happens inside, and nothing of it stays."""
        trainer = self._trainer
        reach = of_everything(trainer, self._adapter)
        with replaced(trainer.callback_handler, callbacks=[]):
            sharing = self._sharing
            snapshot = sharing.of_everything(reach) if sharing else Snapshot(reach, weights=trained_weights(trainer))
            try:
                yield snapshot
            except Irreversible:
                if not self._hooks.is_trial:
                    self._give_up()
                raise
            finally:
                try:
                    self._put_back(snapshot)
                except Exception:
                    if not self._hooks.is_trial:  # of which nothing is kept
                        self._give_up()

    def _put_back(self, snapshot: Snapshot | JointSnapshot) -> None:
        self._trainer.model.zero_grad()
        snapshot.restore()
        oom.release()
        for card in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.max_memory_reserved(card):  # trainers log their peak
                torch.cuda.reset_peak_memory_stats(card)

    def _give_up(self) -> NoReturn:
        """No step may be taken from here. The supervisor starts the command again, and leaves out the probe."""
        if self._orders.channel is None:
            raise NoWayBack(
                "swiftguard's check could not be undone, so no step is taken. Start afresh, with a new Trainer and "
                "model: under the command `swiftguard`, or with no guard."
            )
        self._channel.send(Fault("probe", traceback.format_exc()))
        self._say_there_is_no_way_back()
        _wait_to_be_ended()

    def _say_there_is_no_way_back(self) -> None:
        self._listener.try_to_send(Reached("no way back"))

    def _set_course(self, guard: Guard | None, plan: Plan, check: Check) -> None:
        """The guard is set on all ranks or on none, since it changes when they talk."""
        adapter = self._adapter
        reason = adapter.why_unguarded()
        can_redo = bool(self._together) or not check.in_lockstep
        if guard and (reason or not (can_redo or plan.budget)):
            self._listener.try_to_send(Unguarded(reason or "DeepSpeed or its loss has the ranks talk within a step"))
        if guard is None and plan == Plan(training=plan.training):
            return
        course = Course(adapter, self._reporter, None if reason else guard, plan, check, self._together)
        self._orders.courses[id(self._trainer)] = course
        adapter.turn(course.plan)
        if plan.streamed_layers:
            streaming.tell_the_cost(plan.streamed_layers)
        if course.plan.fills_memory:
            self._undo.enter_context(heap.kept(self._trainer.args.device))
        if reason or not (plan.changes_steps or (guard and can_redo)):
            return
        if adapter.has_guarded_rollouts():
            self._undo.enter_context(self._guard_of_rollouts(course).training())
            return
        with self._reporter.own_work():
            training = TrainingGuard(course, self._comparer, self._checker.sample if self._checker else None)
        if all(ranks.from_all(self._reporter.is_sound)):
            self._step_guard = training
            self._undo.callback(training.tell_the_pace)
            self._undo.enter_context(training.keeper.listening())
            self._undo.enter_context(
                around(self._trainer, get_batch_samples=training.fetch, training_step=training.step)
            )

    def _guard_of_rollouts(self, course: Course) -> RolloutGuard:
        checker = self._checker if isinstance(self._checker, RolloutChecker) else None
        own = checker.pieces if checker else Plan()
        everyones = ranks.from_all(own)
        weighting = own.weighting if all(other.weighting == own.weighting for other in everyones) else None
        packs = all(other.packing for other in everyones)
        new = functools.partial(RolloutGuard, course, self._comparer.observer.stepper, weighting, packs=packs)
        guard = new()
        is_wanted = course.guard and course.guard.rehearses_rollouts
        if not (is_wanted and checker and all(ranks.from_all(checker.sample is not None and not checker.fault))):
            return guard
        is_fit = longest_completion.rehearse(guard, course, checker, self._undone)
        self._prove_the_undo()
        return guard if is_fit else new()


def _wait_to_be_ended() -> NoReturn:
    while True:  # exiting would only make the other ranks fail too, and bury the cause
        time.sleep(60)
