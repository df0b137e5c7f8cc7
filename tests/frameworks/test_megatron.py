"""Megatron-SWIFT's flags, and vLLM's: what is read, what is written, and what must stay."""

from dataclasses import replace
from pathlib import Path

import pytest

from swiftguard.core import Policy
from swiftguard.frameworks import TrialRun
from swiftguard.frameworks.command.flags import Flags
from swiftguard.report.explanation import as_text, explain

SFT = "NPROC_PER_NODE=8 megatron sft --micro_batch_size 2"
RLHF = "NPROC_PER_NODE=8 megatron rlhf --micro_batch_size 2 --rlhf_type"
GRPO = "swift rlhf --rlhf_type grpo --use_vllm true"


def written(work, training, settings=None, **options):
    """The flags that differ from the typed ones. None: it was removed."""
    commands = (training.job.command, training.render(settings or training.job.settings, work.side, **options))
    old, new = ({f.name: " ".join(f.values) for f in Flags.parse(command.argv).items} for command in commands)
    return {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}


def test_explain_names_it_and_keeps_the_released_values(work):
    found = explain(work.job(SFT), Policy())
    assert (found["framework"], found["task"], found["checkpointing"]) == ("ms-swift", "sft", True)
    assert as_text(found).startswith("Megatron-SWIFT sft\n")
    steps = [step.split()[0].rstrip(":,") for step in found["would_try"] if "segments" not in step]
    assert steps == ["batch", "recompute", *["tensor_parallel"] * 3, "the", "max_length"]


def test_other_commands_do_not_hear_of_its_knobs(work):
    assert not any(knob in str(explain(work.job("swift sft"), Policy())) for knob in ("recompute", "vllm", "tensor"))


def test_the_global_batch_and_the_generation_batch_stay(work):
    training = work.read(f"{RLHF} grpo --global_batch_size 64 --steps_per_generation 4 --vllm_mode colocate")
    settings = training.job.settings.with_batch(1).with_tensor_parallel(4)
    assert written(work, training, settings) == {
        "micro_batch_size": "1",
        "tensor_model_parallel_size": "4",
        "sequence_parallel": "true",
    }
    again = work.reread(training.render(settings, work.side))
    assert (again.settings, again.effective_batch, training.job.batch_divides) == (settings, 64, 4)


def test_a_nights_effective_batch_becomes_the_global_batch(work):
    command = work.read(SFT).retarget(gpus=2, port=1, effective_batch=64, side_dir=work.side)
    assert work.reread(command, 2).effective_batch == 64


def test_a_part_of_recompute_or_offload_is_made_whole(work):
    partial = "--recompute_granularity full --recompute_method block --recompute_num_layers 4"
    training = work.read(f"{SFT} {partial} --optimizer_cpu_offload true --optimizer_offload_fraction 0.5")
    assert written(work, training, replace(training.job.settings, recompute="full", offload=True)) == {
        "recompute_method": "uniform",
        "recompute_num_layers": "1",
        "optimizer_offload_fraction": None,
        "use_precision_aware_optimizer": "true",
    }


@pytest.mark.parametrize(
    ("flags", "heads", "sizes"),
    [("", {}, (2, 4, 8)), ("", {"num_key_value_heads": 4}, (2, 4)),
     ("", {"text_config": {"num_attention_heads": 7}}, ()),
     ("--tensor_model_parallel_size 2 --pipeline_model_parallel_size 2", {}, (4,)),
     ("--group_by_length true", {}, ()), ("--use_megatron_fsdp true", {}, ())],
)  # fmt: skip
def test_the_tensor_parallel_sizes(work, flags, heads, sizes):
    work.write("m/config.json", heads)
    job = work.job(f"{SFT} --model m {flags}")
    assert (job.tensor_parallel_sizes, "tensor_parallel" in job.fixed) == (sizes, not sizes)


@pytest.mark.parametrize(
    ("line", "is_fixed"),
    [(SFT, False), (f"{SFT} --packing true", False), (f"{SFT} --task_type seq_cls", False), (f"{RLHF} dpo", False),
     (f"{RLHF} grpo", False), (f"{SFT} --calculate_per_token_loss false", True), (f"{SFT} --task_type embedding", True),
     (f"{SFT} --moe_aux_loss_coeff 1e-3", True), (f"{SFT} --moe_z_loss_coeff 1e-3", True), (f"{RLHF} gkd", True),
     (f"{SFT} --moe_expert_capacity_factor 2", True), (f"{RLHF} dpo --packing true", True), (f"{RLHF} kto", True),
     (f"{RLHF} grpo --loss_type dapo", True), (f"{RLHF} grpo --loss_type of_a_plugin", True),
     (f"{RLHF} grpo --top_entropy_quantile 0.2", True), (f"{SFT} --num_train_epochs 1", False),
     (f"{SFT} --num_train_epochs 3", True), (f"{SFT} --max_epochs 2", True), (f"{SFT} --train_iters 900", False),
     (f"{SFT} --dataset_shuffle false", True), (f"{SFT} --streaming true --num_train_epochs 3", False)],
)  # fmt: skip
def test_no_step_is_divided_otherwise_where_that_shapes_the_gradient(work, line, is_fixed):
    fixed = work.job(line).fixed
    assert ("batch_size" in fixed, "tensor_parallel" in fixed) == (is_fixed, is_fixed)


@pytest.mark.parametrize(("version", "is_mended"), [("4.5.3", False), ("4.6.0.dev0", False), ("4.6.0", True)])
def test_what_a_later_release_has_mended(work, version, is_mended):
    gkd, dapo = (
        work.read(f"{RLHF} {kind}", versions={"ms-swift": version}).job for kind in ("gkd", "grpo --loss_type dapo")
    )
    assert {"batch_size" not in gkd.fixed, "batch_size" not in dapo.fixed, not dapo.why_not_resumed} == {is_mended}


def test_a_trial_of_a_resumed_run_takes_steps_and_reaches_no_tracker(work):
    work.write("ck/latest_checkpointed_iteration.txt", "500")
    training = work.read(f"{SFT} --mcore_model ck --finetune false --num_train_epochs 2 --report_to wandb")
    assert training.job.resume_from == str(work.root / "ck")
    assert written(work, training, trial=TrialRun(Path("/trial"), 3, evaluate=True)) == {
        "finetune": "true",
        "num_train_epochs": None,
        "report_to": None,
        "output_dir": "/trial",
        "train_iters": "6",
        "logging_steps": "1",
        "save_steps": "7",
        "eval_steps": "3",
        "check_model": "false",
    }


def test_a_trial_beside_a_rollout_server_ends_by_itself(work):
    training = work.read(f"{RLHF} grpo --vllm_mode server --vllm_server_host rollout")
    assert written(work, training, trial=TrialRun(Path("/trial"), 3, evaluate=False))["train_iters"] == "3"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{SFT} --no_load_optim true", {"mcore_model": "/ck", "no_load_optim": None}),
        (f"{SFT} --tuner_type lora --no_save_rng true", {"mcore_adapter": "/ck", "no_load_rng": "true"}),
        (f"{SFT} --train_type lora --load base", {"adapter_load": "/ck"}),
        (f"{RLHF} dpo --load base", {"load": "/ck", "ref_load": "base"}),
    ],
)
def test_resuming(work, line, expected):
    training = work.read(line)
    assert not training.job.why_not_resumed
    assert written(work, training, resume=Path("/ck")) == {"finetune": "false", **expected}


@pytest.mark.parametrize("line", [f"{SFT} --streaming true", f"{RLHF} grpo", f"{RLHF} dpo --model m --max_epochs 1"])
def test_what_would_go_on_as_another_training_is_not_resumed(work, line):
    assert work.job(line).why_not_resumed


@pytest.mark.parametrize(
    ("version", "line", "is_searched"),
    [("3.12.6", SFT, True), ("3.11.0", SFT, False), ("4.6.0", f"{SFT} --global_batch_size 24", False),
     ("3.12.6", f"""{SFT} --megatron_extra_kwargs '{{"save": "mine"}}'""", False),
     ("3.10.0", f"{GRPO} --vllm_mode server --train_type full", True),
     ("3.9.0", f"{GRPO} --vllm_server_host rollout --train_type full", False)],
)  # fmt: skip
def test_what_is_searched(work, version, line, is_searched):
    work.install(version)
    work.write("env/bin/megatron", "#!/bin/sh\n").chmod(0o755)
    assert (work.job(line).unsearchable is None) == is_searched


@pytest.mark.parametrize(
    ("version", "flags", "runs_once"),
    [
        ("3.10.0", "", True),
        ("4.1.3", "", True),
        ("4.1.3", "--tuner_type full", False),
        ("4.2.0", "", False),
        (None, "", True),
    ],
)
def test_no_second_launch_meets_a_server_that_may_keep_the_first_ones_adapter(work, version, flags, runs_once):
    work.install(version)
    assert ("adapter" in (work.job(f"{GRPO} --vllm_mode server {flags}").unsearchable or "")) == runs_once


@pytest.mark.parametrize(
    ("line", "knob", "flag", "value"),
    [
        (f"{GRPO} --vllm_mode server", "sync_in_parts", "move_model_batches", "16"),
        (f"{GRPO} --vllm_mode colocate --move_model_batches 2", "sync_in_parts", "move_model_batches", "16"),
        ("swift rlhf --rlhf_type gkd --teacher_model t", "teacher_offload", "offload_teacher_model", "true"),
    ],
)
def test_the_knobs_of_rollouts_are_ms_swifts_own_flags(work, line, knob, flag, value):
    training = work.read(line)
    wanted = training.job.settings.switched_on(knob)
    assert getattr(training.job.settings, knob) == "off"
    assert written(work, training, wanted)[flag] == value
    assert work.reread(training.render(wanted, work.side)).settings == wanted


def test_grpo_without_vllm_has_neither_of_those_knobs(work):
    settings = work.job("swift rlhf --rlhf_type grpo").settings
    assert (settings.sync_in_parts, settings.teacher_offload) == (None, None)


@pytest.mark.parametrize(
    ("line", "share", "sleep"),
    [(f"{GRPO} --vllm_mode colocate", 0.9, "off"), (f"{GRPO} --vllm_mode server", None, None),
     (f"{RLHF} gkd --vllm_mode colocate --sleep_level 2 --vllm_gpu_memory_utilization 0.4", 0.4, "vllm-only"),
     ("python grpo.py --use_vllm --vllm_mode colocate", 0.3, "off"), ("swift rlhf --rlhf_type grpo", None, None)],
)  # fmt: skip
def test_vllms_knobs_exist_only_where_it_shares_the_device(work, line, share, sleep):
    work.write("grpo.py", "TrlParser(GRPOConfig)")
    training = work.read(line)
    settings = training.job.settings
    assert (settings.vllm_memory, settings.vllm_sleep) == (share, sleep)
    if share:
        assert "expandable_segments" in training.job.fixed
        wanted = replace(settings, vllm_memory=0.25, vllm_sleep="on")
        assert work.reread(training.render(wanted, work.side)).settings == wanted
        assert written(work, training, wanted).get("sleep_level") == ("1" if share == 0.9 else None)
