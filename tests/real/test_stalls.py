"""A rehearsal that is silent for longer than a deadlock is given, on two real ranks."""

import sys

import pytest

from examples.tiny.rig import succeeded
from tests.real.checks import processes_in, two_ranks

pytestmark = [pytest.mark.extended, pytest.mark.trainer(env="swift4")]

IMPATIENT = """
import runpy
from swiftguard.run import stalls
stalls.DEADLOCK_SECONDS = 5
runpy.run_module("swiftguard", run_name="__main__")
"""
SCRIPT = """
import ctypes, os, time
import torch
import transformers as tf

(args,) = tf.HfArgumentParser(tf.TrainingArguments).parse_args_into_dataclasses()
model = tf.AutoModelForCausalLM.from_pretrained("tiny")
is_first_launch = not os.path.exists(mark := f"started-{args.process_index}")
open(mark, "w").close()
passes = []

def before_a_pass(*_):
    passes.append(None)
    if is_first_launch and len(passes) == 1:
        %s

model.register_forward_pre_hook(before_a_pass)
rows = [{"input_ids": list(range(10, 30 + n)), "labels": list(range(10, 30 + n))} for n in range(16)]
pad = tf.DataCollatorForSeq2Seq(tf.AutoTokenizer.from_pretrained("tiny"))
trainer = tf.Trainer(model, args, train_dataset=rows, data_collator=pad)
trainer.train()
trainer.save_state()
"""
FLAGS = "--output_dir out --per_device_train_batch_size 2 --max_steps 2 --use_cpu --ddp_backend gloo --report_to none"


def guarded(trainer, in_the_first_pass):
    (trainer.folder / "slow.py").write_text(SCRIPT % in_the_first_pass)
    launcher = ["torchrun", "--nproc_per_node", "2", "--master_port", two_ranks()["MASTER_PORT"]]
    return succeeded(trainer.plain(sys.executable, "-c", IMPATIENT, *launcher, "slow.py", *FLAGS.split()))


@pytest.mark.parametrize(
    "compiling",
    ["time.sleep(15 * args.process_index)", "ctypes.PyDLL(None).sleep(15)"],
    ids=["one rank, while the other waits", "both, and no other thread can run"],
)
def test_a_pass_that_compiles_is_waited_for(trainer, compiling):
    result = guarded(trainer, compiling)
    assert "launch 2" not in result.stderr
    assert (trainer.folder / "out/trainer_state.json").exists()


def test_ranks_that_wait_for_each_other_are_ended(trainer):
    result = guarded(trainer, "torch.distributed.recv(torch.zeros(1), 1 - args.process_index)")
    assert "waiting for each other" in result.stderr
    assert (trainer.folder / "out/trainer_state.json").exists()
    assert not processes_in(trainer.folder)
