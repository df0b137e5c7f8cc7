"""What is allowed where nothing could be measured, and what no comparison of one step can show."""

from __future__ import annotations

import re

from ..shapes import is_stream
from ..shared.protocol import Check
from ..shared.traits import BATCH, EVAL_BATCH, FLAGS, why_not
from ..step.packing import follows_the_width
from ..trainers import rollouts
from ..trainers.authors import package_of, wrote_the_loss
from ..trainers.hf import TrainerAdapter
from ..weights import modules_of
from .packing import why_packing_is_ruled_out
from .savers import ruled_out


def by_rule(adapter: TrainerAdapter, reason: str, training: int = 1) -> Check:
    trainer = adapter.trainer
    weighting = None if wrote_the_loss(trainer) else adapter.known_weighting()
    unknown = "" if weighting else f"it could not be checked, since {reason}"
    may_split = weighting is not None and not adapter.balances_experts()
    reasons = ruled_out(adapter, balances_experts=adapter.balances_experts())
    reasons["packing"] = why_packing_is_ruled_out(adapter, balances_experts=adapter.balances_experts())
    # These log a mean for each micro-batch, and gather it from all ranks.
    logs_means = weighting != "scaled" or package_of(type(trainer).compute_loss) == "trl"
    are_several = trainer.args.world_size > 1
    generates = rollouts.generates(trainer)
    why_stays = why_not(BATCH, rollouts.traits_of(trainer)) if generates else None
    return Check(
        weighting if may_split and not adapter.why_unguarded() else None,
        why_stays is None if generates else may_split and not logs_means,
        inconclusive=why_stays or reason,
        training=training,
        in_lockstep=adapter.is_sharded or (logs_means and are_several),
        savers={name: why or unknown for name, why in reasons.items()},
        moves_buffers=any(getattr(module, "track_running_stats", False) for module in modules_of(trainer)),
        why_evaluation_whole=why_not(EVAL_BATCH, {"evaluates_samples": generates}),
        gathers=logs_means and are_several and weighting is not None,
        has_collectives=adapter.is_sharded or (are_several and weighting is None),
    )


def why_flags_differ(adapter: TrainerAdapter, weighting: str | None, steps: float) -> str | None:
    """What a smaller batch with more accumulation would change, although a full step has the same gradient.

    `steps` are the most that the real run may take.
    """
    trainer = adapter.trainer
    args = trainer.args
    if rollouts.generates(trainer):  # its loader fetches a whole generation, whatever the micro-batch
        return why_not(BATCH, rollouts.traits_of(trainer))
    by_strategy = re.search("length|rebalance", str(getattr(args, "train_sampling_strategy", "")))
    traits = {
        "drops_last": args.dataloader_drop_last,
        "groups_by_length": getattr(args, "group_by_length", False) or by_strategy,
        "unknown_last_step": is_stream(trainer.train_dataset),
        "short_last_step": weighting != "scaled" and adapter.has_a_short_step(steps),
        "neftune": getattr(args, "neftune_noise_alpha", None),
        "dynamic_positions": follows_the_width(trainer),
        "own_loss": wrote_the_loss(trainer),
    }
    return why_not(FLAGS, traits)
