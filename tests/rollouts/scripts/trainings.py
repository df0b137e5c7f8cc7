"""python trainings.py PACKAGE CASES: each case trains alone, and under the guard in little memory.

CASES is JSON, with the keywords of `train` by name. Each rank is a fork, so imports are paid for once. It leaves
its gradients, its log and what `sampling` notes in NAME/alone or NAME/guarded, and the guard's events in the latter.
"""

import contextlib
import faulthandler
import json
import os
import resource
import signal
import sys
import threading
import traceback
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil
import sampling
import torch
import transformers
import vllm_stand_in
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swiftguard.runtime.attach.hooks import Attachment
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.shared.protocol import Guard, Hooks
from swiftguard.runtime.weights import models_of
from tests.ports import free_ports

TINY = os.path.abspath("tiny")
TEACHER = os.path.abspath("teacher")
CHAT = "{% for message in messages %}{{ message.content }} {% endfor %}"
IS_SWIFT3 = version("ms-swift").startswith("3.")
PIPELINES, TRAINERS = ("llm", "trainers.rlhf_trainer") if IS_SWIFT3 else ("pipelines", "rlhf_trainers")
SWIFT_MODULES = [f"swift.{PIPELINES}.train.rlhf", f"swift.{TRAINERS}.grpo_trainer", f"swift.{TRAINERS}.gkd_trainer"]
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

    def on_step_end(self, args, state, control, **_):
        if APART.short == "evaluation" and control.should_evaluate:
            leave(APART.room)

    def on_evaluate(self, args, state, control, **_):
        leave(None)


def before_the_update(optimizer, *_):
    """Under ZeRO it has this rank's share."""
    leave(None)
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    APART.gradients.setdefault(APART.step, []).extend(
        own.grad.flatten().clone() for own in weights if own.grad is not None
    )


def backward(loss, *args, original=torch.Tensor.backward, **kwargs):
    """In step 2, the second micro-batch fails when it has added its gradient."""
    if APART.short == "backward" and APART.step == 2 and "inputs" not in kwargs:
        APART.passes += 1
        if APART.passes == 2:
            original(loss, *args, **kwargs)
            leave(APART.room)
            torch.empty(1 << 30)
    return original(loss, *args, **kwargs)


def before_a_pass(module, inputs):
    if APART.step and torch.is_grad_enabled():
        sampling.note("passes", [APART.step, *inputs[0].shape])
    if APART.short == "learning" and APART.step and not APART.passes and torch.is_grad_enabled():
        APART.passes = 1
        leave(APART.room)
    if APART.short == "scoring" and APART.step == 2:  # once, when the step already has a gradient
        APART.passes = APART.passes or int(torch.is_grad_enabled())
        if APART.passes and not torch.is_grad_enabled():
            APART.short = None
            leave(APART.room)
            torch.empty(1 << 30)


def messages(longest):
    """A word of the tiny tokenizer is one token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    for row in range(16):
        answer = tokenizer.decode(range(300 + row, 300 + row + longest - row * 7 % 5 * longest // 16))
        yield [{"role": "user", "content": f"count {row}"}, {"role": "assistant", "content": answer}]


def in_swift(method, options, run):
    import_module("swift_plugin")
    SwiftRLHF = import_module(SWIFT_MODULES[0]).SwiftRLHF
    longest = sampling.LONGEST["tokens"]
    rows = f"rows{sampling.rank()}.jsonl"
    Path(rows).write_text("".join(json.dumps({"messages": own}) + "\n" for own in messages(longest)))
    own = {"reward_funcs": ["noted"], "num_generations": 2}
    if method == "gkd":
        own = {"teacher_model": TEACHER, "teacher_model_type": "llama"}
    if IS_SWIFT3 and "tuner_type" in options:
        options["train_type"] = options.pop("tuner_type")
    if "loss_type" in options and not IS_SWIFT3:
        options["loss_type"] = [options["loss_type"]]
    if options.get("eval_strategy"):
        options["split_dataset_ratio"] = 0.125
    model = {"model": TINY, "model_type": "llama", "template": "qwen", "torch_dtype": "float32", "lora_dropout": 0}
    data = {"dataset": [rows], "use_hf": True, "check_model": False, "dataloader_num_workers": 0}
    SwiftRLHF.train = lambda _, trainer: run(trainer)
    arguments = {**model, **data, **own, "max_completion_length": options.pop("allowed", longest), **options}
    SwiftRLHF(SwiftRLHF.args_class(rlhf_type=method, **arguments)).main()


def in_trl(method, options, run):
    from datasets import Dataset

    longest = sampling.LONGEST["tokens"]
    allowed = options.pop("allowed", longest)
    module = import_module("trl.experimental.gkd" if method == "gkd" else "trl")
    if method == "gkd":
        rows = [{"messages": own} for own in messages(longest)]
        own = {"max_new_tokens": allowed, "max_length": 4 * longest}
        parts = {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)}
    else:
        rows = [{"prompt": f"count {row}"} for row in range(16)]
        own = {"max_completion_length": allowed, "num_generations": 2}
        parts = {"reward_funcs": sampling.reward}
    if "deepspeed" in options:  # on the CPU, TRL 0.29 would pass a map that ZeRO-3 refuses
        options["model_init_kwargs"] = {**options.get("model_init_kwargs", {}), "device_map": None}
    trainer = getattr(module, f"{method.upper()}Trainer")(
        model=TINY,
        processing_class=transformers.AutoTokenizer.from_pretrained(TINY, padding_side="left", chat_template=CHAT),
        args=getattr(module, f"{method.upper()}Config")(**{"bf16": False, **own, **options}),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows[:2]),
        **parts,
    )
    run(trainer)


def train(
    is_guarded, method, longest, short=None, room=None, savers=("chunked_loss",), samples=False, packs=True, **options
):
    """`short` says when memory is, and `room` how many MiB are left. With `samples`, the model really generates.

    Completions have `longest` tokens. The option `allowed` is the trainer's limit, where that is more.
    With the option `vllm`, a stand-in for that generates.
    """
    sampling.LONGEST["tokens"] = longest
    is_last_rank = int(os.environ.get("RANK", "0")) == int(os.environ.get("WORLD_SIZE", "1")) - 1
    vars(APART).update(short=is_guarded and is_last_rank and short, room=room, step=0, gradients={})
    register_optimizer_step_pre_hook(before_the_update)
    if options.pop("vllm", False):
        options |= vllm_stand_in.in_trl() if package == "trl" else vllm_stand_in.in_swift(TRAINERS)
    if samples:
        transformers.GenerationMixin.generate = sampling.REAL_GENERATE

    def run(trainer):
        trainer.add_callback(Watcher)
        for model in models_of(trainer):
            model.get_input_embeddings().register_forward_pre_hook(before_a_pass)
        if is_guarded:
            guard = Guard(True, True, tuple({name: True} for name in savers), "saved", plan=SMALL_SLICES)
            guard = replace(guard, rehearses_rollouts=True, packs_rollouts=packs)
            Attachment(Hooks(channel=os.getcwd())).guard(trainer, guard)
        if APART.short == "from the start":
            leave(room)
        trainer.train()
        sampling.note("logged", trainer.state.log_history)
        torch.save([*map(torch.cat, APART.gradients.values())], f"gradients{sampling.rank()}.pt")

    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    steps = {"max_steps": 2, "max_grad_norm": 0.0, "optim": "sgd", "learning_rate": 1e-3, "logging_steps": 1}
    rest = {"output_dir": "out", "use_cpu": True, "save_strategy": "no", "report_to": ["none"]}
    (in_trl if package == "trl" else in_swift)(method, {**split, **steps, **rest, **options}, run)


def join(rank, port, zero):
    """The options for one of two ranks, under that stage of ZeRO or else DDP."""
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], "2")
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **sizes}
    if not zero:
        return {"ddp_backend": "gloo"}
    # DeepSpeed drops an empty group, which the schedule of transformers 4 then misses.
    add = torch.optim.Optimizer.add_param_group
    torch.optim.Optimizer.add_param_group = lambda optimizer, group: group["params"] and add(optimizer, group)
    patches = import_module("cpu_deepspeed").PATCHES
    while patches:
        name, patch = patches.popitem()
        patch(import_module(name))
    import_module("deepspeed").init_distributed("gloo")
    auto = dict.fromkeys(["gradient_clipping", "gradient_accumulation_steps", "train_micro_batch_size_per_gpu"], "auto")
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 500_000)
    config = {"zero_optimization": {"stage": zero, **buckets}, "zero_allow_untested_optimizer": True, **auto}
    Path(f"zero{rank}.json").write_text(json.dumps(config))
    return {"ddp_backend": "gloo", "deepspeed": f"zero{rank}.json", "bf16": False, "fp16": False}


def in_forks(folder, is_guarded, ranks=1, zero=0, **options):
    """As under torchrun, the first rank that fails ends the other."""
    folder.mkdir(parents=True)
    port = str(free_ports())
    running = set()
    for rank in range(ranks):
        if child := os.fork():
            running.add(child)
            continue
        os.chdir(folder)
        for stream in (1, 2):
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        faulthandler.dump_traceback_later(300, exit=True)
        try:
            transformers.set_seed(0)
            train(is_guarded, **options, **join(rank, port, zero) if ranks > 1 else {})
        except BaseException:
            leave(None)
            traceback.print_exc()
            os._exit(1)
        if ranks > 1:
            torch.distributed.barrier()
        os._exit(0)
    while running:
        child, status = os.wait()
        running.remove(child)
        for other in running if status else ():
            os.kill(other, signal.SIGKILL)


def compare(folder):
    """The relative distance of each step's gradients, on each rank."""
    with contextlib.suppress(FileNotFoundError):
        distances = [
            float((ours - theirs).norm() / ours.norm().clamp(min=1e-30))
            for path in folder.glob("alone/gradients*.pt")
            for ours, theirs in zip(torch.load(path), torch.load(folder / "guarded" / path.name), strict=True)
        ]
        if distances:
            (folder / "distances.json").write_text(json.dumps(distances))
    for path in folder.glob("*/gradients*.pt"):
        path.unlink()


package, cases = sys.argv[1:]
import_module("teacher")
torch.Tensor.backward = backward
modules = ["transformers.models.llama.modeling_llama"]
if package == "trl":
    modules += ["trl.trainer.grpo_trainer", "trl.experimental.gkd"]
else:
    modules += SWIFT_MODULES
if any(case.get("zero") for case in json.loads(cases).values()):
    modules.append("deepspeed")
for name in (*modules, "swiftguard.runtime.attach.start"):
    import_module(name)
for name, case in json.loads(cases).items():
    in_forks(Path(name, "alone"), False, **case)
    in_forks(Path(name, "guarded"), True, **case)
    compare(Path(name))
