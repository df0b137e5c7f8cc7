"""Checkpointing by layer, and what follows an OOM or an error."""

import contextlib
from unittest import mock

import torch
from common import DEVICE, ROUNDING, from_typed, on, stepper_of

from swiftguard.runtime.check.before import Checker
from swiftguard.runtime.check.comparing import Comparer
from swiftguard.runtime.check.observing import Observer
from swiftguard.runtime.plan.meters import meter_for
from swiftguard.runtime.plan.remedies import Shortage, Switches
from swiftguard.runtime.plan.sizing import Sizer
from swiftguard.runtime.plan.steps import StepRunner
from swiftguard.runtime.shared.plan import FOR_SPEED, SAVER_FACTS, Plan
from swiftguard.runtime.step.savers import KINDS
from tests.guard.plugins.families import gradient


def case_each_saver_has_its_facts():
    assert KINDS.keys() | {"packing"} == SAVER_FACTS.keys()


def case_parts_for_speed_are_checked_only_when_asked_for():
    stepper = stepper_of()
    checker = Checker(Comparer(Observer(stepper, lambda _: None)), Plan())
    with mock.patch.object(stepper.savers, "patched", wraps=stepper.savers.patched) as patched:
        check = checker.check(None)
    assert {name for call in patched.call_args_list for name in call.args[0].switches}.isdisjoint(FOR_SPEED)
    further = checker.with_parts(check, ["lean_adapters", "spared_layers"])
    assert further.savers == {**check.savers, "lean_adapters": "", "spared_layers": ""}
    assert further.differences["lean_adapters"] < ROUNDING
    with mock.patch.object(stepper, "run_step", side_effect=torch.OutOfMemoryError("CUDA out of memory")):
        assert "could not be checked" in checker.with_parts(check, ["lean_adapters"]).savers["lean_adapters"]


def case_layers_are_spared_by_the_pieces_tokens():
    stepper = stepper_of()
    calls = []
    for number, layer in enumerate(stepper.trainer.model.get_base_model().model.layers):
        layer.input_layernorm.register_forward_hook(lambda own, *_, at=number: calls.extend([at] * own.training))
    for spared, runs in (((80, 90), [0, 1]), ((60, 999), [0, 1, 0]), ((10, 80), [0, 1, 1, 0])):  # 80 tokens
        calls.clear()
        stepper.savers.layers.clear()
        gradient(stepper, Plan(spared=spared))
        assert calls == runs
        assert stepper.savers.layers == {"run": 160, "recomputed": 80 * (len(runs) - 2)}


def case_an_oom_takes_back_what_was_for_speed():
    stepper = stepper_of()
    plan = on("chunked_loss", "tiled_mlp", spared=(1000, 8000), chunk=2048)
    assert Shortage(DEVICE).lowered(plan, 2000).spared == (500, 4000)
    switches = Switches(stepper.adapter, [])
    while remedy := switches.turn_the_next(plan, 9000):
        plan = remedy.plan
    assert plan == on("chunked_loss", "tiled_mlp", chunk=256, tile=512)


def case_an_error_gives_the_typed_step_and_is_not_tried_again():
    faults = {
        "chunked_loss": "slices.EarlyGradient.apply",
        "lean_adapters": "lean_adapters._dropped",
        "spared_layers": "savers.main_stack",
        "tiled_mlp": "savers.in_tiles",
    }
    for name, target in faults.items():
        stepper = stepper_of()
        stepper.trainer.prediction_step = lambda *_, **__: (torch.ones((), device=DEVICE), None, None)
        plan = on(name, chunk=7, tile=11)
        fault = mock.patch(f"swiftguard.runtime.step.{target}", side_effect=RuntimeError("no such kernel"))
        with fault as broken, mock.patch("logging.Logger.warning") as warning:
            assert from_typed(stepper, plan) < ROUNDING
            said = [call.args[1] for call in warning.call_args_list if "left as typed" in call.args[0]]
            broken.reset_mock()
            with stepper.savers.patched(plan, keeps_logits=False):
                stepper.trainer.model(**dict.fromkeys(("input_ids", "labels"), torch.ones(1, 40, device=DEVICE).long()))
        assert set(said) == {name}
        assert not broken.called
        assert stepper.savers.failures == {name: "it fails (RuntimeError: no such kernel)"}


def case_an_oom_in_making_a_batch_is_not_put_down_to_the_stage_before():
    stepper = stepper_of()
    stepper.trainer.create_optimizer()
    with contextlib.closing(meter_for(stepper.trainer, None)) as meter:
        for runner in (StepRunner(stepper, meter, print, may_step=True), Sizer(stepper, meter, print, 1 << 40)):
            runner.gather_state()
            with contextlib.suppress(MemoryError):
                runner.measure(mock.Mock(side_effect=MemoryError))
            assert runner.stage == "forward"
