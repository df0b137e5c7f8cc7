"""Where the runtime meets transformers.Trainer: for a supervisor, for a recipe's plan, or for both."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..patches import after_import, arguments_among, around, wrap
from ..shared.plan import Plan
from ..shared.protocol import Fault, Hooks, Reached, Resume
from ..trainers import adapter_for, rollouts
from .orders import Orders
from .reporter import NoWayBack

if TYPE_CHECKING:
    from .course import Course
    from .evaluation import EvaluationGuard

_AFTERWARDS = "_swiftguard_plan"  # on a Trainer that has trained: its plan and its check, for a later evaluation


class Attachment(Orders):
    def __init__(self, hooks: Hooks) -> None:
        super().__init__(hooks)
        self._evaluations: dict[int, EvaluationGuard] = {}  # like `courses`
        self._at_work: set[int] = set()  # a training that raises leaves `is_in_train` set
        self._trainings = 0
        self._has_resumed = False
        after_import("transformers.trainer", self._patch)

    def _patch(self, module: Any) -> None:
        self.listener.try_to_send(Reached("transformers"))
        wrap(module.Trainer, "__init__", self._construct)
        wrap(module.Trainer, "train", self._train)
        if hasattr(module.Trainer, "evaluation_loop"):
            wrap(module.Trainer, "evaluation_loop", self._evaluation_loop)
        if self.hooks.stop_if_only_evaluating:
            wrap(module.Trainer, "evaluate", self._evaluate)
            wrap(module.Trainer, "predict", self._evaluate)

    def _construct(self, original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = arguments_among(args, kwargs)
        for name, value in self.hooks.trial_arguments.items():
            if hasattr(arguments, name):
                setattr(arguments, name, value)
        original(trainer, *args, **kwargs)
        # ms-swift clears the argument once it has switched checkpointing on by itself.
        trainer._was_built_to_checkpoint = bool(trainer.args.gradient_checkpointing)

    def _checkpoint_for(self, trainer: Any, asked: Any, resume: Resume) -> Any:
        """Many scripts never pass their flag on, some look for a checkpoint, and some give it to any Trainer."""
        if not self._has_resumed and resume.owner in (None, os.path.abspath(trainer.args.output_dir)):
            self._has_resumed = True
            return resume.path or None
        return resume.typed if str(asked) == resume.path else asked

    def _train(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = self.hooks
        self._trainings += 1
        if not (self.channel or self.stored or self.guard_of(trainer)):
            return original(trainer, *args, **kwargs)
        resumes = False
        if hooks.resume:
            asked = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
            args = (self._checkpoint_for(trainer, asked, hooks.resume), *args[1:])
            resumes = args[0] == hooks.resume.path
        with contextlib.ExitStack() as undo:
            self._at_work.add(id(trainer))
            undo.callback(self._at_work.discard, id(trainer))
            with self._own_work():
                _free_the_last_oom(trainer)
                adapter = adapter_for(trainer)
                self.listener.try_to_send(adapter.resolved())
                if hooks.resume:
                    adapter.keep_the_order_on_resume()
                self._start_before_step_one(trainer, undo, resumes=resumes)
            try:
                result = original(trainer, *args, **kwargs)
            finally:
                self._evaluations.pop(id(trainer), None)
                if course := self.courses.pop(id(trainer), None):
                    setattr(trainer, _AFTERWARDS, (course.plan, course.check))
        if hooks.trial_arguments:  # what a script does next is to save or upload the trial's model
            raise SystemExit(0)
        return result

    def _start_before_step_one(self, trainer: Any, undo: contextlib.ExitStack, *, resumes: bool) -> None:
        handler = trainer.callback_handler
        training = self._trainings

        def begin(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            start = None
            with self._own_work():
                from .start import Start

                start = Start(self, adapter_for(trainer), training, undo)
                start.prepare(lambda: original(*args, **kwargs))
            control = original(*args, **kwargs)
            with self._own_work():
                if start is not None:
                    start.carrier.begin(resumes=resumes)
            if start is not None:
                start.take_up(resumes=resumes)  # the user's own evaluation, whose errors are not ours to hide
                with self._own_work():
                    start.stop_at_a_sigterm()
            return control

        if self.hooks.is_trial:
            trackers = "transformers.integr"
            handler.callbacks = [own for own in handler.callbacks if not type(own).__module__.startswith(trackers)]
        undo.enter_context(around(handler, on_train_begin=begin))

    def _evaluation_loop(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            with self._own_work():
                course = self.courses.get(id(trainer)) or self._course_outside_a_training(trainer)
                if course and rollouts.generates(trainer):  # a step that is run again would generate again
                    if id(trainer) not in self.courses and course.adapter.has_guarded_rollouts():
                        from ..step.run import Stepper
                        from .rollouts import RolloutGuard

                        undo.enter_context(RolloutGuard(course, Stepper(course.adapter)).scoring())
                elif course:
                    from .evaluation import EvaluationGuard

                    guard = self._evaluations.get(id(trainer)) or EvaluationGuard(course)
                    if id(trainer) in self.courses:
                        self._evaluations[id(trainer)] = guard
                    undo.enter_context(guard.watching())
            return original(trainer, *args, **kwargs)

    def _course_outside_a_training(self, trainer: Any) -> Course | None:
        guard = self.guard_of(trainer)
        plan, check = getattr(trainer, _AFTERWARDS, (self.plan_for(0, guard.plan if guard else None), None))
        if id(trainer) in self._at_work or (guard is None and plan == Plan(training=plan.training)):
            return None
        from ..check.rules import by_rule
        from .course import Course
        from .reporter import Reporter

        adapter = adapter_for(trainer)
        if check is None:
            check = by_rule(adapter, "it has not trained", training=0)
            self.listener.try_to_send(check)
        return Course(adapter, Reporter(self.listener, trainer, plan.training), guard, plan, check)

    def _evaluate(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.train_dataset is None:  # this is the script's work itself, which belongs in the real run
            self.listener.try_to_send(Reached("evaluation only"))
            raise SystemExit(0)
        return original(trainer, *args, **kwargs)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """A fault in it must not cost the run."""
        try:
            yield
        except NoWayBack:
            raise
        except Exception:
            self.listener.try_to_send(Fault("probe", traceback.format_exc()))


def _free_the_last_oom(trainer: Any) -> None:
    """A notebook keeps its last error, and with it the activations of the step that failed."""
    if error := getattr(sys, "last_value", None):
        from ..redo import oom

        if oom.is_oom(error, trainer.args.device):
            oom.described(error)
            oom.release()
