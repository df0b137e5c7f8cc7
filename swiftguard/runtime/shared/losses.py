"""A loss of data against what the user allows."""

from __future__ import annotations

from .search import DataLoss, Policy


def is_within_budget(loss: DataLoss, policy: Policy) -> bool:
    if policy.max_data_loss == 0 and scales_media(loss):
        return False
    return _share(loss.rows, loss.of) <= policy.max_data_loss and loses_few_tokens(loss, policy)


def loses_few_tokens(loss: DataLoss, policy: Policy) -> bool:
    return policy.max_token_loss is None or _share(loss.tokens, loss.of_tokens) <= policy.max_token_loss


def loses_rows(loss: DataLoss) -> bool:
    return loss.fate is not None or loss.rows != 0


def scales_media(loss: DataLoss) -> bool:
    return loss.images_scaled != 0 or loss.frames != 0


def is_accepted(loss: DataLoss, policy: Policy) -> bool:
    """Whether the options alone allow a training with this loss."""
    return is_within_budget(loss, policy) and not (policy.asks_first and loses_rows(loss))


def accepting_percent(loss: DataLoss) -> int:
    """The `--max-data-loss` that accepts it. Never under the default, so that the same search stays the same run."""
    if loss.rows == 0:
        needed = 0
    elif loss.rows is None or not loss.of:
        needed = 100
    else:
        needed = -(-100 * loss.rows // loss.of)
    return max(needed, round(100 * Policy().max_data_loss))


def _share(lost: int | None, of: int | None) -> float:
    """What cannot be counted may be all."""
    if lost == 0:
        return 0.0
    return lost / of if lost is not None and of else 1.0
