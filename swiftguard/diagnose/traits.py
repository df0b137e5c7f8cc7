"""What a log shows of a job's objective, and of its traits, by their names in `runtime/shared/traits.py`."""

from __future__ import annotations

import re

from swiftguard.diagnose.evidence import IS, Evidence, Sign
from swiftguard.runtime.shared import loss_rules, rollout_rules

_OFFLINE_TASKS = ("dpo", "kto", "orpo", "cpo", "simpo", "bco", "rm", "prm")
_TASK = "|".join((*_OFFLINE_TASKS, "grpo", "gkd", "ppo", "rloo", "online_dpo", "nash_md", "xpo", "distillation"))
_EXPERIMENTAL_TASK = r"/trl/experimental/(?!bema)(\w+)/\w+_trainer\.py"
_TASK_IN_FRAMES = rf"(?i)/(?:unsloth)?({_TASK})(?:_?trainer|/trainer|/workflow)\.py"
_TASK_OPTIONS = ("rlhf_type", "pref_loss", "stage", "rl")
_TASK_BY_METRIC = {"completions/mean_length": "grpo", "'reward_std'": "grpo", "rewards/chosen": "dpo"}
_LOSSES = r"(\[[^\]]{0,99}\]|\w+(?: \w+){0,9})"
_IN_BATCH_NEGATIVES = Sign(r"(?i)infonce|MultipleNegatives|GISTEmbed|/FlagEmbedding/|modeling_\w*clip\.py.*_loss")
_ROUTER_LOSS = Sign("load_balancing_loss", r"""(?:load_balancing_loss|'aux_loss)'?: '?[0.]*[1-9]""")
_WHOLE_WEIGHTS = r"muon|galore|apollo|adafactor|lomo"
_FSDP = Sign(r"/fsdp/", rf"fsdp{IS}\w*(?:2|shard)")

_SIGNS = {
    "odd_fsdp": Sign(r"/fsdp/(?:fully_sharded_data_parallel|_runtime_utils|_flat_param)\.py", rf"fsdp{IS}full_shard"),
    "ray": Sign(r"/ray/(?:train|_private|air)/"),
    "compiled": Sign(r"/torch/_inductor/|/torchinductor_|/unsloth_compiled_cache/"),
    "data_parallel": Sign(r"/nn/parallel/data_parallel\.py"),
    "old_swift": Sign(r"/swift/llm/(?:sft|rlhf)\.py"),
    "finds_its_batch": Sign(r"/accelerate/utils/memory\.py decorator"),
    "online_contrastive": Sign(r"OnlineContrastive"),
    "bco_pair": Sign(r"/bco_trainer\.py"),
    "own_loss": Sign(
        r"(?m)^(?!.*(?:-packages|/swift|/trl|/transformers|/llamafactory|/axolotl|/unsloth\w*)/)\S+\.py compute_loss "
    ),
}
# Each holds where this option is on, or above 0.
_OPTIONS = {
    "compiled": "torch_compile",
    "finds_its_batch": "auto_find_batch_size",
    "old_swift": "sft_type",
    "drops_last": "dataloader_drop_last",
    "groups_by_length": "group_by_length",
    "smooths_each_batch": "label_smoothing_factor",
    "neftune": "neftune_noise_alpha",
    "packs_by_batch": "sample_packing",
    "expert_capacity": "moe_expert_capacity_factor",
    "z_loss": "moe_z_loss_coeff",
    "bco_pair": "pref_bco_weight",
}


def read_task(seen: Evidence) -> str | None:
    """None for a plain language-model loss, and where the log does not say."""
    if stated := next((value for value in map(seen.option, _TASK_OPTIONS) if re.fullmatch(_TASK, str(value))), None):
        return str(stated)
    found = re.search(_EXPERIMENTAL_TASK, seen.frames) or re.search(_TASK_IN_FRAMES, seen.frames)
    if found := found or re.search(rf"trl(?: |/scripts/)({_TASK})\b", seen.log):
        return found[1].lower()
    return next((task for metric, task in _TASK_BY_METRIC.items() if metric in seen.log), None)


def generates(task: str | None) -> bool:
    """Most of TRL's experimental trainers do, so one that is not known is taken to."""
    return task is not None and task not in _OFFLINE_TASKS


def read_traits(seen: Evidence, trainer: str | None, task: str | None) -> tuple[tuple[str, str], ...]:
    """Those that hold, each with the words for its reason."""
    losses = re.findall(r"\w+", seen.last(rf"loss_type{IS}{_LOSSES}") or "")
    takes_negatives = "infonce" in losses or seen.shows(_IN_BATCH_NEGATIVES)
    is_megatron = trainer in ("megatron", "megatron-swift")
    sources = (
        {name: seen.shows(sign) for name, sign in _SIGNS.items()},
        {name: seen.option(option) for name, option in _OPTIONS.items()},
        loss_rules.traits_of(task, losses, seen.amount),
        {
            "infonce": takes_negatives and seen.option("INFONCE_USE_BATCH") not in (False, 0),
            "router_loss": _has_router_loss(seen, trainer),
            "megatron": is_megatron,
            "mean_of_each_batch": is_megatron and seen.option("calculate_per_token_loss") is False,
        },
        _of_the_optimizer(seen),
        _of_rollouts(seen, trainer, task, losses) if task and generates(task) else {},
    )
    return tuple({name: str(value) for source in sources for name, value in source.items() if value}.items())


def _has_router_loss(seen: Evidence, trainer: str | None) -> bool:
    if seen.shows(_ROUTER_LOSS):
        return True
    if any(map(seen.option, ("moe_aux_loss_coeff", "moe_aux_loss_coef", "output_router_logits"))):
        return True
    if trainer == "trl":  # which takes the coefficient from the model's config
        has_experts = re.search(r"modeling_\w*(?:moe|mixtral|gpt_oss)", seen.frames)
        coefficient = seen.option("router_aux_loss_coef")
        return bool(has_experts if coefficient is None else coefficient)
    # The others pass over the one that is printed with the config, in double quotes.
    return bool(seen._replace(log=seen.log.replace('"router_aux_loss_coef"', "")).option("router_aux_loss_coef"))


def _of_the_optimizer(seen: Evidence) -> dict[str, object]:
    names = "galore" if seen.option("use_galore") else f"{seen.option('optim')} {seen.option('optimizer')}".lower()
    whole = re.search(_WHOLE_WEIGHTS, names)
    other = re.search(r"[48]bit|lion|sgd", names)
    return {
        "needs_whole_weights": whole and whole[0],
        "other_optimizer": other and other[0],
        "steps_in_backward": re.search("lomo|layerwise", names) and "its",
    }


def _of_rollouts(seen: Evidence, trainer: str | None, task: str, losses: list[str]) -> dict[str, object]:
    package = "ms-swift" if trainer in ("ms-swift", "megatron-swift") else "trl"
    loss = next((loss for loss in losses if loss != "None"), None)
    version = seen.last(r"swift\.__version__: (\d[\w.]{0,20})") if package == "ms-swift" else None
    is_unlisted = task not in ("grpo", "rloo") and task.upper()  # their rules hold for one release only
    return {
        "generates": task.upper(),
        "evaluates_samples": True,
        "shared_rollouts": seen.shows(_FSDP) and task.upper(),
        "unknown_rollouts": rollout_rules.unknown_step(package, version, task),
        "unlisted": loss != "bnpo" and (is_unlisted or rollout_rules.unlisted(package, version, task, loss)),
        **rollout_rules.traits_of_options(task, seen.option),
    }
