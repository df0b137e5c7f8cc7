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


@pytest.mark.parametrize(
    ("transformers", "line", "words"),
    [
        ("5.19.0", "swift sft", None),
        ("5.19.0", "swift sft --dataloader_drop_last true", "drops other rows"),
        ("5.19.0", "swift sft --dataloader_drop_last false", None),
        ("5.19.0", "swift sft --group_by_length true", "orders the rows"),
        ("5.19.0", f"python {SCRIPT} --train_sampling_strategy group_by_length", "orders the rows"),
        ("5.19.0", "swift sft --label_smoothing_factor 0.1", "label smoothing"),
        ("5.19.0", "swift sft --label_smoothing_factor 0", None),
        ("5.15.0", f"python {SCRIPT} --label_smoothing_factor 0.1", None),
        ("5.14.0", f"python {SCRIPT} --label_smoothing_factor 0.1", "label smoothing"),
        (None, f"python {SCRIPT} --label_smoothing_factor 0.1", "label smoothing"),
        ("5.19.0", "swift rlhf --rlhf_type orpo", "likelihood term"),
        ("5.19.0", "swift rlhf --rlhf_type cpo", "likelihood term"),
        ("5.19.0", "swift rlhf --rlhf_type simpo --cpo_alpha 0", None),
        ("5.19.0", "swift rlhf --rlhf_type dpo --rpo_alpha 1", "likelihood term"),
        ("5.19.0", "swift rlhf --rlhf_type dpo --loss_type sigmoid sft", "likelihood term"),
        ("5.19.0", "swift rlhf --rlhf_type dpo", None),
    ],
)
def test_where_more_accumulation_is_another_training(work, transformers, line, words):
    job = work.read(line, versions={"transformers": transformers} if transformers else {}).job
    assert_reason(job.why_flags_differ, words)
    assert "batch_size" not in job.fixed


GRPO = "swift rlhf --rlhf_type grpo"


@pytest.mark.parametrize(
    ("installed", "line", "words"),
    [
        ("ms-swift 3.12.6", GRPO, None),
        ("ms-swift 3.12.6", f"{GRPO} --loss_type dapo", "dapo loss of ms-swift 3.12.6"),
        ("ms-swift 3.12.6", f"{GRPO} --loss_type cispo", "not known"),
        ("ms-swift 3.11.0", GRPO, "not known"),
        ("ms-swift 4.5.3", f"{GRPO} --loss_type dapo", "not known"),
        ("ms-swift 4.6.0.dev0", f"{GRPO} --loss_type dapo", "not known"),
        ("ms-swift 4.6.0", f"{GRPO} --loss_type dapo", None),
        ("ms-swift 4.6.2", f"{GRPO} --loss_type cispo --use_liger_kernel false --sdar_loss_coef 0.0", None),
        ("ms-swift 4.7.0", GRPO, "not known"),
        ("ms-swift 4.6.0", f"{GRPO} --loss_type real", "not known"),
        ("ms-swift 4.6.0", f"{GRPO} --sdar_loss_coef 0.1", "SDAR"),
        ("ms-swift 4.6.0", f"{GRPO} --chord_sft_dataset d.jsonl", "CHORD"),
        ("ms-swift 4.6.0", f"{GRPO} --use_liger_kernel", "Liger"),
        ("ms-swift 4.6.0", f"{GRPO} --top_entropy_quantile 0", "threshold"),
        ("ms-swift 4.6.0", f"{GRPO} --truncation_strategy delete", "too long"),
        ("ms-swift 4.6.0", "swift rlhf --rlhf_type gkd --lmbda 0", "GKD of ms-swift"),
        ("torch 2.9.0", GRPO, None),
        ("torch 2.9.0", f"{GRPO} --loss_type dapo", "not known"),
        ("trl 1.20.0", "trl grpo", None),
        ("trl 1.20.0", "trl grpo --loss_type luspo", None),
        ("trl 0.29.1", "trl grpo --loss_type luspo", "not known"),
        ("trl 1.20.0", "trl grpo --entropy_coef 0.01", "entropy bonus"),
        ("trl 1.20.0", "trl grpo --model_name_or_path experts", "experts"),
        ("trl 1.20.0", "trl rloo --model_name_or_path experts", "experts"),
        ("trl 1.20.0", "trl grpo --model_name_or_path experts --router_aux_loss_coef 0", None),
        ("trl 0.24.0", "trl rloo", None),
        ("trl 1.20.0", "trl distillation", None),
        ("trl 1.20.0", "python gkd.py --lmbda 0", None),
        ("trl 1.20.0", "python gkd.py", "samples"),
        ("trl 0.24.0", "python gkd.py --lmbda 0", "not known"),
        ("trl 0.24.0", "python online.py", "not known"),
    ],
)
def test_a_trainer_that_generates_changes_its_batch_only_by_a_listed_rule(work, installed, line, words):
    work.write("experts/config.json", {"router_aux_loss_coef": 0.001})
    work.write("gkd.py", "TrlParser(GKDConfig)")
    work.write("online.py", "TrlParser(OnlineDPOConfig)")
    job = work.read(line, versions=dict([installed.split()])).job
    assert_reason(job.fixed.get("batch_size"), words)
    assert "eval_batch_size" in job.fixed


def assert_offered(job, no_zero, no_offload):
    assert_reason(job.fixed.get("zero_stage"), no_zero)
    assert_reason(job.fixed.get("offload"), no_offload)
    assert (bool(job.zero_stages), bool(job.offload_stages)) == (no_zero is None, no_offload is None)


@pytest.mark.parametrize(
    ("flags", "no_zero", "no_offload"),
    [
        ("--optim adamw_torch_fused", None, None),
        ("--optim paged_adamw_32bit", None, None),
        ("--optimizer lorap", None, None),
        ("--optim sgd", None, "replace the sgd"),
        ("--optim adamw_torch_8bit --deepspeed zero2", None, "replace the adamw_torch_8bit"),
        ("--optimizer multimodal --optim lion_8bit", None, "replace the lion_8bit"),
        ("--optim adafactor", "flattens", "flattens"),
        ("--optim adafactor --deepspeed zero2", "flattens", "flattens"),
        ("--optim apollo_adamw", "flattens", "flattens"),
        ("--optimizer muon --optim adamw_torch", "the muon", "the muon"),
        ("--optimizer from_a_plugin", "flattens", "flattens"),
        ("--use_galore true", "the galore", "the galore"),
        ("--use_galore false", None, None),
        ("--optim adafactor --deepspeed zero2_offload", None, None),
        ("--optim adafactor --deepspeed own.json", None, None),
        ("--optim sgd --sft_type full --deepspeed default-zero2", None, None),
    ],
)
def test_zero_and_offload_keep_the_optimizer(work, flags, no_zero, no_offload):
    work.write("own.json", {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}})
    assert_offered(work.job(f"NPROC_PER_NODE=2 swift sft {flags}", gpus=2), no_zero, no_offload)


@pytest.mark.parametrize(
    ("program", "casts"),
    [
        ("-m swift.cli.sft --torch_dtype float32", True),
        ("-m swift.cli.sft --torch_dtype float32 --fp16 false --bf16 true", True),
        ("-m swift.cli.sft --torch_dtype float32 --fp16 false --bf16 false", False),
        ("-m swift.cli.sft --torch_dtype float32 --deepspeed zero0", False),
        ("-m swift.cli.sft --model float32", True),
        ("-m swift.cli.sft --model float32 --torch_dtype bfloat16", False),
        ("-m swift.cli.sft --model bfloat16", False),
        ("-m swift.cli.sft --sft_type full --dtype fp16", True),
        ("-m swift.cli.sft --sft_type lora --dtype fp16", False),
        ("-m swift.cli.sft --sft_type full --dtype fp32", False),
        (f"{SCRIPT} --dtype float32 --bf16", True),
        (f"{SCRIPT} --torch_dtype float32", False),
        (f"{SCRIPT} --torch_dtype bfloat16 --bf16", False),
    ],
)
def test_deepspeed_is_not_added_where_it_would_cast_the_weights(work, program, casts):
    for dtype in ("float32", "bfloat16"):
        work.write(f"{dtype}/config.json", {"torch_dtype": dtype})
    words = "16 bits" if casts else None
    assert_offered(work.job(f"torchrun --nproc_per_node 2 {program}", gpus=2), words, words)


@pytest.mark.parametrize(("dtype", "stages"), [("float32", (1, 2, 3)), ("bfloat16", (0, 1, 2, 3))])
def test_deepspeed_is_not_removed_where_it_casts_the_weights(work, dtype, stages):
    assert work.job(f"NPROC_PER_NODE=2 swift sft --deepspeed zero2 --torch_dtype {dtype}").zero_stages == stages


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("swift sft", None),
        ("swift rlhf --rlhf_type dpo", None),
        ("NPROC_PER_NODE=2 swift sft --deepspeed zero3", None),
        ("swift rlhf --rlhf_type grpo", None),
        ("swift rlhf --rlhf_type grpo --use_vllm true --async_generate true", "async_generate"),
        ("torchrun grpo.py", None),
        ("torchrun --nproc_per_node 2 grpo.py", None),
        ("NPROC_PER_NODE=2 swift rlhf --rlhf_type grpo --fsdp fsdp2", "under FSDP"),
        ("swift rlhf --rlhf_type gkd --lmbda 0", None),
        ("swift rlhf --rlhf_type ppo", "PPO"),
        ("NPROC_PER_NODE=2 megatron sft --context_parallel_size 2", "Megatron"),
        ("swift sft --sft_type lora", "older than 3.0"),
        ("NPROC_PER_NODE=2 swift sft --fsdp fsdp2", None),
        ("""NPROC_PER_NODE=2 swift sft --fsdp full_shard --fsdp_config '{"version": 1}'""", "FSDP 1"),
        ("NPROC_PER_NODE=2 swift sft --sequence_parallel_size 2", "sequence parallelism"),
        ("swift sft --torch_compile true", "compiled"),
        ("swift sft --torch_compile_mode default", "compiled"),
        ("ACCELERATE_DYNAMO_BACKEND=inductor swift sft", "compiled"),
        (f"accelerate launch --config_file INDUCTOR.yaml {SCRIPT}", "compiled"),
        (f"accelerate launch --config_file NO.yaml {SCRIPT}", None),
        (f"python {SCRIPT}", "DataParallel"),
        (f"CUDA_VISIBLE_DEVICES=0 python {SCRIPT}", None),
        ("swift sft --auto_find_batch_size true", "auto_find_batch_size"),
    ],
)
def test_steps_that_are_not_guarded(work, line, words):
    work.write("t.py", "from transformers import HfArgumentParser, TrainingArguments")
    work.write("grpo.py", "TrlParser(GRPOConfig)")
    for backend in ("INDUCTOR", "NO"):
        work.write(f"{backend}.yaml", f"distributed_type: MULTI_GPU\ndynamo_config:\n  dynamo_backend: {backend}")
    assert_reason(work.job(line, gpus=2).why_unguarded, words)


@pytest.mark.parametrize(("transformers", "words"), [("4.45.2", "older than 4.46"), ("4.46.0", None), (None, "has no")])
def test_the_guard_needs_a_recent_trainer(work, transformers, words):
    work.install("3.12.6", transformers=transformers)
    assert_reason(work.job("swift sft").why_unguarded, words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("swift sft --streaming false --optim adafactor", None),
        ("swift sft --deepspeed zero0", "DeepSpeed"),
        (f"accelerate launch --use_deepspeed {SCRIPT}", None),
        ("swift sft --streaming true", "streamed"),
        ("swift sft --resume_from_checkpoint out/checkpoint-4", "resumes"),
        (f"python {SCRIPT} --resume_from_checkpoint True", "resumes"),
        (f"python {SCRIPT} --resume_from_checkpoint False", None),
        (f"python {SCRIPT} --optim adalomo", "backward"),
        (f"python {SCRIPT} --optim galore_adamw_layerwise", "backward"),
        (f"python {SCRIPT} --use_galore --galore_layerwise", "backward"),
        ("swift sft --use_galore true --galore_optim_per_parameter true", "each weight"),
        ("swift sft --use_galore true", None),
    ],
)
def test_rehearsals_that_cannot_be_undone(work, line, words):
    assert_reason(work.job(line).why_throwaway, words)


@pytest.mark.parametrize(
    ("version", "flags", "tower"),
    [
        ("3.4.1", "--model Qwen2-VL", None),
        ("3.5.0", "--model Qwen2-VL", "false"),
        ("4.1.0", "--model Qwen2-VL", "false"),
        ("4.5.2", "--model Qwen2-VL", None),
        ("4.5.3", "--model Qwen2-VL", "false"),
        ("3.12.6", "--model Qwen2-VL --vit_gradient_checkpointing true", "true"),
        ("3.12.6", "--model Qwen2-VL --freeze_vit false", None),
        ("3.12.6", "--model Qwen2-7B", None),
    ],
)
def test_checkpointing_does_not_reach_a_frozen_tower(work, version, flags, tower):
    work.install(version)
    training = work.read(f"swift sft {flags} --gradient_checkpointing false")
    argv = training.render(training.job.settings.with_switch("checkpointing", True), work.side).argv
    values = dict(zip(argv[2::2], argv[3::2], strict=True))
    assert (values["--gradient_checkpointing"], values.get("--vit_gradient_checkpointing")) == ("true", tower)
