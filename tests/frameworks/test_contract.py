"""What holds for every framework, and for every binding that one has."""

import re
from dataclasses import replace

import pytest

from swiftguard.frameworks import FRAMEWORKS, LAUNCH_PATTERN, PROGRAMS, TrialRun
from swiftguard.frameworks.ms_swift import SwiftCommand
from swiftguard.runtime.shared.knobs import KNOBS, Settings
from swiftguard.runtime.shared.plan import FOR_SPEED

FLAGS = "--per_device_train_batch_size 4 --gradient_accumulation_steps 3 --max_length 4096 --max_pixels 802816"
# By the class that parses it: a command in which as many knobs as possible can change.
EXAMPLES = {
    "SwiftCommand": f"NPROC_PER_NODE=2 swift sft --model Qwen2.5-VL-7B --freeze_vit false {FLAGS} --deepspeed zero2",
    "MegatronCommand": "NPROC_PER_NODE=4 megatron sft --micro_batch_size 4 --context_parallel_size 2",
    "ScriptCommand": f"torchrun --nproc_per_node 2 plain.py {FLAGS} --deepspeed zero2.json",
    "TrlCommand": f"torchrun --nproc_per_node 2 uses_trl.py {FLAGS} --deepspeed zero2.json",
    "TrlProgram": f"trl sft {FLAGS} --accelerate_config zero2 --num_processes 2",
    "LlamaFactoryCommand": "CUDA_VISIBLE_DEVICES=0,1 lmf train --do_train --deepspeed zero2.json",
    "AxolotlCommand": "axolotl train axolotl.yml --num-processes 2",
}
FILES = {
    "plain.py": "HfArgumentParser(TrainingArguments)",
    "uses_trl.py": "TrlParser(SFTConfig)",
    "axolotl.yml": {"micro_batch_size": 4, "deepspeed": "zero2.json"},
    "zero2.json": {"zero_optimization": {"stage": 2}},
}


@pytest.fixture(params=FRAMEWORKS, ids=lambda reader: reader.__name__)
def training(request, work):
    for name, content in FILES.items():
        work.write(name, content)
    work.install("4.6.0", trl="0.23.0")
    assert request.param.__name__ in EXAMPLES, "a new framework needs a command in EXAMPLES"
    found = work.read(EXAMPLES[request.param.__name__])
    assert type(found) is request.param
    return found


def other_value(value):
    """Half of a number, which keeps a pixel cap on its grid and ZeRO among its stages."""
    if isinstance(value, bool):
        return not value
    return value // 2 if value and value > 1 else 200704 if value is None else 2


def changed(training, knobs):
    """Only those that the framework can write."""
    settings = training.job.settings
    written = [knob for knob in knobs if knob in training.bindings and training.bindings[knob].write]
    return replace(settings, **{knob: KNOBS[knob].on or other_value(getattr(settings, knob)) for knob in written})


def test_an_unchanged_render_is_the_typed_command(work, training):
    assert training.render(training.job.settings, work.side) == training.job.command


def test_a_rewritten_command_means_the_same(work, training):
    trial = TrialRun(work.root / "trial", 2, evaluate=False)
    job, again = training.job, work.reread(training.render(training.job.settings, work.side, trial=trial))
    for fact in ("framework", "task", "settings", "world_size", "effective_batch", "fixed", "unsearchable"):
        assert getattr(again, fact) == getattr(job, fact)


@pytest.mark.slow
@pytest.mark.parametrize("knob", KNOBS)
def test_a_binding_reads_back_what_it_wrote_and_changes_no_other_knob(work, training, knob):
    wanted = changed(training, [knob])
    found = work.reread(training.render(wanted, work.side)).settings
    assert found == wanted


@pytest.mark.parametrize("knob", [name for name in KNOBS if name not in FOR_SPEED])  # only a plan turns those
def test_a_knob_that_cannot_be_written_is_not_searched(training, knob):
    binding = training.bindings.get(knob)
    assert (binding and binding.write) or training.job.fixed.get(knob) or training.job.unsearchable


def test_each_binding_is_of_a_knob_and_each_knob_has_an_origin(training):
    assert training.bindings.keys() <= KNOBS.keys()
    assert training.job.origins.keys() == {*KNOBS, "world_size"}


@pytest.mark.slow
@pytest.mark.parametrize("knob", KNOBS)
def test_a_repeated_flag_is_warned_of(work, training, knob):
    flags = training.bindings[knob].flags if knob in training.bindings else ()
    for name in flags:
        line = f"{EXAMPLES[type(training).__name__]} --{name} 0 --{name} 1"
        assert any(f"--{name} is given" in warning for warning in work.job(line).warnings)


def test_a_knob_without_a_binding_is_fixed_and_left_alone(work, monkeypatch):
    bind = SwiftCommand._bind
    monkeypatch.setattr(SwiftCommand, "_bind", lambda self: {k: v for k, v in bind(self).items() if k != "max_length"})
    training = work.read("swift sft --gradient_accumulation_steps 2")
    assert "knows no setting for it" in training.job.fixed["max_length"]
    assert training.job.settings.max_length == Settings().max_length
    assert training.render(replace(training.job.settings, max_length=512), work.side) == training.job.command


def test_what_a_script_sets_in_code_can_be_set_again_or_is_fixed(work):
    work.write("t.py", "TrainingArguments(output_dir='x')")
    free = KNOBS.keys() - work.job(f"torchrun --nproc_per_node 2 t.py {FLAGS}").fixed.keys()
    assert free >= {"batch_size", "grad_accum", "eval_batch_size", "checkpointing", "expandable_segments"}
    assert free.isdisjoint({"max_length", "max_pixels", "zero_stage", "offload"})


def test_a_frameworks_programs_mark_a_launch(training):
    for program in training.framework.programs:
        assert program in PROGRAMS
        assert re.search(LAUNCH_PATTERN, f"/env/bin/{program}")


@pytest.mark.parametrize(
    ("word", "marks"),
    [("torch.distributed.run", True), ("/site/swift/cli/sft.py", True), ("swift.cli.main", True), ("bin/ds", True),
     ("accelerate.commands.launch", True), ("words", False), ("swiftguard", False), ("swift/infer.py", False)],
)  # fmt: skip
def test_words_that_mark_a_launch(word, marks):
    assert bool(re.search(LAUNCH_PATTERN, word)) == marks


def test_another_command_of_a_frameworks_program_is_no_trainer_script(work):
    assert work.read("/env/bin/swift infer --per_device_eval_batch_size 2") is None
