"""A recipe's `plan`: what no flag can do, as data. Python 3.8 evaluates these annotations."""

from dataclasses import dataclass, field
from typing import Any, Dict, Mapping

from .codec import encode
from .plan import Budget, Plan

SPLIT = ("per_device_train_batch_size", "gradient_accumulation_steps")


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
        rows = values.pop("rows", None)
        return cls(Plan(budget=Budget(rows=rows) if rows else None, **values), **own)

    def to_data(self) -> Dict[str, Any]:
        """Only what differs from the typed command. Of a budget only the rows hold on another day."""
        data, usual = self._flat(), RecipePlan()._flat()
        return {name: value for name, value in data.items() if value != usual[name]}

    def _flat(self) -> Dict[str, Any]:
        step = encode(self.step)
        rows = (step.pop("budget") or {}).get("rows")
        return {"rows": rows, **step, "arguments": encode(self.arguments), "sync_each_batch": self.sync_each_batch}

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
