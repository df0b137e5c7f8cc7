"""python trainings.py PACKAGE CASES: each case trains alone, and under the guard in little memory.

CASES is JSON, with the keywords of `train` by name. Each run is a fork, so imports are paid for once. It leaves
its gradients, its log and what `sampling` notes in NAME/alone or NAME/guarded, and the guard's events in the latter.
"""

import contextlib
import json
import os
import resource
import shutil
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

import psutil
import sampling
import torch
import transformers
from safetensors.torch import load_file, save_file

from swiftguard.runtime.attach.hooks import Attachment
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.shared.protocol import Guard, Hooks

TINY = os.path.abspath("tiny")
TEACHER = os.path.abspath("teacher")
CHAT = "{% for message in messages %}{{ message.content }} {% endfor %}"
SMALL_SLICES = Plan(chunk=48)  # so that short completions are long beside them
# The guard puts a script's own state back. The neighbour and the records are none of that, so they are out of reach.
APART = threading.Event()


def leave(mib):
    """So much of the memory, as a neighbour would."""
    limit = resource.RLIM_INFINITY if mib is None else psutil.Process().memory_info().data + (mib << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


class Watcher(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        APART.step = state.global_step + 1
        APART.passes = 0
        if APART.short == "always":
            leave(APART.room)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        leave(None)
        APART.gradients.append(torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None]))

    def on_step_end(self, args, state, control, **_):
        if APART.short == "evaluation" and control.should_evaluate:
            leave(APART.room)

    def on_evaluate(self, args, state, control, **_):
        leave(None)


def backward(loss, *args, original=torch.Tensor.backward, **kwargs):
    """In step 2, the second micro-batch fails when it has added its gradient."""
    if APART.short == "backward" and APART.step == 2 and "inputs" not in kwargs:
        APART.passes += 1
        if APART.passes == 2:
            original(loss, *args, **kwargs)
            leave(APART.room)
            torch.empty(1 << 30)
    return original(loss, *args, **kwargs)


def before_learning(module, _):
    if APART.short == "learning" and APART.step and not APART.passes and torch.is_grad_enabled():
        APART.passes = 1
        leave(APART.room)


def messages(longest):
    """A word of the tiny tokenizer is one token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    for row in range(16):
        answer = tokenizer.decode(range(300 + row, 300 + row + longest - row * 7 % 5 * longest // 16))
        yield [{"role": "user", "content": f"count {row}"}, {"role": "assistant", "content": answer}]


def in_swift(method, options, run):
    import_module("swift_plugin")
    from swift.arguments import RLHFArguments
    from swift.pipelines.train.rlhf import SwiftRLHF

    longest = sampling.LONGEST["tokens"]
    Path("rows.jsonl").write_text("".join(json.dumps({"messages": own}) + "\n" for own in messages(longest)))
    own = {"reward_funcs": ["noted"], "num_generations": 2}
    if method == "gkd":
        own = {"teacher_model": TEACHER, "teacher_model_type": "llama"}
    if "loss_type" in options:
        options["loss_type"] = [options["loss_type"]]
    if options.get("eval_strategy"):
        options["split_dataset_ratio"] = 0.125
    model = {"model": TINY, "model_type": "llama", "template": "qwen", "torch_dtype": "float32", "lora_dropout": 0}
    data = {"dataset": ["rows.jsonl"], "use_hf": True, "check_model": False, "dataloader_num_workers": 0}
    SwiftRLHF.train = lambda _, trainer: run(trainer)
    arguments = {**model, **data, **own, "max_completion_length": longest, **options}
    SwiftRLHF(RLHFArguments(rlhf_type=method, **arguments)).main()


def in_trl(method, options, run):
    from datasets import Dataset

    longest = sampling.LONGEST["tokens"]
    module = import_module("trl.experimental.gkd" if method == "gkd" else "trl")
    if method == "gkd":
        rows = [{"messages": own} for own in messages(longest)]
        own = {"max_new_tokens": longest, "max_length": 4 * longest}
        parts = {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)}
    else:
        rows = [{"prompt": f"count {row}"} for row in range(16)]
        own = {"max_completion_length": longest, "num_generations": 2}
        parts = {"reward_funcs": sampling.reward}
    trainer = getattr(module, f"{method.upper()}Trainer")(
        model=TINY,
        processing_class=transformers.AutoTokenizer.from_pretrained(TINY, padding_side="left", chat_template=CHAT),
        args=getattr(module, f"{method.upper()}Config")(**{"bf16": False, **own, **options}),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows[:2]),
        **parts,
    )
    run(trainer)


def train(is_guarded, method, longest, short=None, room=None, savers=("chunked_loss",), samples=False, **options):
    """`short` says when memory is, and `room` how many MiB are left. With `samples`, the model really generates."""
    sampling.LONGEST["tokens"] = longest
    vars(APART).update(short=is_guarded and short, room=room, step=0, gradients=[])
    if samples:
        transformers.GenerationMixin.generate = sampling.REAL_GENERATE

    def run(trainer):
        trainer.add_callback(Watcher)
        trainer.model.get_input_embeddings().register_forward_pre_hook(before_learning)
        if is_guarded:
            guard = Guard(True, True, tuple({name: True} for name in savers), "saved", plan=SMALL_SLICES)
            Attachment(Hooks(channel=os.getcwd())).guard(trainer, guard)
        trainer.train()
        sampling.note("logged", trainer.state.log_history)
        torch.save(APART.gradients, "gradients.pt")

    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    steps = {"max_steps": 2, "max_grad_norm": 0.0, "optim": "sgd", "learning_rate": 1e-3, "logging_steps": 1}
    rest = {"output_dir": "out", "use_cpu": True, "save_strategy": "no", "report_to": ["none"]}
    (in_trl if package == "trl" else in_swift)(method, {**split, **steps, **rest, **options}, run)


def in_a_fork(folder, *args, **kwargs):
    folder.mkdir(parents=True)
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.chdir(folder)
    with open("output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        try:
            transformers.set_seed(0)
            train(*args, **kwargs)
        except BaseException:
            leave(None)
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)


def compare(folder):
    """The relative distance of each step's gradients."""
    with contextlib.suppress(FileNotFoundError):
        alone, guarded = (torch.load(folder / side / "gradients.pt") for side in ("alone", "guarded"))
        distances = [float((ours - theirs).norm() / ours.norm()) for ours, theirs in zip(alone, guarded, strict=True)]
        (folder / "distances.json").write_text(json.dumps(distances))
    for path in folder.glob("*/gradients.pt"):
        path.unlink()


def make_a_teacher():
    shutil.copytree(TINY, TEACHER, dirs_exist_ok=True)
    torch.manual_seed(1)
    weights = {name: w + 0.05 * torch.randn_like(w) for name, w in load_file(f"{TINY}/model.safetensors").items()}
    save_file(weights, f"{TEACHER}/model.safetensors", {"format": "pt"})


package, cases = sys.argv[1:]
make_a_teacher()
torch.Tensor.backward = backward
modules = ["trl.trainer.grpo_trainer", "trl.experimental.gkd", "transformers.models.llama.modeling_llama"]
if package != "trl":
    modules += ["swift.pipelines.train.rlhf", "swift.rlhf_trainers.grpo_trainer", "swift.rlhf_trainers.gkd_trainer"]
for name in (*modules, "swiftguard.runtime.attach.start"):
    import_module(name)
for name, case in json.loads(cases).items():
    in_a_fork(Path(name, "alone"), False, **case)
    in_a_fork(Path(name, "guarded"), True, **case)
    compare(Path(name))
