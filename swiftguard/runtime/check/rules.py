"""What is allowed where nothing could be measured, and what no comparison of one step can show."""

from __future__ import annotations

import re

from ..shapes import is_stream
from ..shared.protocol import Check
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
    why_stays = rollouts.why_batch_stays(trainer) if generates else None
    return Check(
        weighting if may_split and not adapter.why_unguarded() else None,
        why_stays is None if generates else may_split and not logs_means,
        inconclusive=why_stays or reason,
        training=training,
        in_lockstep=adapter.is_sharded or (logs_means and are_several),
        savers={name: why or unknown for name, why in reasons.items()},
        moves_buffers=any(getattr(module, "track_running_stats", False) for module in modules_of(trainer)),
        why_evaluation_whole="it generates in its evaluation" if generates else None,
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
        return None
    by_strategy = re.search("length|rebalance", str(getattr(args, "train_sampling_strategy", "")))
    reasons = {
        "dataloader_drop_last would drop other rows": args.dataloader_drop_last,
        "group_by_length would put the rows in another order": getattr(args, "group_by_length", False) or by_strategy,
        "a stream's last rows would fall into other steps": is_stream(trainer.train_dataset),
        "the rows of an epoch's short last step would weigh otherwise": (
            weighting != "scaled" and adapter.has_a_short_step(steps)
        ),
        "NEFTune's noise follows the length of the batch": getattr(args, "neftune_noise_alpha", None),
        "the model's positions follow the length of the batch": follows_the_width(trainer),
        "a loss of the script's own may change at any step, and nothing would check it": wrote_the_loss(trainer),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
