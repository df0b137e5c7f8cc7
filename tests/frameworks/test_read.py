import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from swiftguard.core import Command, UserError
from swiftguard.frameworks import is_shell_script, read

CASES = Path(__file__).parents[1] / "cases/scripts"
EXPECTED = json.loads((CASES / "expected.json").read_text())
SCRIPT = "t.py --per_device_train_batch_size 2"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
with open(os.environ["RECORD"], "w") as file:
    json.dump([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)], file)
"""


@pytest.mark.parametrize("case", EXPECTED)
def test_the_command_that_a_real_script_builds(work, case):
    folder = shutil.copytree(CASES / case, work.root / "case")
    script = (folder / "train.sh").read_text(encoding="utf-8-sig")
    for program in ("swift", "torchrun", "accelerate", "deepspeed", "python", "axolotl", "llamafactory-cli"):
        work.write(f"bin/{program}", RECORDER).chmod(0o755)
    record = work.root / "record.json"
    environ = {"PATH": f"{work.root}/bin:{os.defpath}", "RECORD": str(record)}
    subprocess.run(["bash", "-c", script + "\n\nwait"], cwd=folder, env=environ, check=True, capture_output=True)
    argv, variables = json.loads(record.read_text())

    job = read(Command(tuple(argv), {}, str(folder)), variables, 0).job

    found = vars(job.settings) | vars(job) | {"effective_batch": job.effective_batch, "trainer": job.trainer}
    assert {key: found[key] for key in EXPECTED[case]} == EXPECTED[case]


@pytest.mark.parametrize(
    "line",
    ["ls -l", "swift infer --model m", "swift", "python", "python -c pass", "python -m pip list", "torchrun", "env",
     "accelerate config", "uv sync", "swift sft --help", "python plot.py --output_dir x", "timeout", "python -m"],
)  # fmt: skip
def test_other_commands_are_not_training(work, line):
    assert work.read(line) is None


@pytest.mark.parametrize(
    ("version", "flags", "expected"),
    [
        ("2.6.1", "sft --batch_size 3", (3, 6, 3, 2048)),
        ("2.6.1", "dpo --per_device_train_batch_size 2 --batch_size 8 --max_length -1", (2, 8, 2, None)),
        ("3.2.1", "sft --per_device_train_batch_size 2", (2, 1, 1, None)),
        ("3.12.6", "sft --per-device-train-batch-size=2 --max_len 9", (2, 8, 1, 9)),
        ("3.6.0", "rlhf --rlhf_type grpo", (1, 16, 1, None)),
        ("4.6.0", "rlhf --rlhf_type grpo", (1, 1, 1, None)),
    ],
)
def test_defaults_are_those_of_the_installed_version(work, version, flags, expected):
    work.install(version)
    job = work.job(f"swift {flags}")
    settings = job.settings
    assert (settings.batch_size, settings.grad_accum, settings.eval_batch_size, settings.max_length) == expected
    assert job.versions["ms-swift"] == version


@pytest.mark.parametrize(
    ("version", "line", "batch_size"),
    [("3.12.6", "--config c.yaml", 2), ("4.6.0", "c.yaml", 4), ("3.12.6", "c.json", 2), ("4.6.0", "c.json", 4)],
)
def test_precedence_of_config_files(work, version, line, batch_size):
    work.install(version)
    for name in ("c.yaml", "c.json"):
        work.write(name, {"per_device_train_batch_size": 2})
    job = work.job(f"swift sft {line} --per_device_train_batch_size 4")
    assert job.settings.batch_size == batch_size
    assert bool(job.warnings) == (batch_size == 2)


@pytest.mark.parametrize(("version", "ranks", "pixels"), [("4.1.0", 1, 401408), ("4.6.0", 2, 802816)])
def test_env_block(work, version, ranks, pixels):
    work.install(version)
    work.write("c.yaml", "ENV: {NPROC_PER_NODE: 2, MAX_PIXELS: 401408, HF_TOKEN: secret}")
    job = work.job("MAX_PIXELS=802816 swift sft c.yaml")
    assert (job.world_size, job.settings.max_pixels) == (ranks, pixels)
    assert "HF_TOKEN" not in job.env


@pytest.mark.parametrize(
    ("line", "ranks", "devices"),
    [
        ("torchrun --standalone --nproc-per-node=gpu", 8, None),
        ("python -u -m torch.distributed.launch --use_env --nproc_per_node 3", 3, None),
        ("nohup env -u X CUDA_VISIBLE_DEVICES=1,2 timeout -s KILL 1h nice -n 5 deepspeed", 2, "1,2"),
        ("CUDA_VISIBLE_DEVICES=4,5,6 deepspeed --num_gpus=2", 2, "0,1"),
        ("deepspeed --exclude localhost:0,1,2,3,4", 3, "5,6,7"),
        ("uv run --with trl accelerate launch --multi_gpu --gpu_ids 2,3 --num_processes 2", 2, "2,3"),
        ("conda run -n train --no-capture-output accelerate launch", 8, None),
        ("stdbuf -oL uv run", 1, None),
    ],
)
def test_launchers(work, line, ranks, devices):
    job = work.job(f"{line} {SCRIPT}", gpus=8)
    assert (job.framework, job.world_size, job.env.get("CUDA_VISIBLE_DEVICES")) == ("hf-trainer", ranks, devices)


def test_accelerate_reads_its_default_config(work):
    work.write(".cache/huggingface/accelerate/default_config.yaml", "{distributed_type: FSDP, num_processes: 3}")
    job = work.job(f"accelerate launch {SCRIPT}")
    assert (job.world_size, job.fixed["zero_stage"]) == (3, "the run uses FSDP")


@pytest.mark.parametrize(
    ("wrapper", "prefix"), [("uv run", ".venv"), ("conda run -n old", ".conda/envs/old"), ("mamba run -p ./p", "p")]
)
def test_a_wrapper_selects_the_environment(work, wrapper, prefix):
    work.install("4.6.0")
    work.install("2.6.1", prefix=prefix)
    assert work.job(f"{wrapper} swift sft").versions["ms-swift"] == "2.6.1"


def test_the_interpreter_is_asked_and_pythonpath_comes_first(work):
    work.write("env/bin/swift", f"#!{sys.executable}\n").chmod(0o755)
    work.write("checkout/ms_swift.egg-info/PKG-INFO", "Name: ms-swift\nVersion: 3.9.0.dev0\n")
    versions = work.job("PYTHONPATH=checkout swift sft").versions
    assert (versions["python"], versions["ms-swift"]) == (sys.version.split()[0], "3.9.0.dev0")


def test_a_half_installed_package_is_passed_over(work):
    work.install("4.6.0")
    site = work.root / "env/lib/python3.11/site-packages"
    (site / "trl-0.23.0.dist-info").mkdir()
    (site / "deepspeed-0.17.6.dist-info/METADATA").write_bytes(b"\xff")
    assert work.job("swift sft").versions.keys() == {"python", "ms-swift", "transformers"}


def test_a_script_named_python_is_not_run(work):
    work.write("env/bin/python", f"#!/bin/sh\n: > {work.root}/ran\n").chmod(0o755)
    assert work.job(f"python {SCRIPT}").versions == {}
    assert not (work.root / "ran").exists()


def test_stored_versions_replace_detection(work):
    work.install("4.6.0")
    assert work.read("swift sft", versions={"ms-swift": "2.6.1"}).job.settings.max_length == 2048


@pytest.mark.parametrize(
    ("line", "control", "cap"),
    [
        ("swift sft --model Qwen/Qwen2.5-VL-7B-Instruct", "MAX_PIXELS", None),
        ("IMAGE_MAX_TOKEN_NUM=100 swift sft --model Qwen3-VL-4B", "IMAGE_MAX_TOKEN_NUM", 102400),
        ("MAX_PIXELS=999999 IMAGE_MAX_TOKEN_NUM=100 swift sft --model Qwen2-VL", "MAX_PIXELS", 78400),
        ("""MAX_PIXELS=9 swift sft --model m --model_kwargs '{"max_pixels": 500}'""", "MAX_PIXELS", 500),
        ("MAX_PIXELS=9 MAX_NUM=2 swift sft --model InternVL3-8B", "MAX_NUM", 2 * 448 * 448),
        ("swift sft --model llava-onevision", "--max_pixels", None),
        ("swift sft --model google/gemma-3-12b-it", None, None),
        ("swift sft --model Qwen/Qwen3-8B", None, None),
    ],
)
def test_pixel_controls(work, line, control, cap):
    job = work.job(line)
    assert (job.pixel_control and job.pixel_control.name, job.settings.max_pixels) == (control, cap)
    assert ("max_pixels" in job.fixed) == (control is None)


@pytest.mark.parametrize(
    ("line", "stages", "offload"),
    [
        ("NPROC_PER_NODE=2 swift sft", (0, 1, 2, 3), (2, 3)),
        ("CUDA_VISIBLE_DEVICES=0 swift sft --quant_bits 4", (), (2,)),
        ("NPROC_PER_NODE=2 swift sft --model Qwen-AWQ", (0, 1, 2), (2,)),
        ("NPROC_PER_NODE=2 DS_ACCELERATOR=cpu swift sft", (0, 1, 2, 3), ()),
        ("NPROC_PER_NODE=2 swift sft --fsdp fsdp2", (), ()),
        ("swift sft", (), ()),
    ],
)
def test_zero_is_offered_where_it_can_work(work, line, stages, offload):
    job = work.job(line, gpus=2)
    assert (job.zero_stages, job.offload_stages) == (stages, offload)
    assert ("zero_stage" in job.fixed, "offload" in job.fixed) == (not stages, not offload)


def test_zero_needs_deepspeed(work):
    work.install("4.6.0", deepspeed=None)
    assert work.job("NPROC_PER_NODE=2 swift sft").fixed["zero_stage"] == "DeepSpeed is not installed"


@pytest.mark.parametrize(
    ("flags", "fixed"),
    [
        ("sft --task_type embedding --loss_type infonce", True),
        ("rlhf --rlhf_type kto", True),
        ("rlhf --rlhf_type grpo --loss_type bnpo", True),
        ("rlhf --rlhf_type orpo", False),
    ],
)
def test_the_batch_is_fixed_where_it_shapes_the_objective(work, flags, fixed):
    assert ("batch_size" in work.job(f"swift {flags}").fixed) == fixed


def test_an_early_grpo_keeps_its_batches(work):
    work.install("3.3.0")
    job = work.job("NPROC_PER_NODE=2 swift rlhf --rlhf_type grpo --num_generations 8 --use_vllm true")
    assert {"batch_size", "eval_batch_size"} <= job.fixed.keys()
    assert job.unrehearsable
    assert "expandable_segments" in job.fixed


@pytest.mark.parametrize(
    "line",
    ["NNODES=1:2 swift sft", "megatron sft --use_ray true", "swift sft --use_ray true", "swift rlhf --rlhf_type ppo",
     "python train.py --per_device_train_batch_size 2 --use_vllm --vllm_mode server", "NPROC_PER_NODE= swift sft",
     "swift sft --per_device_train_batch_size abc", "swift sft --gradient_accumulation_steps 0",
     "swift sft --gradient_checkpointing maybe", "swift sft --deepspeed absent.json", "swift sft absent.yaml"],
)  # fmt: skip
def test_what_runs_once_as_typed(work, line):
    assert work.job(line).unsearchable


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("MAX_PIXEL=5 swift sft", ["MAX_PIXEL ", "MAX_PIXELS"]),
        (f"CUDA_VISIBLE_DEVICE=0 python {SCRIPT}", ["CUDA_VISIBLE_DEVICE ", "CUDA_VISIBLE_DEVICES"]),
        ("CUDA_VISIBLE_DEVICES=0,1 swift sft", ["NPROC_PER_NODE=2"]),
        ("swift sft --train_type lora", ["--train_type", "--tuner_type"]),
        ("MAX_PIXELS=9 IMAGE_MAX_TOKEN_NUM=9 swift sft", ["MAX_PIXELS has no effect"]),
        ("swift sft --auto_find_batch_size true", ["effective batch"]),
    ],
)
def test_warnings(work, line, words):
    work.install("4.6.0")
    (warning,) = work.job(line).warnings
    assert all(word in warning for word in words)


def test_an_ordinary_environment_raises_no_warning(work):
    names = "NVIDIA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES MASTER_ADDR SLURM_NNODES CUDA_HOME MAX_JOBS PYTORCH_ALLOC_CONF"
    work.environ |= dict.fromkeys(names.split(), "1")
    assert work.job("swift sft --model m").warnings == ()


def test_a_broken_config_is_named_with_its_line(work):
    work.write("ds.json", '{\n"a": 1,\n}')
    with pytest.raises(UserError, match=r"ds\.json, line \d"):
        work.read("swift sft --deepspeed ds.json")


def test_local_inputs_and_model(work):
    work.write("m/config.json", {"model_type": "qwen2", "max_position_embeddings": 4096})
    work.write("m/model.safetensors", "12345")
    data = work.write("d.jsonl", "")
    job = work.job("swift sft --model m --dataset d.jsonl#20 hub/name --output_dir m")
    assert (job.model_max_length, job.weights_size, job.inputs) == (4096, 5, (str(work.root / "m"), str(data)))


def test_arguments_set_in_code(work):
    work.write("t.py", "args = TrainingArguments(output_dir='x')\n")
    job = work.job("python t.py --epochs 2")
    assert job.set_in_code
    assert {"max_length", "zero_stage"} <= job.fixed.keys()
    assert "batch_size" not in job.fixed


def test_one_process_on_several_gpus_replicates_the_batch(work):
    work.write("t.py", "from transformers import HfArgumentParser, TrainingArguments\n")
    job = work.job(f"python {SCRIPT}", gpus=2)
    assert (job.world_size, job.effective_batch) == (1, 4)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("bash -euo pipefail x", True), ("nohup sh -c true", True), ("./run", True), ("./plain.sh", True),
     ("bash", False), ("bash -o errexit", False), ("swift sft", False), ("./tool", False), ("./absent.sh", False)],
)  # fmt: skip
def test_shell_scripts(work, line, expected):
    work.install("4.6.0")
    for name, text in {"run": "\ufeff#!/usr/bin/env bash\r\n", "plain.sh": "true", "tool": "#!/usr/bin/perl"}.items():
        work.write(name, text).chmod(0o755)
    assert is_shell_script(line.split(), str(work.root), work.environ) == expected


def test_devices_that_do_not_exist_are_not_counted(work):
    assert work.job(f"CUDA_VISIBLE_DEVICES=0,1,2,3 deepspeed {SCRIPT}", gpus=2).world_size == 2


RANK = "WORLD_SIZE=16 RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8"


@pytest.mark.parametrize(
    ("line", "ranks", "is_outside"),
    [
        (f"{RANK} python {SCRIPT}", 16, True),
        (f"WORLD_SIZE=2 LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=1 python {SCRIPT}", 2, True),
        (f"{RANK} swift sft --per_device_train_batch_size 2 --gradient_accumulation_steps 1", 16, True),
        (f"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 python {SCRIPT}", 4, True),
        ("SLURM_NTASKS=4 SLURM_PROCID=0 python slurm.py --per_device_train_batch_size 2", 4, True),
        (f"SLURM_NTASKS=4 SLURM_PROCID=0 python {SCRIPT}", 1, False),
        (f"WORLD_SIZE=16 python {SCRIPT}", 1, False),
        (f"WORLD_SIZE=1 RANK=0 python {SCRIPT}", 1, False),
        (f"{RANK} torchrun {SCRIPT}", 1, False),
        (
            f"{RANK} NPROC_PER_NODE=2 swift sft --per_device_train_batch_size 2 --gradient_accumulation_steps 1",
            2,
            False,
        ),
    ],
)
def test_ranks_that_were_started_outside(work, line, ranks, is_outside):
    work.write("slurm.py", "os.environ['RANK'] = os.environ['SLURM_PROCID']\n")
    job = work.job(line)
    assert (job.world_size, job.effective_batch, job.warnings) == (ranks, 2 * ranks, ())
    assert (job.started_outside, bool(job.unsearchable)) == (is_outside, is_outside)


@pytest.mark.parametrize(
    ("line", "config", "batch_size"),
    [
        ("accelerate launch -m axolotl.cli.train c.yml", "micro_batch_size: 2", 2),
        ("python -m axolotl.cli.train c.yml", "sequence_len: 2048", 1),
        ("python -m other.train --config c.yml", "train_batch_size: 2", None),
        ("python other.py c.yml", "data: {batch_size: 2}", None),
        ("python other.py c.yml trainer.micro_batch_size=2", "", None),
        ("python other.py --save_strategy epoch --batch-size 2", "", None),
        ("python -m trl.scripts.sft --config c.yml", "deepspeed: {train_batch_size: auto}", 8),
        ("python -m llamafactory.launcher c.yml", "preprocessing_batch_size: 100", 8),
        ("python -m llamafactory.launcher c.yml", "per_device_train_batch_size: 2\nbatch_size: 100", 2),
        ("python parses.py c.yml", "batch_size: 100", 8),
    ],
)
def test_an_unknown_program_with_its_own_name_for_the_batch_is_not_a_trainer_script(work, line, config, batch_size):
    work.write("parses.py", "HfArgumentParser(TrainingArguments)\n")
    work.write("c.yml", f"save_strategy: epoch\ngradient_accumulation_steps: 4\n{config}\n")
    training = work.read(line)
    assert (training and training.job.settings.batch_size) == batch_size


@pytest.mark.parametrize(
    ("code", "adjusts"),
    [
        ("args.per_device_train_batch_size *= 2", True),
        ("replace(args, output_dir=join(a, b),\n    gradient_accumulation_steps=1)", True),
        ("wandb.log(dict(gradient_accumulation_steps=args.gradient_accumulation_steps))", False),
        ("replace(args, seed=1)\nassert args.per_device_train_batch_size == 2", False),
    ],
)
def test_a_script_that_adjusts_its_batch(work, code, adjusts):
    work.write("t.py", f"HfArgumentParser(TrainingArguments)\n{code}\nTrainer(args=args).train()\n")
    assert work.job(f"python {SCRIPT}").adjusts_batch == adjusts


@pytest.mark.parametrize(("ending", "evaluates"), [("", False), ("trainer.evaluate()", True)])
def test_a_script_set_in_code_is_known_to_evaluate_by_its_call(work, ending, evaluates):
    work.write("t.py", f"trainer = Trainer(args=TrainingArguments('x'), eval_dataset=rows)\ntrainer.train()\n{ending}")
    assert work.job("python t.py").evaluates == evaluates
