"""Real GRPO and GKD under the guard in little memory, each against its run alone. See scripts/trainings.py."""

import json
import os
from pathlib import Path

import pytest

from examples.tiny import rig
from swiftguard.runtime.shared.protocol import Check, Fault, Rescued, Tally, Unguarded, read
from tests.conftest import Trainer
from tests.real.checks import CPU_DEEPSPEED

SCRIPT = Path(__file__).with_name("scripts") / "trainings.py"
TRAINERS = {  # the package, its environment, and what is layered over that
    "ms-swift-4.6": ("ms-swift", "swift4"),
    "ms-swift-3.12": ("ms-swift", "swift3", "deepspeed"),
    "trl-0.29": ("trl", "swift4"),
    "trl-1.20": ("trl", "swift4", "trl"),
}
SWIFT, OLD_SWIFT, OLD_TRL, NEW_TRL = TRAINERS
OF_THE_MACHINE = ("time", "second", "speed", "memory")

LONG = {"longest": 500, "short": "always", "room": 170}
GRPO = {"method": "grpo", "temperature": 0.7}
GKD = {"method": "gkd", "beta": 0.5}
EVALUATED = {"short": "evaluation", "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
# With dropout, and with a generation between the two micro-batches of a step.
TAKEN = {"longest": 24, "short": "backward", "room": 400, "max_steps": 3}
DROPOUT = {
    SWIFT: {"lora_dropout": 0.3},
    OLD_SWIFT: {"lora_dropout": 0.3},
    OLD_TRL: {"model_init_kwargs": {"attention_dropout": 0.3}},
    NEW_TRL: {"model_init_kwargs": {"attention_dropout": 0.3}},
}
SPLIT = {
    **GRPO,
    "longest": 60,
    "short": "learning",
    "room": 110,
    "savers": [],
    "beta": 0.1,
    "num_iterations": 2,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
}

IN_SLICES = {
    SWIFT: {
        "grpo": {**GRPO, **LONG, "beta": 0.0, "log_entropy": True},
        "grpo-adapter-off": {**GRPO, **LONG, "beta": 0.1},
        "grpo-reference": {**GRPO, **LONG, "beta": 0.1, "tuner_type": "full", "room": 210},
        "grpo-evaluated": {**GRPO, **LONG, **EVALUATED, "longest": 400},
        "gkd": {**GKD, **LONG, "lmbda": 0.0, "sft_alpha": 0.5},
        "gkd-sampled": {**GKD, **LONG, "lmbda": 1.0, "longest": 300, "per_device_train_batch_size": 2},
        "gkd-top-k": {**GKD, **LONG, "lmbda": 0.0, "gkd_logits_topk": 8},
        "gkd-evaluated": {**GKD, **LONG, **EVALUATED, "lmbda": 0.0, "longest": 200},
    },
    OLD_TRL: {
        "grpo": {**GRPO, **LONG, "room": 210},
        "grpo-reference": {**GRPO, **LONG, "beta": 0.1, "room": 210},
        "gkd": {**GKD, **LONG, "lmbda": 0.5, "longest": 300, "room": 230},
    },
    NEW_TRL: {
        "gkd": {**GKD, **LONG, "lmbda": 0.5, "longest": 200, "room": 230, "per_device_train_batch_size": 2},
        "gkd-evaluated": {**GKD, **LONG, **EVALUATED, "lmbda": 0.0, "longest": 150},
    },
}
IN_SLICES[OLD_SWIFT] = {name: case for name, case in IN_SLICES[SWIFT].items() if name != "gkd-top-k"}
# The second of two ranks is short of memory. Stage 0 is DDP.
for own in IN_SLICES.values():
    for name, stage in (("grpo", 2), ("grpo-adapter-off", 0), ("grpo-reference", 3), ("gkd", 3)):
        if name in own:
            own[f"{name}-stage{stage}"] = {**own[name], "ranks": 2, "zero": stage}
REDONE = {
    trainer: {
        "grpo-taken": {**GRPO, **TAKEN, **DROPOUT[trainer], "beta": 0.1, "samples": True},
        "grpo-taken-between": {
            **GRPO,
            **TAKEN,
            **DROPOUT[trainer],
            "per_device_train_batch_size": 2,
            "steps_per_generation": 1,
        },
        "gkd-taken": {**GKD, **TAKEN, "lmbda": 1.0},
    }
    for trainer in TRAINERS
}
for own in REDONE.values():
    between = {**own["grpo-taken-between"], "beta": 0.1, "short": "scoring"}
    for name, case in {"grpo-scoring": between, **own}.items():
        for stage in (0, 2, 3) if name == "grpo-taken" else (3,):
            own[f"{name}-stage{stage}"] = {**case, "ranks": 2, "zero": stage}
FITTING = {
    trainer: {
        "grpo-fits": {**GRPO, **DROPOUT[trainer], "longest": 16, "beta": 0.1, "samples": True},
        "gkd-fits": {**GKD, "longest": 16, "lmbda": 0.5},
    }
    for trainer in TRAINERS
}
SPLITTING = {
    SWIFT: ("grpo", "sapo", "dr_grpo", "dapo", "cispo"),
    OLD_SWIFT: ("grpo", "sapo", "dr_grpo"),
    OLD_TRL: ("grpo", "sapo", "dr_grpo", "dapo", "cispo"),
    NEW_TRL: ("grpo", "sapo", "dr_grpo", "dapo", "cispo", "luspo", "vespo"),
}
WHOLE = {
    SWIFT: ("bnpo", "fipo", "real"),
    OLD_SWIFT: ("bnpo", "dapo", "cispo"),
    OLD_TRL: ("bnpo", "luspo"),
    NEW_TRL: ("bnpo",),
}
IN_PIECES = {
    trainer: {f"pieces-{loss}": {**SPLIT, "loss_type": loss} for loss in losses}
    for trainer, losses in SPLITTING.items()
}
IN_PIECES[NEW_TRL]["pieces-gkd"] = {
    **GKD,
    "longest": 30,
    "short": "learning",
    "room": 170,
    "savers": [],
    "lmbda": 0.0,
    "per_device_train_batch_size": 4,
}
for trainer in TRAINERS:
    IN_PIECES[trainer]["pieces-cold"] = {**SPLIT, "temperature": 0.005, "learning_rate": 1e-9}  # scores below -100
    correction = {"rollout_importance_sampling_mode": "token_truncate"} if trainer in (SWIFT, OLD_SWIFT) else {}
    IN_PIECES[trainer]["pieces-vllm"] = {**SPLIT, "vllm": True}
    REDONE[trainer]["grpo-taken-vllm"] = {**GRPO, **TAKEN, **DROPOUT[trainer], **correction, "vllm": True}
    REDONE[trainer]["grpo-taken-vllm-stage3"] = {**REDONE[trainer]["grpo-taken-vllm"], "ranks": 2, "zero": 3}
    FITTING[trainer]["grpo-fits-vllm"] = {**GRPO, **DROPOUT[trainer], **correction, "longest": 16, "vllm": True}
for trainer in (SWIFT, OLD_SWIFT, OLD_TRL):
    IN_SLICES[trainer]["grpo-vllm"] = {**IN_SLICES[trainer]["grpo"], "vllm": True}
for trainer in (SWIFT, OLD_SWIFT):
    REDONE[trainer]["gkd-taken-vllm"] = {**REDONE[trainer]["gkd-taken"], "vllm": True}
PADDED_PIECES = {trainer: {"pieces-padded": {**SPLIT, "packs": False}} for trainer in (SWIFT, NEW_TRL)}
SHARED_PIECES = {
    trainer: {f"pieces-stage{stage}": {**SPLIT, "ranks": 2, "zero": stage} for stage in (0, 2, 3)}
    for trainer in TRAINERS
}
NEVER_IN_PIECES = {
    trainer: {f"whole-{loss}": {**SPLIT, "loss_type": loss, "room": 30} for loss in losses}
    for trainer, losses in WHOLE.items()
}
NEVER_IN_PIECES[SWIFT]["whole-gkd"] = {**IN_PIECES[NEW_TRL]["pieces-gkd"], "room": 30}
NEVER_IN_PIECES[OLD_SWIFT]["whole-gkd"] = NEVER_IN_PIECES[SWIFT]["whole-gkd"]
NEVER_IN_PIECES[OLD_TRL]["whole-gkd"] = NEVER_IN_PIECES[SWIFT]["whole-gkd"]
NEVER_IN_PIECES[NEW_TRL]["whole-quantile"] = {**SPLIT, "top_entropy_quantile": 0.5, "room": 30}
MAY_GROW = {"longest": 16, "allowed": 1500, "short": "from the start", "room": 500}
REHEARSED = {
    trainer: {
        "grpo-may-grow": {**GRPO, **MAY_GROW, "beta": 0.1},
        "grpo-may-grow-stage3": {**GRPO, **MAY_GROW, "beta": 0.1, "ranks": 2, "zero": 3, "room": 900},
        "gkd-may-grow": {**GKD, **MAY_GROW, "lmbda": 1.0},
    }
    for trainer in (SWIFT, OLD_SWIFT, OLD_TRL)
}
REHEARSED_IN_VAIN = {
    SWIFT: {f"{name}-too-far": {**case, "savers": [], "lora_dropout": 0.3} for name, case in REHEARSED[SWIFT].items()}
}

IN_ANY_PIECES = (IN_PIECES, PADDED_PIECES, SHARED_PIECES)
KINDS = (REHEARSED, REHEARSED_IN_VAIN, IN_SLICES, REDONE, FITTING, *IN_ANY_PIECES, NEVER_IN_PIECES)
IN_CI = {(SWIFT, "grpo-adapter-off"), (SWIFT, "gkd-taken"), (SWIFT, "grpo-may-grow")}


class Pair:
    def __init__(self, folder):
        self._folder = folder

    def noted(self, name):
        """By the run alone, and by the guarded one."""
        paths = (self._folder / side / f"{name}.jsonl" for side in ("alone", "guarded"))
        return [list(map(json.loads, path.read_text().splitlines())) if path.exists() else [] for path in paths]

    def events(self, kind):
        lines = (line for path in self._folder.glob("guarded/events-*") for line in path.read_text().splitlines())
        return [message for message in (read(line).message for line in lines) if isinstance(message, kind)]

    @property
    def output(self):
        return (self._folder / "guarded/output").read_text()

    @property
    def distances(self):
        path = self._folder / "distances.json"
        assert path.exists(), [output.read_text()[-1500:] for output in self._folder.glob("*/output")]
        return json.loads(path.read_text())

    def has_packed(self):
        """Whether a pass had another width than its step's micro-batches have."""
        alone, guarded = ({(step, width) for step, _, width in passes} for passes in self.noted("passes"))
        return bool(guarded - alone)

    def assert_same_training(self, tolerance):
        assert max(self.distances) <= tolerance
        assert self.events((Fault, Unguarded)) == []
        for name in ("generated", "rewarded", "generated1", "rewarded1"):
            alone, guarded = self.noted(name)
            assert guarded == alone
        (alone,), (guarded,) = self.noted("logged")
        for theirs, ours in zip(alone, guarded, strict=True):
            assert _numbers(ours) == pytest.approx(_numbers(theirs), rel=10 * tolerance, abs=tolerance)


def _numbers(entry):
    return {
        name: float(own)
        for name, own in entry.items()
        if not any(word in name for word in OF_THE_MACHINE) and "/max_steps" not in name and name != "percentage"
    }


def each(kind):
    """The trainers take turns, or all workers would wait for the same one's process."""
    cases = sorted(((trainer, name) for trainer, own in kind.items() for name in own), key=lambda case: case[1])
    marked = []
    for own in cases:
        marks = [pytest.mark.trainer(env=TRAINERS[own[0]][1]), *([] if own in IN_CI else [pytest.mark.extended])]
        marked.append(pytest.param(own, id="-".join(own), marks=marks))
    return pytest.mark.parametrize("pair", marked, indirect=True)


@pytest.fixture
def pair(request, once):
    """One process trains all the selected cases of a trainer, since starting takes longer than a case."""
    trainer, name = request.param
    selected = (getattr(item, "callspec", None) for item in request.session.items if item.path == request.path)
    names = sorted(own.params["pair"][1] for own in selected if own and own.params["pair"][0] == trainer)
    cases = {key: case for kind in KINDS for key, case in kind.get(trainer, {}).items() if key in names}
    package, environment, *layers = TRAINERS[trainer]

    def train(folder):
        (folder / "cpu_deepspeed.py").write_text(CPU_DEEPSPEED)
        path = os.pathsep.join(map(str, [SCRIPT.parents[3], folder, *(rig.ENVS / layer for layer in layers)]))
        env = rig.NO_HEAP | {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu"}
        rig.succeeded(Trainer(folder, environment).plain("python", SCRIPT, package, json.dumps(cases), env=env))

    return Pair(once(["rollouts", trainer, names], train) / name)


@each(IN_SLICES)
def test_logits_that_do_not_fit_are_computed_in_slices(pair):
    pair.assert_same_training(1e-4)
    assert {"chunked_loss": True} in [rescued.knobs for rescued in pair.events(Rescued)]


@each(REHEARSED)
def test_what_the_longest_completion_needs_is_on_from_the_start(pair):
    pair.assert_same_training(1e-4)
    assert [(rescued.step, rescued.knobs) for rescued in pair.events(Rescued)] == [(0, {"chunked_loss": True})]
    assert pair.events(Tally) == []


@each(REHEARSED_IN_VAIN)
def test_a_completion_that_nothing_would_fit_leaves_the_run_as_typed(pair):
    pair.assert_same_training(0)
    assert pair.events(Rescued) == []
    assert "tokens would not fit in any way" in pair.output


@each(REDONE)
def test_a_step_is_redone_without_generating_or_rewarding_again(pair):
    pair.assert_same_training(0)
    assert [(tally.step, tally.redone) for tally in pair.events(Tally) if tally.rank == 0] == [(1, 1)]
    assert len(pair.events(Rescued)) == 1


@each(FITTING)
def test_what_fits_stays_bit_for_bit(pair):
    pair.assert_same_training(0)
    assert pair.events(Rescued) == []
    assert [check.inconclusive for check in pair.events(Check)] == [None]


@each(IN_PIECES)
def test_pieces_give_the_typed_gradient_and_the_typed_log(pair):
    pair.assert_same_training(1e-4)
    assert any(tally.split for tally in pair.events(Tally))
    assert pair.has_packed()


@each(PADDED_PIECES)
def test_packing_that_is_kept_off_is_neither_checked_nor_run(pair):
    pair.assert_same_training(1e-4)
    assert any(tally.split for tally in pair.events(Tally))
    assert not pair.has_packed()
    assert "packing" not in pair.events(Check)[0].differences


@each(SHARED_PIECES)
def test_all_ranks_take_the_pieces_that_one_needs(pair):
    pair.assert_same_training(1e-4)
    assert {tally.rank for tally in pair.events(Tally) if tally.split} == {0, 1}
    assert pair.has_packed()


@each(NEVER_IN_PIECES)
def test_a_loss_that_may_follow_its_micro_batch_is_not_split(pair):
    assert [rescued.remedy for rescued in pair.events(Rescued)] == ["with the cache emptied", None]
    assert pair.events(Check)[0].why_flags_differ
