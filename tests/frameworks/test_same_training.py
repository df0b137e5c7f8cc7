"""The rules that keep a training the same where no comparison of gradients could show a difference."""

import pytest

SCRIPT = "t.py --per_device_train_batch_size 2"


def assert_reason(reason, words):
    """`words` are part of the reason; None if there should be none."""
    assert reason is None if words is None else words in (reason or "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("swift sft --task_type embedding --loss_type online_contrastive", "hard pairs"),
        ("swift sft --task_type embedding --loss_type contrastive", None),
        ("INFONCE_USE_BATCH=false swift sft --task_type embedding --loss_type infonce", None),
        ("swift rlhf --loss_type sigmoid aot", "sorts the rewards"),
        ("swift rlhf --loss_type aot_unpaired", "sorts the rewards"),
        ("swift rlhf --loss_type bco_pair", "reward baseline"),
        ("swift rlhf --loss_type sigmoid", None),
        ("swift rlhf --rlhf_type grpo --top_entropy_quantile 0.2", "threshold"),
        ("swift rlhf --rlhf_type grpo --top_entropy_quantile 1.0", None),
        ("swift sft --router_aux_loss_coef 1e-3", "experts"),
        (f"python {SCRIPT} --moe_aux_loss_coef 0.01", "experts"),
        ("swift sft --router_aux_loss_coef 0", None),
    ],
)
def test_a_loss_that_ties_rows_together_fixes_the_batch(work, line, words):
    job = work.job(line)
    assert_reason(job.fixed.get("batch_size"), words)
    assert_reason(job.fixed.get("grad_accum"), words)
    assert job.why_flags_differ is None
