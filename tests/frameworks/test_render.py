import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from swiftguard.core import Command, UserError
from swiftguard.frameworks import TrialRun, read

BATCH = "--per_device_train_batch_size 4 --gradient_accumulation_steps 3 --max_length 4096"
VALUES = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_length": 4096}
DEEPSPEED = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 4, "train_batch_size": 24}
ACCELERATE = {
    "distributed_type": "DEEPSPEED",
    "num_processes": 2,
    "gpu_ids": "2,3",
    "deepspeed_config": {"zero_stage": 2, "gradient_accumulation_steps": 3},
}
COMMANDS = [
    ("2.6.1", "NPROC_PER_NODE=2 swift dpo --model_type qwen2-vl-2b-instruct --batch_size 4"),
    ("2.6.1", "NPROC_PER_NODE=2 swift sft --batch_size 4 --model_type internvl2-8b --deepspeed default-zero2"),
    ("3.0.0", "NPROC_PER_NODE=2 swift sft c.json"),
    ("3.12.6", "env NPROC_PER_NODE=2 MAX_PIXELS=802816 swift sft --config c.yaml --max_length 9"),
    ("4.1.0", "NPROC_PER_NODE=2 swift sft env.yaml"),
    ("4.6.0", "NPROC_PER_NODE=2 swift sft env.yaml --no_gradient_checkpointing --freeze_vit false"),
    ("4.6.0", f"NPROC_PER_NODE=2 IMAGE_MAX_TOKEN_NUM=900 swift pt --model Qwen3-VL {BATCH} --max_pixels 300000"),
    ("4.6.0", f"""swift sft {BATCH} --model_kwargs '{{"max_pixels": 802816}}' --deepspeed '{json.dumps(DEEPSPEED)}'"""),
    ("4.6.0", f"torchrun --nproc_per_node 2 -m swift.cli.sft {BATCH} --model llava-onevision"),
    ("4.6.0", f"deepspeed --include localhost:2,3 t.py {BATCH} --deepspeed ds.json --gradient_checkpointing"),
    ("4.6.0", f"accelerate launch --config_file a.yaml t.py {BATCH} --max_pixels=802816"),
    ("4.6.0", f"accelerate launch --num_processes 2 --use_deepspeed --deepspeed_config_file ds.json t.py {BATCH}"),
    ("4.6.0", f"accelerate launch --num_processes 2 t.py {BATCH}"),
    ("4.6.0", "torchrun --standalone --nproc_per_node 2 t.py c.json"),
    ("4.6.0", f"python -u -m pkg.train {BATCH}"),
]


@pytest.fixture(params=COMMANDS, ids=lambda pair: " ".join(pair)[:60])
def training(request, work):
    version, line = request.param
    work.install(version)
    documents = {"c.json": VALUES, "c.yaml": VALUES, "ds.json": DEEPSPEED, "a.yaml": ACCELERATE}
    for name, content in (documents | {"env.yaml": {"ENV": {"MAX_PIXELS": 802816}, **VALUES}}).items():
        work.write(name, content)
    return work.read(line)


def value_of(command, flag):
    return command.argv[command.argv.index(flag) + 1]


def other_settings(job, rng):
    rows = job.settings.rows_per_step
    settings = job.settings.with_batch(rng.choice([size for size in range(1, rows + 1) if rows % size == 0]))
    choices = {
        "eval_batch_size": [1, 2],
        "max_length": [512, 1000],
        "max_pixels": [200704, 401408],
        "checkpointing": [False, True],
        "vision_checkpointing": [False, True],
        "expandable_segments": [True],
        "zero_stage": job.zero_stages,
    }
    changes = {
        knob: rng.choice(values) for knob, values in choices.items() if knob not in job.fixed and rng.random() < 0.6
    }
    if job.offload_stages and rng.random() < 0.3:
        changes |= {"offload": True, "zero_stage": rng.choice(job.offload_stages)}
    return replace(settings, **changes)


def test_typed_settings_give_the_typed_command(work, training):
    assert training.job.unsearchable is None
    assert training.render(training.job.settings, work.side) is training.job.command


@pytest.mark.slow
def test_a_rendered_command_reads_back_as_its_settings(work, training):
    rng = random.Random(0)
    for _ in range(20):
        settings = other_settings(training.job, rng)
        trial = rng.choice([None, TrialRun(work.root / "trial", 2, evaluate=True)])
        job = work.reread(training.render(settings, work.side, trial=trial))
        assert (job.settings, job.effective_batch) == (settings, training.job.effective_batch)
        assert (job.evaluates, job.unsearchable) == (training.job.evaluates, None)
        assert job.output_dir == (str(trial.output_dir) if trial else training.job.output_dir)
        assert bool(mismatches(job)) <= bool(mismatches(training.job))


def mismatches(job):
    return [warning for warning in job.warnings if "DeepSpeed config sets" in warning]


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_a_target_owns_devices_and_ranks(work, training, gpus):
    command = training.retarget(gpus=gpus, port=4321, effective_batch=24, side_dir=work.side)
    job = work.reread(command, gpus)
    assert (job.world_size, job.effective_batch, job.unsearchable) == (max(gpus, 1), 24, None)
    assert "CUDA_VISIBLE_DEVICES" not in job.env
    assert not mismatches(job)
    assert job.settings.zero_stage == (training.job.settings.zero_stage if gpus else 0)
    assert gpus < 2 or "4321" in (*command.argv, *command.env.values())


def test_an_exported_config_means_the_same(work, training):
    if training.job.framework != "ms-swift":
        with pytest.raises(UserError, match="a script has no config format"):
            training.as_config()
        return
    config = training.as_config()
    path = work.write("exported" + config.suffix, config.text)
    job = work.reread(Command(config.argv(path), config.env, str(work.root)))
    assert (job.settings, job.world_size, job.task) == (
        training.job.settings,
        training.job.world_size,
        training.job.task,
    )
    assert job.unsearchable is None


def test_exported_values_have_the_types_that_each_version_needs(work):
    line = "swift sft --dataset 7 --learning_rate 1e-4 --run_name 12 --save_strategy no --bf16 true --packing"
    old, new = (work.read(line, versions={"ms-swift": version}).as_config() for version in ("3.0.0", "4.6.0"))
    shared = {"dataset": ["7"], "run_name": "12", "save_strategy": "no", "bf16": True, "packing": True}
    assert json.loads(old.text) == shared | {"learning_rate": 1e-4}
    assert yaml.safe_load(new.text) == shared | {"learning_rate": "1e-4"}


def test_ranks_must_divide_the_effective_batch(work):
    with pytest.raises(UserError, match="multiple of 3"):
        work.read("swift sft").retarget(gpus=3, port=1, effective_batch=None, side_dir=work.side)


@pytest.mark.parametrize("line", ["swift sft --sequence_parallel_size 2", "megatron sft --context_parallel_size 2"])
def test_ranks_that_share_a_row_count_as_one(work, line):
    training = work.read(f"NPROC_PER_NODE=4 {line}")
    job = work.reread(training.retarget(gpus=2, port=1, side_dir=work.side), 2)
    assert (training.job.data_parallel, job.data_parallel) == (2, 1)
    assert job.effective_batch == training.job.effective_batch
    with pytest.raises(UserError, match="2 does not divide the target's 3"):
        training.retarget(gpus=3, port=1, side_dir=work.side)


def test_values_are_edited_in_the_users_spelling(work):
    training = work.read("python t.py --per-device-train-batch-size=8 --gradient_checkpointing False --seed -1")
    command = training.render(replace(training.job.settings.with_batch(2), checkpointing=True), work.side)
    expected = "--per-device-train-batch-size=2 --gradient_checkpointing True --seed -1 --gradient_accumulation_steps 4"
    expected += ' --gradient_checkpointing_kwargs {"use_reentrant": false}'
    assert (" ".join(command.argv[2:]), command.env) == (expected, {})


def test_a_variable_is_edited_in_its_wrapper_and_keeps_other_options(work):
    training = work.read("env PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64 swift sft")
    command = training.render(replace(training.job.settings, expandable_segments=True), work.side)
    options = "max_split_size_mb:64,expandable_segments:True"
    assert (command.argv[1], command.env) == (f"PYTORCH_CUDA_ALLOC_CONF={options}", {"PYTORCH_ALLOC_CONF": options})


def test_a_larger_video_cap_follows(work):
    for typed, expected in ((999999, "401408"), (200704, "200704")):
        training = work.read(f"VIDEO_MAX_PIXELS={typed} swift sft --model Qwen2-VL")
        command = training.render(replace(training.job.settings, max_pixels=401408), work.side)
        assert command.env == {"MAX_PIXELS": "401408", "VIDEO_MAX_PIXELS": expected}


def test_old_presets_with_their_own_optimizer_are_not_introduced(work):
    training = work.read("NPROC_PER_NODE=2 swift sft --sft_type full")
    command = training.render(replace(training.job.settings, zero_stage=2), work.side)
    assert not json.loads(command.files[value_of(command, "--deepspeed")]).keys() & {"optimizer", "scheduler"}
    assert not work.side.exists()


def test_grpo_keeps_its_generation_batch(work):
    training = work.read(f"swift rlhf --rlhf_type grpo {BATCH} --steps_per_generation 2")
    assert value_of(training.render(training.job.settings.with_batch(1), work.side), "--steps_per_generation") == "8"
    assert value_of(training.render(training.job.settings.with_batch(3), work.side), "--generation_batch_size") == "8"


def test_a_trial_leaves_no_trace(work):
    training = work.read(
        "swift sft --output_dir mine --logging_dir mine/tb --report_to wandb swanlab --push_to_hub --max_steps 1"
        " --resume_from_checkpoint mine/checkpoint-4 --load_best_model_at_end true --split_dataset_ratio 0.1"
    )
    command = training.render(training.job.settings, work.side, trial=TrialRun(Path("/trial"), 2, evaluate=True))
    expected = {"report_to": "none", "push_to_hub": "false", "save_strategy": "no", "max_steps": "1"}
    expected |= {"eval_strategy": "steps", "eval_steps": "1", "gradient_accumulation_steps": "16"}
    expected |= {"metric_for_best_model": "loss"}
    assert {name: value_of(command, f"--{name}") for name in expected} == expected
    assert not [word for word in command.argv if "mine" in word or word in ("swanlab", "--load_best_model_at_end")]
    assert command.env["WANDB_MODE"] == "disabled"


def test_a_model_that_only_the_checkpoint_names_is_not_rehearsed(work):
    assert "checkpoint" in work.read("swift sft --resume_from_checkpoint old").job.unrehearsable
    assert "checkpoint" not in (work.read("swift sft --model m --resume_from_checkpoint old").job.unrehearsable or "")


def test_resuming_restores_the_whole_state(work):
    training = work.read("swift sft --resume_from_checkpoint old --resume_only_model true --ignore_data_skip true")
    command = training.render(training.job.settings, work.side, resume=Path("/new"))
    assert command.argv[2:] == ("--resume_from_checkpoint", "/new", "--gradient_accumulation_steps", "16")


def test_a_script_that_sets_its_arguments_in_code_gets_no_flags(work):
    work.write("t.py", "SFTConfig(output_dir='x')")
    training = work.read("python t.py")
    command = training.render(training.job.settings.with_batch(1), work.side, trial=TrialRun(Path("/t"), 2, False))
    assert command.argv == ("python", "t.py")


@pytest.mark.slow
def test_mangled_commands_are_read_and_rendered_without_a_crash(work, training):
    rng = random.Random(1)
    junk = [
        "",
        "-",
        "--",
        "-1",
        "0",
        "=",
        "{",
        "[]",
        "@",
        ":",
        "²",
        "1e9",
        "None",
        "\udcff",
        "--config",
        "-m",
        "--fsdp",
    ]
    typed = training.job.command
    for _ in range(60):
        argv = list(typed.argv)
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(argv) + 1)
            argv[index : index + rng.randint(0, 1)] = rng.choice([[], [rng.choice(junk)]])
        mangled = read(replace(typed, argv=tuple(argv)), work.environ, 2)
        if mangled and not mangled.job.unsearchable:
            trial = TrialRun(Path("/trial"), 2, evaluate=True)
            assert mangled.render(other_settings(mangled.job, rng), work.side, trial=trial).argv[0] == argv[0]


def test_a_process_group_that_is_added_for_zero_has_no_fixed_port(work):
    work.install("4.6.0")
    training = work.read("swift sft --model m")
    sharded = training.render(replace(training.job.settings, zero_stage=3), work.side)
    assert sharded.env == {"NPROC_PER_NODE": "1", "PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    placed = read(sharded, work.environ, None).retarget(gpus=2, port=29400, side_dir=work.side)
    assert placed.env == {"NPROC_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29400"}


@pytest.mark.parametrize(
    ("flags", "is_kept"),
    [
        ("--model m --resume_from_checkpoint old", False),
        ("--model m --resume_from_checkpoint old --resume_only_model true", True),
        ("--model m --resume_from_checkpoint old --ignore_data_skip true", True),
        ("--model m --resume_from_checkpoint true", True),
        ("--resume_from_checkpoint old", True),
    ],
)
def test_a_recipe_keeps_a_checkpoint_only_where_the_training_begins_with_it(work, flags, is_kept):
    training = work.read(f"swift sft {flags}")
    assert ("--resume_from_checkpoint" in training.render(training.job.settings, work.side, anew=True).argv) == is_kept
