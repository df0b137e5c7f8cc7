"""The plan that one Trainer follows, and all that may change it: the check, and the remedies for an OOM."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from ..check.savers import ruled_out
from ..plan.remedies import Shortfall, Switches
from ..redo.together import Together
from ..shared.plan import FOR_SPEED, Plan
from ..shared.protocol import Check, Guard
from ..trainers.hf import TrainerAdapter
from .reporter import Reporter

_CHECKPOINTING_DIFFERS = "the check found that it changes this model's gradient or numbers"


class Course:
    def __init__(
        self,
        adapter: TrainerAdapter,
        reporter: Reporter,
        guard: Guard | None,
        plan: Plan,
        check: Check,
        together: Together | None = None,
    ) -> None:
        """Without a `guard` no OOM is redone, and without `together` none that other ranks would notice."""
        self.together = together
        self.adapter = adapter
        self.reporter = reporter
        self.guard = guard
        self.check = check
        plan = replace(plan, attention=plan.attention and adapter.has_eager_attention())  # else a flag has turned it
        self.plan = plan
        # What could not be measured yet is allowed until its first step, which is compared before it counts.
        balances = adapter.balances_experts()
        reasons = dict(ruled_out(adapter, balances_experts=balances) if check.inconclusive else check.savers)
        reasons["checkpointing"] = "" if check.checkpointing else _CHECKPOINTING_DIFFERS
        offered = guard.savers if guard else ()
        self.switches = Switches(adapter, [own for own in offered if any(reasons.get(name) == "" for name in own)])
        refusals = {name: reasons[name] for name in plan.switches if reasons.get(name)}
        if check.inconclusive and not balances:
            weighting: str | None = check.weighting or plan.weighting or "scaled"
        else:
            weighting = check.weighting
        if not (plan.budget or (guard and guard.may_split)):
            weighting = None
        elif plan.budget and not weighting:
            refusals["pieces"] = check.why_whole or "they could not be checked"
        self.refuse(refusals)
        self.plan = replace(self.plan, weighting=weighting, keeps_width=check.keeps_width or plan.keeps_width)

    def shared(self, own: Shortfall | None, plan: Plan) -> Shortfall:
        """Ranks in lockstep keep one plan, so all answer the first one's shortfall. None: this rank had none."""
        assert self.together is not None
        tokens, half = next(filter(None, self.together.drain.exchange(own)))
        is_tried = half is not None and plan.tokens is not None and half >= plan.tokens  # and another rank stayed whole
        return Shortfall(tokens, None if is_tried else half)

    def refuse(self, refusals: Mapping[str, str]) -> None:
        args = self.adapter.trainer.args
        typed = {
            "pieces": {"batch_size": args.per_device_train_batch_size, "grad_accum": args.gradient_accumulation_steps},
            "evaluation": {"eval_batch_size": args.per_device_eval_batch_size},
            **{name: {name: None} for name in ("attention", *FOR_SPEED)},
        }
        for name, reason in refusals.items():
            why = f"in pieces, {reason}" if name == "pieces" else reason
            self.reporter.refused(typed.get(name, {name: False}), why)
        self.plan = self.plan.without(refusals)

    def learn(self, refusals: Mapping[str, str], differences: Mapping[str, float]) -> None:
        """Tells the supervisor where a comparison in the run has gone beyond the check before step 1."""
        check = self.check
        new = {name: float(f"{value:.2g}") for name, value in differences.items() if name not in check.differences}
        savers = {name: refusals.get(name, "" if name in new else why) for name, why in check.savers.items()}
        check = replace(check, differences={**check.differences, **new}, savers=savers)
        if "checkpointing" in refusals:
            check = replace(check, checkpointing=False)
        if "evaluation" in refusals:
            check = replace(check, why_evaluation_whole=refusals["evaluation"])
        way = self.plan.weighting, self.plan.keeps_width
        if "pieces" in {*refusals, *differences} and way != (check.weighting, check.keeps_width):
            check = replace(check, weighting=way[0], keeps_width=way[1], by_flags=False)
            check = replace(check, why_whole=refusals.get("pieces"))
        self.refuse(refusals)
        if check != self.check:
            self.check = replace(check, step=self.adapter.trainer.state.global_step + 1)
            self.reporter.listener.try_to_send(self.check)
