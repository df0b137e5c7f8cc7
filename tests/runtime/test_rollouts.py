"""Telling a trainer that generates. tests/real/test_rollouts.py has the libraries' own."""

import functools
import sys
from types import ModuleType, SimpleNamespace

import pytest

from swiftguard.runtime.shared.traits import BATCH, why_not
from swiftguard.runtime.trainers.rollouts import generates, traits_of


def why_batch_stays(trainer):
    return why_not(BATCH, traits_of(trainer))


def sample(model):
    return model.generate()


class OnlineNashPPOTrainer:
    def compute_loss(self, model):
        return model()

    def prediction_step(self, model):
        return model.generate()


class SelfPlay:
    def training_step(self, model):
        return [self._answers(model) for _ in range(2)]

    def _answers(self, model):
        return sample(model)


@pytest.fixture
def grpo(monkeypatch):
    """A class that lies where TRL's does."""
    library = ModuleType("trl")
    library.__version__ = "1.20.0"
    monkeypatch.setitem(sys.modules, "trl", library)
    space = {"__name__": "trl.trainer.grpo_trainer"}
    exec("class GRPOTrainer:\n    def compute_loss(self): ...", space)
    space["GRPOTrainer"].args = SimpleNamespace(loss_type="dapo")
    return space["GRPOTrainer"]


def test_a_name_does_not_make_a_trainer_generate():
    assert not generates(OnlineNashPPOTrainer())


def test_a_step_of_the_users_that_generates_keeps_its_batch():
    assert generates(SelfPlay())
    assert "step of its own" in why_batch_stays(SelfPlay())


def test_a_subclass_generates_whatever_its_name_and_keeps_its_bases_rule(grpo):
    trainer = type("Mine", (grpo,), {"log": lambda _: None})()
    assert generates(trainer)
    assert why_batch_stays(trainer) is None


def test_no_rule_holds_for_a_loss_that_the_user_has_wrapped(grpo):
    grpo.compute_loss = functools.wraps(grpo.compute_loss)(lambda _: 0)
    assert "its own compute_loss" in why_batch_stays(grpo())


@pytest.mark.parametrize(("name", "value"), [("loss_type", "bnpo"), ("aux_loss_enabled", True), ("entropy_coef", 0.1)])
def test_what_the_trainer_computes_with_counts_more_than_its_arguments(grpo, name, value):
    setattr(grpo, name, value)
    assert why_batch_stays(grpo())
