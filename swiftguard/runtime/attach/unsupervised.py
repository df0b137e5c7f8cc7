"""The search of `guard(trainer, fastest=True)`, which no supervisor asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

from ..plan import allocator
from ..plan.meters import most_on_the_host
from ..shared.knobs import Settings
from ..shared.plan import Plan
from ..shared.protocol import Guard, Rehearse
from ..shared.search import Finding, Mode, Policy, Search, Trial
from ..trainers.hf import TrainerAdapter


def rehearsal_for(trainer: Any, guard: Guard) -> Rehearse:
    on_cpu = trainer.args.device.type == "cpu"
    turns_allocator = not on_cpu and {"expandable_segments": True} in guard.savers
    return Rehearse(on_cpu, False, None, 0, Policy.min_length, None, turns_allocator=turns_allocator)


def search_for(adapter: TrainerAdapter, guard: Guard, may_use: Callable[[str], bool]) -> Search:
    """`may_use(name)` tells whether the check allows a switch, or "pieces"."""
    trainer = adapter.trainer
    on_cpu = trainer.args.device.type == "cpu"
    typed = Settings(**adapter.resolved().settings, expandable_segments=bool(allocator.is_expandable(trainer)))
    options = [typed, typed.with_batch(1)] if guard.may_split and may_use("pieces") else [typed]
    for knobs in guard.savers:
        if all(map(may_use, knobs)):
            options.append(replace(options[-1], **knobs))
    return Search(
        Trial(Mode.PLAN, typed),
        typed,
        tuple(dict.fromkeys(options)),
        (typed.eval_batch_size, 1) if guard.may_split_evaluation else (typed.eval_batch_size,),
        Policy(fastest=True),
        on_cpu=on_cpu,
        limit=most_on_the_host() if on_cpu else None,
        fast_parts=guard.fast_parts,
    )


def plan_of(finding: Finding) -> Plan:
    if finding.settings is None:
        return Plan()
    switched = {name: new for name, (_, new) in finding.settings.changes_from(finding.asked).items()}
    lean = Plan(budget=finding.budget, savers=finding.saves_above, eval_rows=switched.get("eval_batch_size"))
    return (finding.plan or Plan()).over(lean.with_switches(switched))
