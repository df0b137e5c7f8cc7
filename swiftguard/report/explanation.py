"""`swiftguard explain`: what a command means, where each value came from, and what would be tried."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from swiftguard.core import Job, Policy
from swiftguard.report import wording
from swiftguard.runtime.shared.knobs import KNOBS
from swiftguard.runtime.shared.plan import IN_STEP_SAVERS
from swiftguard.search import why_throwaway, why_unguarded
from swiftguard.search.candidates import SWITCHES, Candidates

_KEYS = (
    "framework",
    "world_size",
    "batch_size",
    "grad_accum",
    "effective_batch",
    "max_length",
    "max_pixels",
    "checkpointing",
    "zero_stage",
)
_OPTIONAL = tuple(name for name, knob in KNOBS.items() if knob.is_optional)
_SWITCHES = {
    "gradient_sync": "gradient_sync: each-batch, so that FSDP keeps no whole gradients while they accumulate",
    "chunked_loss": "chunked_loss: the logits a slice of positions at a time",
    "attention": "attention: sdpa, if it is eager",
    "detached_tower": "detached_tower: no graph through a frozen vision tower, if there is one",
    "tiled_mlp": "tiled_mlp: the MLPs a slice of a long row at a time",
    "activation_offload": "activation_offload: a long row's checkpoints in host memory",
    "recompute": "recompute: full, each layer again in the backward pass",
    "sync_in_parts": "sync_in_parts: the weights for vLLM a few layers at a time, if gathering them fails",
    "teacher_offload": "teacher_offload: the teacher in host memory between its passes",
    "vllm_sleep": "vllm_sleep: vLLM and the trainer leave the device to each other",
}
_MEANINGS = {
    "rehearsed": ": its heaviest batches are tried before it trains",
    "bisected": ": only an OOM shows what does not fit, and each setting takes a launch",
    "run once": ", as typed",
}
_FROM_UNKNOWN_VALUES = {
    "batch_size": "a smaller batch than the script sets, at the same effective batch",
    "eval_batch_size": "a smaller eval batch than the script sets",
    "checkpointing": "gradient checkpointing, if the script leaves it off",
}
_SET_IN_CODE = ("batch_size", "grad_accum", "effective_batch", "eval_batch_size", "checkpointing", "zero_stage")


def explain(job: Job | None, policy: Policy) -> dict[str, Any]:
    if job is None:
        return {
            **dict.fromkeys((*_KEYS, "trainer")),
            "warnings": ["not a training command that swiftguard knows: it would run once as typed"],
        }
    values = {
        "framework": job.framework,
        "world_size": job.world_size,
        "effective_batch": job.effective_batch,
        **asdict(job.settings),
    }
    if job.set_in_code:
        values |= dict.fromkeys(_SET_IN_CODE)
    return {
        **{key: values[key] for key in (*_KEYS, "eval_batch_size", *filter(job.settings.has, _OPTIONAL))},
        "trainer": job.trainer,
        **({"variant": job.variant} if job.variant else {}),
        "warnings": list(job.warnings),
        "task": job.task,
        "versions": dict(job.versions),
        "origins": {key: origin for key, origin in job.origins.items() if key not in KNOBS or job.settings.has(key)},
        "search": _search(job, policy),
        "step_guard": _step_guard(job, policy),
        "rehearsal": _rehearsal(job, policy),
        "would_try": _would_try(job, policy),
        "left_alone": {
            knob: job.fixed.get(knob, why)
            for knob in filter(job.settings.has, KNOBS)
            if (why := wording.why_kept(knob, job, policy))
        },
    }


def _search(job: Job, policy: Policy) -> str:
    if job.unsearchable:
        return "run once"
    return "rehearsed" if policy.rehearse and not job.unrehearsable else "bisected"


def _step_guard(job: Job, policy: Policy) -> str:
    if reason := why_unguarded(job, policy):
        return f"off, since {reason}"
    if job.streams or not Candidates(job, policy).allows("batch_size", "grad_accum"):
        return "on: a step that runs out of memory is done again, but no batch is split"
    return "on: heavy batches are split, and a step that runs out of memory is done again"


def _rehearsal(job: Job, policy: Policy) -> str:
    reason = job.unsearchable or job.unrehearsable
    if reason or not policy.rehearse:
        return f"none, since {reason or '--no-rehearse was given'}"
    if reason := why_throwaway(job, policy):
        when = ", after an OOM" if job.first_runs_as_typed else ""
        return f"in a launch of its own{when}, since {reason}"
    return "in the real launch, just before step 1"


def _would_try(job: Job, policy: Policy) -> list[str]:
    if job.unsearchable:
        return [f"nothing: it runs once as typed, since {job.unsearchable}"]
    candidates, original = Candidates(job, policy), job.settings
    # A switch is named as it is in the table, unless a plainer step replaces it below.
    leanest = candidates.leanest(candidates.shardings(original)[0])
    steps = {name: [name] for name in leanest.changes_from(original) if name in SWITCHES}
    steps |= {name: [_SWITCHES[name]] for name in steps.keys() & _SWITCHES}
    if not policy.step_guard:
        steps = {name: step for name, step in steps.items() if name not in IN_STEP_SAVERS}
    if any("checkpointing" in (name, KNOBS[name].goes_with) for name in leanest.changes_from(original)):
        steps["checkpointing"] = ["gradient checkpointing"]
    if job.evaluates and (sizes := candidates.eval_batch_sizes(original)[1:]):
        steps["eval_batch_size"] = ["eval batch " + ", ".join(map(str, sizes))]
    if candidates.allows("expandable_segments") and not job.on_cpu:
        when = "with any other change, or if there is little room" if job.on_cuda else "if an OOM shows fragmentation"
        steps["expandable_segments"] = [f"expandable_segments, {when}"]
    if sizes := candidates.batch_sizes(original)[1:]:
        splits = ", ".join(f"{size} × {original.rows_per_step // size}" for size in sizes)
        steps["batch_size"] = [f"batch × accumulation {splits}"]
    if job.set_in_code:  # its sizes are known only once it has built its Trainer
        steps |= {knob: [step] for knob, step in _FROM_UNKNOWN_VALUES.items() if knob in steps}
    plain, *shardings = candidates.shardings(original)
    for sharding in shardings:
        changed = sharding.changes_from(plain)
        if sharding.zero_stage:
            step = f"ZeRO-{sharding.zero_stage}{' with offload' if sharding.offload else ''}"
            steps.setdefault("offload" if sharding.offload else "zero_stage", []).append(step)
        elif "streamed_layers" in changed:
            steps["streamed_layers"] = ["streamed_layers: the frozen weights of some layers in host memory"]
        elif "offload" in changed:
            steps["offload"] = ["the optimizer in host memory"]
        else:
            steps.setdefault("tensor_parallel", []).append(f"tensor_parallel {sharding.tensor_parallel}")
    for knob in steps.keys() & job.reordering_knobs:
        steps[knob] = [f"{step}, which may shuffle the rows otherwise" for step in steps[knob]]
    if original.has("vllm_memory") and candidates.allows("vllm_memory"):
        steps["vllm_memory"] = ["vllm_memory: a smaller share of each device, or a larger one if vLLM asks for it"]
    control = job.pixel_control
    if control and (caps := candidates.caps("max_pixels", original.max_pixels or control.default or 1 << 40)):
        steps["max_pixels"] = [f"{control.name}, down to {wording.pixel_cap(job, caps[0])}"]
    if (frames := job.frame_control) and candidates.caps("max_frames", original.max_frames or frames.default):
        steps["max_frames"] = [f"{frames.name}, down to {frames.least} frames of a video"]
    if candidates.caps("max_length", original.max_length or 1 << 40):
        loss = f"losing at most {wording.loss_budget(policy)}"
        steps["max_length"] = [f"max_length, down to {policy.min_length}, {loss}"]
    return [step for name in KNOBS for step in steps.get(name, ())]


def as_text(explanation: dict[str, Any]) -> str:
    lines = []
    if explanation["framework"]:
        versions = ", ".join(f"{name} {version}" for name, version in explanation["versions"].items())
        name = explanation.get("variant", explanation["framework"])
        lines = [f"{name} {explanation['task']}" + (f" ({versions})" if versions else ""), ""]
        origins = {"effective_batch": "batch × accumulation × data-parallel ranks", **explanation["origins"]}
        for key in (*_KEYS[1:], "eval_batch_size", *(name for name in _OPTIONAL if name in explanation)):
            lines.append(f"  {key:<17}{wording.value(explanation[key]):<10}{origins.get(key, '')}".rstrip())
        lines += ["", f"It is {explanation['search']}{_MEANINGS[explanation['search']]}."]
        lines += [f"Rehearsal: {explanation['rehearsal']}.", f"Guard in the step: {explanation['step_guard']}."]
        lines += ["", "If it does not fit, swiftguard tries, in this order:"]
        lines += [f"  {number}. {step}" for number, step in enumerate(explanation["would_try"], start=1)]
        if explanation["left_alone"]:
            lines += ["", "Left alone:", *(f"  {knob}: {why}" for knob, why in explanation["left_alone"].items())]
    if explanation["warnings"]:
        lines += ["", "Warnings:", *(f"  - {warning}" for warning in explanation["warnings"])]
    return "\n".join(lines).lstrip("\n")
