"""A recipe's `plan`: what no flag can do, as data. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field
from typing import Any, Dict, Mapping

from .codec import encode
from .plan import ALL_LAYERS, TILE, Budget, Plan

SPLIT = ("per_device_train_batch_size", "gradient_accumulation_steps")
DRIVERS = ("tokens", "attention", "logits", "pixels", "vision_attention")  # as in `BatchCost.drivers`
SPARED = ("all_up_to", "none_from")


@dataclass(frozen=True)
class RecipePlan:
    step: Plan = field(default_factory=Plan)
    # Of the Trainer, by name: the value that the script gives it as `from`, and the one that it is to have as `to`.
    arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sync_each_batch: bool = False

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "RecipePlan":
        """An unknown key raises TypeError: to pass it over would be to train otherwise."""
        values = dict(data)
        own = {name: values.pop(name) for name in ("arguments", "sync_each_batch") if name in values}
        budget = {name: values.pop(name) for name in vars(Budget()) if name in values}
        budget["costs"] = tuple(tuple(cost[name] for name in DRIVERS) for cost in budget.get("costs", ()))
        if values.get("spared"):
            values["spared"] = tuple(values["spared"][name] for name in SPARED)
        if values.get("streamed_layers") == "all":
            values["streamed_layers"] = ALL_LAYERS
        if "tiled_mlp" in values.get("savers", ()):
            values.setdefault("tile", TILE)  # a plan that names no size was measured with the smallest
        return cls(Plan(budget=Budget(**budget) if any(budget.values()) else None, **values), **own)

    def to_data(self) -> Dict[str, Any]:
        """Only what differs from the typed command."""
        data = self._flat()
        usual = RecipePlan(Plan(tile=TILE) if "tiled_mlp" in self.step.savers else Plan())._flat()
        return {name: value for name, value in data.items() if value != usual[name]}

    def _flat(self) -> Dict[str, Any]:
        step = encode(self.step)
        budget = step.pop("budget") or encode(Budget())
        budget["costs"] = [dict(zip(DRIVERS, cost)) for cost in budget["costs"]]
        step["spared"] = step["spared"] and dict(zip(SPARED, step["spared"]))
        if step["streamed_layers"] == ALL_LAYERS:
            step["streamed_layers"] = "all"
        return {**budget, **step, "arguments": encode(self.arguments), "sync_each_batch": self.sync_each_batch}

    @property
    def is_empty(self) -> bool:
        return self.to_data().keys() <= {"training"}

    def values(self, side: str) -> Dict[str, Any]:
        """The arguments, `from` or `to`."""
        return {name: change[side] for name, change in self.arguments.items()}

    def over(self, earlier: "RecipePlan") -> "RecipePlan":
        """All that either changes. An argument that both change goes from the first value to the last."""
        arguments = {**earlier.arguments, **self.arguments}
        for name, change in earlier.arguments.items():
            if arguments[name]["from"] == change["to"]:
                arguments[name] = {"from": change["from"], "to": arguments[name]["to"]}
        return RecipePlan(self.step.over(earlier.step), arguments, self.sync_each_batch or earlier.sync_each_batch)
