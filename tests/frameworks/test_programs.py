"""Commands and configs, as TRL 0.21 to 1.20, LLaMA-Factory 0.9.5 and Axolotl 0.19 read them."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from swiftguard import export
from swiftguard.core import Policy, UserError
from swiftguard.frameworks import TrialRun
from swiftguard.report.explanation import as_text, explain
from swiftguard.store.recipe import read_recipe
from swiftguard.store.secrets import Secrets

FILES = {
    "trl.yaml": "per_device_train_batch_size: 4  # was 8\ngradient_accumulation_steps: 2\n",
    "lf.yaml": "### train\ndo_train: true\nfinetuning_type: lora\nper_device_train_batch_size: 4\noutput_dir: out\n",
    "ax.yml": "base_model: m\nmicro_batch_size: 4\nsequence_len: 2048\noutput_dir: out\n",
    "z2.json": {"zero_optimization": {"stage": 2}},
}
TRL, FACTORY, AXOLOTL = "trl sft --config trl.yaml", "llamafactory-cli train lf.yaml", "axolotl train ax.yml"
NEWEST = {"trl": "1.20.0", "transformers": "5.27.1", "deepspeed": "0.20.3"}
OLDER = {"trl": "0.21.0", "transformers": "4.55.0", "deepspeed": "0.17.6"}


@pytest.fixture
def read(work):
    def reading(line, more="", gpus=1, versions=NEWEST):
        """`more` is added to each config file."""
        for name, content in FILES.items():
            work.write(name, content + more if isinstance(content, str) else content)
        work.write("src/train.py", "from llamafactory.train.tuner import run_exp\nrun_exp()\n")
        return work.read(line, gpus, versions=versions)

    return reading


def config_of(command):
    (path,) = (word for word in command.argv if word in command.files and word.endswith(".yaml"))
    return yaml.safe_load(command.files[path])


@pytest.mark.parametrize(
    ("line", "more", "trainer", "task", "expected"),
    [
        ("trl sft", "", "trl", "sft", (8, 1, 1024, True)),
        (f"{TRL} --gradient-accumulation-steps=3", "max_length: null", "trl", "sft", (4, 3, None, True)),
        ("trl dpo --config trl.yaml --activation_checkpointing false", "", "trl", "dpo", (4, 2, 1024, False)),
        ("trl grpo --max_completion_length 9", "", "trl", "grpo", (8, 1, None, True)),
        ("python -m trl.scripts.reward --max_length 9", "", "trl", "reward", (8, 1, 9, True)),
        ("torchrun ../trl/scripts/kto.py --config trl.yaml", "", "trl", "kto", (4, 2, 1024, True)),
        (FACTORY, "gradient_checkpointing: false", "llama-factory", "sft", (4, 1, 2048, True)),
        (f"{FACTORY} cutoff_len=9 stage=pt", "cutoff_len: 7", "llama-factory", "pt", (4, 1, 9, True)),
        ("lmf train --stage dpo --disable_gradient_checkpointing", "", "llama-factory", "dpo", (8, 1, 2048, False)),
        ("torchrun src/train.py lf.yaml", "stage: dpo\npref_loss: orpo", "llama-factory", "orpo", (4, 1, 2048, True)),
        ("deepspeed gone/src/train.py --finetuning_type full", "", "llama-factory", "sft", (8, 1, 2048, True)),
        ("python -m llamafactory.cli train lf.yaml", "", "llama-factory", "sft", (4, 1, 2048, True)),
        (AXOLOTL, "batch_size: 16", "axolotl", "sft", (4, 1, 2048, False)),
        (f"{AXOLOTL} --micro-batch-size 2", "gradient_checkpointing: offload", "axolotl", "sft", (2, 1, 2048, True)),
        ("axolotl train --sequence-len=9 --launcher python ax.yml", "rl: ipo", "axolotl", "dpo", (4, 1, 9, False)),
        (
            f"{AXOLOTL} --no-gradient-checkpointing",
            "gradient_checkpointing: true",
            "axolotl",
            "sft",
            (4, 1, 2048, False),
        ),
        (f"{AXOLOTL} --gradient-accumulation-steps 5", "strict: true", "axolotl", "sft", (4, 1, 2048, False)),
        ("python -m axolotl.cli.train --config=ax.yml --micro_batch_size=1", "", "axolotl", "sft", (1, 1, 2048, False)),
    ],
)
def test_files_overrides_and_defaults(read, line, more, trainer, task, expected):
    job = read(line, more).job
    settings = job.settings
    assert (job.framework, job.trainer, job.task, job.unsearchable) == ("hf-trainer", trainer, task, None)
    assert (settings.batch_size, settings.grad_accum, settings.max_length, settings.checkpointing) == expected


@pytest.mark.parametrize(
    "line",
    ["trl env", "trl vllm-serve --model m", "trl sft --help", "trl", "lmf export lf.yaml", "lmf webui", "lmf train -h",
     "axolotl preprocess ax.yml", "axolotl merge-lora ax.yml", "python -m axolotl.cli.preprocess ax.yml"],
)  # fmt: skip
def test_their_other_commands_do_not_train(read, line):
    assert read(line) is None


@pytest.mark.parametrize(
    ("line", "more", "ranks", "data_parallel", "stage"),
    [
        (TRL, "", 4, 4, 0),
        (TRL, "env: {CUDA_VISIBLE_DEVICES: '0,1'}", 2, 2, 0),
        (f"{TRL} --nproc_per_node 2 --deepspeed z2.json", "", 2, 2, 2),
        (f"{TRL} --accelerate_config zero3", "", 8, 8, 3),
        (f"{TRL} --num_processes 2", "accelerate_config: zero1\nnum_processes: 3", 2, 2, 1),
        (TRL, "accelerate_config: single_gpu", 1, 1, 0),
        (FACTORY, "deepspeed: z2.json", 4, 4, 2),
        (f"{FACTORY} deepspeed=null", "deepspeed: z2.json", 4, 4, 0),
        (f"NPROC_PER_NODE=2 NNODES=2 {FACTORY}", "", 4, 4, 0),
        (f"CUDA_VISIBLE_DEVICES=1 NPROC_PER_NODE=2 {FACTORY}", "", 1, 1, 0),
        (f"CUDA_VISIBLE_DEVICES=1 NNODES=2 FORCE_TORCHRUN=1 {FACTORY}", "", 2, 2, 0),
        (AXOLOTL, "context_parallel_size: 2\ndeepspeed: {zero_optimization: {stage: 3}}", 4, 2, 3),
        (f"{AXOLOTL} --num-processes 2 --deepspeed z2.json", "", 2, 2, 2),
        (f"{AXOLOTL} --launcher torchrun -- --nproc_per_node=3 --standalone", "", 3, 3, 0),
        (f"{AXOLOTL} --launcher torchrun", "", 1, 1, 0),
        (f"{AXOLOTL} --launcher python", "", 1, 1, 0),
    ],
)
def test_ranks_on_four_gpus_are_kept_in_a_trial_and_replaced_for_a_target(
    work, read, line, more, ranks, data_parallel, stage
):
    training = read(line, more, gpus=4)
    trial = training.render(training.job.settings, work.side, trial=TrialRun(work.root / "trial", 3, evaluate=False))
    for job in (training.job, work.reread(trial, 4)):
        assert (job.world_size, job.data_parallel, job.settings.zero_stage) == (ranks, data_parallel, stage)
    moved = work.reread(training.retarget(gpus=2, port=29400, effective_batch=16, side_dir=work.side), 2)
    assert (moved.world_size, moved.effective_batch, moved.settings.zero_stage) == (2, 16, stage)


@pytest.mark.parametrize(
    ("line", "versions", "words"),
    [
        (TRL, NEWEST, "--nproc_per_node 2 --nnodes 1 --master_addr 127.0.0.1 --master_port 29400"),
        (TRL, OLDER, "--multi_gpu --num_processes 2 --main_process_port 29400"),
        (f"{AXOLOTL} --launcher python", NEWEST, "--launcher torchrun -- --nproc_per_node 2 --nnodes 1"),
    ],
)
def test_a_target_is_asked_for_in_the_words_of_the_launcher_that_will_run(work, read, line, versions, words):
    command = read(line, versions=versions).retarget(gpus=2, port=29400, side_dir=work.side)
    assert (command.argv[:2], words in shlex.join(command.argv)) == (tuple(line.split()[:2]), True)


@pytest.mark.parametrize("line", [f"{FACTORY} per_device_train_batch_size=6", f"{AXOLOTL} --micro-batch-size 6"])
def test_a_new_value_goes_into_a_copy_of_the_file_and_replaces_the_override(work, read, line):
    training = read(line)
    command = training.render(training.job.settings.with_batch(2), work.side)
    assert command.argv[:2] + command.argv[3:] == tuple(line.split()[:2])
    assert work.reread(command).settings == replace(training.job.settings, batch_size=2, grad_accum=3)
    assert all((work.root / name).read_text() == FILES[name] for name in ("lf.yaml", "ax.yml"))


@pytest.mark.parametrize(
    ("line", "more", "knob"),
    [
        (TRL, "packing: true", "max_length"),
        ("trl kto", "", "batch_size"),
        (FACTORY, "stage: pt", "max_length"),
        (FACTORY, "tokenized_path: rows", "max_length"),
        (FACTORY, "stage: dpo\npref_bco_weight: 0.5", "batch_size"),
        (f"FORCE_TORCHRUN=1 {FACTORY}", "", "expandable_segments"),
        (AXOLOTL, "sample_packing: true", "batch_size"),
        (AXOLOTL, "batch_size: 8", "grad_accum"),
        (AXOLOTL, "excess_length_strategy: raise", "max_length"),
        (AXOLOTL, "flash_attention: true", "attention"),
    ],
)
def test_what_would_train_otherwise_is_left_alone(read, line, more, knob):
    plain = " ".join(word for word in line.replace("kto", "sft").split() if "=" not in word)
    assert (knob in read(line, more).job.fixed, knob in read(plain).job.fixed) == (True, False)


def test_axolotl_uses_fsdp_with_only_a_config_for_it(read):
    assert "FSDP" in read(AXOLOTL, "fsdp_config: {reshard_after_forward: true}", gpus=2).job.fixed["zero_stage"]


def test_grpo_follows_its_versions_defaults(read):
    old, new = (read("trl grpo --use_vllm", versions=versions).job for versions in (OLDER, NEWEST))
    assert ("bnpo" in old.fixed["batch_size"], "server" in old.unsearchable) == (True, True)
    assert ("batch_size" in new.fixed, new.unsearchable, new.settings.vllm_memory) == (False, None, 0.3)


@pytest.mark.parametrize(
    ("line", "more", "search", "said"),
    [
        (TRL, "", "rehearsed", "TRL sft"),
        ("trl rloo", "", "bisected", "RLOO"),
        (f"{FACTORY} --cutoff_len 9", "", "run once", "takes key=value"),
        (f"USE_V1=1 {FACTORY}", "", "run once", "USE_V1"),
        ("lmf train gone.yaml", "", "run once", "gone.yaml is not a file"),
        (FACTORY, "deepspeed: z2.json", "rehearsed", "FORCE_TORCHRUN=1"),
        (FACTORY, "max_length: 9", "rehearsed", "cutoff_len does"),
        (AXOLOTL, "sample_packing: true", "bisected", "sample_packing"),
        (AXOLOTL, "per_device_train_batch_size: 2", "rehearsed", "Its key is micro_batch_size"),
        (f"{AXOLOTL} --sweep trl.yaml", "", "run once", "sweep"),
        ("axolotl train", "", "run once", "no config file"),
        ("trl sft trl.yaml", "", "run once", "Put --config before it"),
        ("lmf train C.YAML", "", "run once", "ends in .yaml"),
    ],
)
def test_explain_says_which_way_it_goes(read, line, more, search, said):
    explanation = explain(read(line, more).job, Policy())
    assert (explanation["search"], said in as_text(explanation)) == (search, True)


@pytest.mark.parametrize("line", [TRL, FACTORY, AXOLOTL])
def test_a_broken_file_is_an_error_that_names_its_line(read, line):
    with pytest.raises(UserError, match=r"config .*, line \d: not valid YAML"):
        read(line, "a: b: c")


@pytest.mark.parametrize(
    ("more", "fix"), [("a:\n\tb: 1", "in place of tabs"), ("a:1\nb: 2", "a space after the colon")]
)
def test_a_common_slip_in_a_file_gets_its_own_fix(read, more, fix):
    with pytest.raises(UserError, match=fix):
        read(AXOLOTL, more)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", ["trl sft --config saved.yaml", "lmf train saved.yaml", "axolotl train saved.yaml"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(read, tmp_path, line, encoding):
    (tmp_path / "saved.yaml").write_text("gradient_accumulation_steps: 3\nseed: 1\n", encoding, newline="\r\n")
    assert read(line).job.settings.grad_accum == 3


@pytest.mark.parametrize(
    ("line", "more", "resumes"),
    [
        (FACTORY, "", True),
        (FACTORY, "overwrite_output_dir: true", False),
        (FACTORY, "resume_from_checkpoint: false", False),
        (AXOLOTL, "", False),
        (AXOLOTL, "auto_resume_from_checkpoints: true", True),
    ],
)
def test_a_trainer_that_resumes_by_itself_is_not_rehearsed_in_place(work, read, line, more, resumes):
    for step in (9, 10):
        work.write(f"out/checkpoint-{step}/trainer_state.json", {})
    job = read(line, more).job
    assert (job.resume_from, bool(job.why_throwaway)) == (
        str(work.root / "out/checkpoint-10") * resumes or None,
        resumes,
    )


def test_the_data_is_among_the_inputs_and_its_cache_is_not(work, read):
    rows, cache = str(work.write("data/rows.jsonl", "")), str(work.write("cache/rows", "").parent)
    more = "datasets: [{path: data/rows.jsonl}, {path: org/set}]\ndataset_prepared_path: cache"
    assert {rows, cache} & set(read(AXOLOTL, more).job.inputs) == {rows}
    assert str(work.root / "data") in read(FACTORY).job.inputs


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (f"{FACTORY} ms_hub_token=abcd1234efgh", "hf_hub_token"),
        (FACTORY, "swanlab_api_key"),
        (AXOLOTL, "comet_api_key"),
    ],
)
def test_no_secret_of_a_file_or_an_override_is_kept(work, read, line, key):
    training = read(line, f"{key}: abcd1234efgh")
    command = training.render(training.job.settings.with_batch(1), work.side)
    kept, omitted = Secrets(training.job.command, {}).strip(command)
    assert ("abcd1234" in repr(command), "abcd1234" in repr(kept), key in " ".join(omitted)) == (True, False, True)
    assert work.reread(kept).settings.batch_size == 1


def test_a_trial_of_axolotl_saves_and_reports_nothing(work, read):
    more = "saves_per_epoch: 2\nevals_per_epoch: 2\nval_set_size: 0.1\nwandb_project: p\nhub_model_id: a/b\n"
    training = read(AXOLOTL, more)
    config = config_of(training.render(training.job.settings, work.side, trial=TrialRun(Path("/t"), 3, evaluate=True)))
    assert config.keys().isdisjoint({"saves_per_epoch", "evals_per_epoch", "wandb_project", "hub_model_id"})
    assert [config[key] for key in ("output_dir", "max_steps", "save_strategy", "eval_steps")] == ["/t", 3, "no", 3]


def test_llama_factorys_ranks_get_no_path_with_a_space(work):
    work.root /= "my runs"
    work.write("lf.yaml", FILES["lf.yaml"])
    training = work.read(FACTORY, 2)
    smaller = training.job.settings.with_batch(2)
    assert training.render(smaller, work.root / "side").argv[2].startswith("side/lf-")
    with pytest.raises(UserError, match="--state-dir"):
        training.render(smaller, work.root / "other side")


@pytest.mark.parametrize(
    ("versions", "flags", "written"),
    [
        (
            NEWEST,
            "--activation_checkpointing false",
            "--activation_checkpointing true --activation_checkpointing_kwargs",
        ),
        (NEWEST, "", "--activation_checkpointing true --activation_checkpointing_kwargs"),
        (NEWEST, "--gradient_checkpointing false", "--gradient_checkpointing true --activation_checkpointing_kwargs"),
        (OLDER, "", "--gradient_checkpointing true --gradient_checkpointing_kwargs"),
    ],
)
def test_checkpointing_is_set_by_the_name_that_transformers_reads(work, read, versions, flags, written):
    training = read(f"python t.py --per_device_train_batch_size 1 {flags}", versions=versions)
    command = training.render(replace(training.job.settings, checkpointing=True), work.side)
    assert " ".join(command.argv[4:-1]) == written


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        (TRL, ["line 1: per_device_train_batch_size: 1", "line 2: gradient_accumulation_steps: 8"]),
        (FACTORY, ["line 4: per_device_train_batch_size: 1", "add: gradient_accumulation_steps: 4"]),
        (
            f"{AXOLOTL} --micro-batch-size 2",
            [
                "in the command, change --micro-batch-size to 1",
                "add: gradient_accumulation_steps: 2",
                "add: eval_batch_size: 2",
            ],
        ),
        ("swift sft trl.yaml", ["line 1: per_device_train_batch_size: 1", "line 2: gradient_accumulation_steps: 8"]),
    ],
)
def test_the_lines_to_edit(work, read, line, steps):
    training = read(line, "# per_device_train_batch_size: 2\nother:\n  per_device_train_batch_size: 3\n")
    typed = training.job.settings
    assert list(training.edits_to_the_file(typed.with_batch(1), work.side, typed).steps) == steps
    assert training.edits_to_the_file(typed, work.side, typed) is None


def test_of_a_block_of_variables_only_the_changed_line_is_shown(work, read):
    training = read(
        "swift sft trl.yaml --model Qwen2.5-VL",
        "ENV:\n  HF_TOKEN: abc\n  MAX_PIXELS: 802816\n",
        versions={"ms-swift": "4.2.0"},
    )
    typed = training.job.settings
    edits = training.edits_to_the_file(replace(typed, max_pixels=200704), work.side, typed)
    assert edits.steps == ('line 5: MAX_PIXELS: "200704"', "add: max_pixels: 200704")


@pytest.mark.parametrize(
    ("line", "held", "run"),
    [
        (
            "trl dpo --config trl.yaml --learning_rate 1e-5 --loss_type ipo --num_processes 2 --hub_token abcd1234",
            {"per_device_train_batch_size": 4, "learning_rate": 1e-5, "loss_type": ["ipo"], "hub_token": None},
            "trl dpo --config {} --num_processes 2",
        ),
        (
            "lmf train --do_train --dataset 2024 --eval_strategy no --cutoff_len 9",
            {"do_train": True, "dataset": "2024", "eval_strategy": "no", "cutoff_len": 9},
            "lmf train {}",
        ),
        (
            f"{FACTORY} 'report_to=[a,b]' cutoff_len=9",
            {"report_to": ["a", "b"], "cutoff_len": 9},
            "llamafactory-cli train {}",
        ),
        (
            f"{AXOLOTL} --no-sample-packing --trl.beta 0.1 --launcher torchrun -- --nproc_per_node 2",
            {"micro_batch_size": 4, "sample_packing": False},
            "axolotl train {} --trl.beta 0.1 --launcher torchrun -- --nproc_per_node 2",
        ),
    ],
)
def test_a_recipe_is_exported_in_its_trainers_own_format(work, read, line, held, run):
    read(line)
    recipe = work.write("r.yaml", {"format": 1, "workdir": str(work.root), "command": shlex.split(line)})
    exported = export.as_config(read_recipe(recipe), work.root / "fits.yaml")
    config = yaml.safe_load(exported.text)
    assert {key: config.get(key) for key in held} == held
    assert exported.notes[0].endswith("&& " + run.format(work.root / "fits.yaml"))


def test_a_bad_value_is_named_once(read):
    warnings = read(FACTORY, "cutoff_len: abc").job.warnings
    assert sum("'abc'" in warning for warning in warnings) == 1
