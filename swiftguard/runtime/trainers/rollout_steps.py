"""The steps of GRPO and GKD, taken apart: making a micro-batch, which happens once, and learning from it."""

from __future__ import annotations

import copy
import dataclasses
import sys
from typing import Any, Callable, Mapping

import torch

from ..patches import replaced
from ..shapes import IGNORED
from ..weights import models_of
from . import rollouts

_NESTED = "as the trainer holds it"
_SCORES = ("old_per_token_logps", "ref_per_token_logps")
_PROMPT = 4  # tokens of a stand-in's row
_TOKENS = 48  # of all its completions, unless that leaves a row too few
_LEAST_TOKENS = 8
_STALENESS = 0.7  # of a log-probability. It is far from where a ratio is clipped, so rounding clips no other token
_DRIFT = 0.2  # between vLLM and the trainer, over a whole completion. Likewise


class RolloutStep:
    scoring: str  # the method that runs a model outside the step's loss, and neither generates nor rewards

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def prepared(self, model: Any, inputs: Any) -> Any:
        """The next micro-batch, as `training_step` would get it. This may generate, and call the rewards."""
        model.train()
        if callable(getattr(self._trainer.optimizer, "train", None)):
            self._trainer.optimizer.train()
        return self._trainer._prepare_inputs(inputs)

    def learn(self, step: Callable[[Any], Any], prepared: Any) -> Any:
        """`step` is transformers' own `training_step`, below the subclasses that count steps or generate in theirs."""
        with replaced(self._trainer, _prepare_inputs=lambda own: own):
            return step(prepared)

    def flattened(self, prepared: Mapping[str, Any]) -> dict[str, Any]:
        """One mapping of tensors, which can be measured and cut like any batch."""
        flat: dict[str, Any] = {}
        keys = {}
        for outer, part in prepared.items():
            for inner, value in _entries(part).items() if _is_nested(part) else [(None, part)]:
                name = inner or outer
                keys[outer, inner] = f"{name} of {outer}" if name in flat else name
                flat[keys[outer, inner]] = value

        def nested(values: Mapping[str, Any]) -> dict[str, Any]:
            result = {outer: copy.copy(part) for outer, part in prepared.items() if _is_nested(part)}
            for (outer, inner), key in keys.items():
                (_entries(result[outer]) if inner else result)[inner or outer] = values[key]
            return result

        return {**flat, _NESTED: nested}

    def nested(self, flat: Mapping[str, Any]) -> Any:
        """New each time, since a loss may cut its labels in place."""
        return flat[_NESTED](flat)

    def for_packing(self, flat: Mapping[str, Any]) -> Mapping[str, Any]:
        """With the same loss, also where the model leaves out the padding."""
        return flat

    def keeps_logits(self, *args: Any, **kwargs: Any) -> bool:
        """Whether `scoring` returns them, for these arguments."""
        return False

    def count_of(self, prepared: Any) -> Any:
        """What the Trainer's loop would pass as `num_items_in_batch`."""
        return self._trainer._get_num_items_in_batch([prepared], self._trainer.args.device)

    def longest_completion(self) -> int | None:
        """In tokens. None if there is no limit, or nothing is generated."""
        args = self._trainer.args
        samples = getattr(args, "lmbda", 1) or getattr(args, "seq_kd", False)
        allowed = getattr(args, "max_completion_length", None) or getattr(args, "max_new_tokens", None)
        if not (samples and allowed):
            return None
        # A position beyond a table of them is an error from which a card does not recover.
        configs = [model.config.get_text_config() for model in models_of(self._trainer)]
        positions = filter(None, (getattr(config, "max_position_embeddings", None) for config in configs))
        return int(min([allowed, *(own - _PROMPT for own in positions)]))

    def stand_in(self, length: int = 0) -> dict[str, Any]:
        """A micro-batch of made-up completions of unequal length, by default short. Nothing is generated."""
        args = self._trainer.args
        rows = args.per_device_train_batch_size
        width = _PROMPT + max(_LEAST_TOKENS, length or _TOKENS // rows)
        vocabulary = self._trainer.model.get_input_embeddings().num_embeddings
        # Special tokens, such as an image's, are among the first and the last.
        ids = torch.randint(100, 1000, (rows, width), generator=torch.Generator().manual_seed(0)) % vocabulary
        lengths = width - torch.arange(rows) * 3 % (_LEAST_TOKENS - 1)
        mask = torch.arange(width) < lengths[:, None]
        return self._made_of(ids.to(args.device), mask.long().to(args.device))

    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        raise NotImplementedError


class _Grpo(RolloutStep):
    scoring = "_get_per_token_logps_and_entropies"

    def for_packing(self, flat: Mapping[str, Any]) -> Mapping[str, Any]:
        """After padding all tokens are then equally likely. A ratio to a far lower score would overflow, mask or no."""
        answered = flat["completion_mask"]
        is_unused = (flat["attention_mask"][:, -answered.shape[1] - 1 : -1] == 0) & (answered == 0)
        scores = {name: flat[name].masked_fill(is_unused, 0) for name in _SCORES if flat.get(name) is not None}
        return {**flat, **scores}

    def _signals(self, *scored: Any) -> dict[str, Any]:
        """Advantages of both signs, and an older policy that clips another share of each row."""
        with torch.no_grad():
            own = getattr(self._trainer, self.scoring)(self._trainer.model, *scored)[0]
        rows, columns = (torch.arange(size, device=own.device) for size in own.shape)
        old = own + torch.where(columns % (rows[:, None] % 4 + 3) == 0, -_STALENESS, _STALENESS).to(own.dtype)
        advantages = torch.where(rows % 2 == 0, 1.0 + rows % 3, -0.25)
        signals = {**dict.fromkeys(_SCORES, old), "advantages": advantages}
        if not self._trainer.args.use_vllm:
            return signals
        drift = ((rows[:, None] + columns) % 3 - 0.5) * (1 + rows[:, None] % 3) * _DRIFT / len(columns)
        return {**signals, **self._sampled(old - drift, drift)}

    def _sampled(self, log_probabilities: Any, drift: Any) -> dict[str, Any]:
        """What vLLM adds to a micro-batch. Its `log_probabilities` are below the older policy's by the `drift`."""
        return {"rollout_per_token_logps": log_probabilities}


class _SwiftGrpo(_Grpo):
    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        inputs = {"input_ids": ids, "attention_mask": mask}
        answered = mask[:, _PROMPT:].bool()
        lengths = answered.sum(1)
        batch = sys.modules["swift.rl_core.data"].GRPOBatch(
            answered, lengths < 0, lengths, num_items_in_batch=lengths.sum(), logits_to_keep=answered.shape[1]
        )
        vars(batch).update(self._signals(dict(inputs), batch))
        batch.advantages = batch.advantages[:, None] * answered
        return {"model_inputs": inputs, "grpo_batch": batch}


class _Swift3Grpo(_Grpo):
    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        answered = mask[:, _PROMPT:].bool()
        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "completion_mask": answered,
            "truncated_mask": answered.sum(1) < 0,
            "logits_to_keep": answered.shape[1],
            "num_items_in_batch": answered.sum(),
        }
        return {**inputs, **self._signals(inputs)}


class _TrlGrpo(_Grpo):
    def flattened(self, prepared: Mapping[str, Any]) -> dict[str, Any]:
        tokens = torch.cat([prepared["prompt_ids"], prepared["completion_ids"]], 1)
        mask = torch.cat([prepared["prompt_mask"], prepared["completion_mask"]], 1)
        return {**super().flattened(prepared), "input_ids": tokens, "attention_mask": mask}

    def _sampled(self, log_probabilities: Any, drift: Any) -> dict[str, Any]:
        return {"sampling_per_token_logps": log_probabilities, "importance_sampling_ratio": drift.exp()}

    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        mask[1::2, 0] = 0  # prompts are padded on the left
        return {
            "prompt_ids": ids[:, :_PROMPT],
            "prompt_mask": mask[:, :_PROMPT],
            "completion_ids": ids[:, _PROMPT:],
            "completion_mask": mask[:, _PROMPT:],
            "num_items_in_batch": mask[:, _PROMPT:].sum(),
            **self._signals(ids, mask, ids.shape[1] - _PROMPT),
        }


class _SwiftGkd(RolloutStep):
    scoring = "compute_loss"

    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        module = sys.modules["swift.rlhf_trainers.gkd_trainer"]
        inputs = _labelled(ids, mask)
        batch = module.GKDBatch(data_source=module.DataSource.DATASET)
        return {"model_inputs": inputs, "gkd_batch": batch, "teacher_model_inputs": dict(inputs)}


class _Swift3Gkd(RolloutStep):
    scoring = "compute_loss"

    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        return _labelled(ids, mask)


class _TrlGkd(RolloutStep):
    scoring = "prediction_step"

    def keeps_logits(self, *args: Any, **kwargs: Any) -> bool:
        return not (args[2] if len(args) > 2 else kwargs["prediction_loss_only"])

    def _made_of(self, ids: Any, mask: Any) -> dict[str, Any]:
        return {**_labelled(ids, mask), "prompts": ids[:, :_PROMPT]}


_STEPS = {
    ("ms-swift", "grpo"): _SwiftGrpo,
    ("ms-swift", "gkd"): _SwiftGkd,
    ("ms-swift 3", "grpo"): _Swift3Grpo,
    ("ms-swift 3", "gkd"): _Swift3Gkd,
    ("trl", "grpo"): _TrlGrpo,
    ("trl", "gkd"): _TrlGkd,
}


def step_of(trainer: Any) -> RolloutStep:
    """For a trainer that generates, and whose traits allow the guard."""
    kind = rollouts.kind_of(trainer)
    assert kind is not None
    package, method = kind
    if package == "ms-swift" and sys.modules["swift"].__version__.startswith("3."):
        package = "ms-swift 3"
    return _STEPS[package, method](trainer)


def _labelled(ids: Any, mask: Any) -> dict[str, Any]:
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, :_PROMPT] = IGNORED
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _is_nested(part: Any) -> bool:
    return isinstance(part, Mapping) or dataclasses.is_dataclass(part)


def _entries(part: Any) -> Any:
    return part if isinstance(part, Mapping) else vars(part)
