"""python forks.py CASES.json: each case trains a tiny model on several ranks of the CPU, in a folder of its name.

The ranks are forks, so the imports are paid for once. A launch that fails is made again, from the guard's checkpoint if
there is one, as the supervisor would. `result.json` gets how many were needed, and `events.jsonl` what happened.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import hashlib
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "TQDM_DISABLE": "1"}
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the oldest DeepSpeed pickles its own classes

import accelerate.state
import datasets
import deepspeed.comm.torch
import peft
import tokenizers
import torch
import transformers
import trl
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

import swiftguard
from swiftguard.runtime import ranks
from swiftguard.runtime.attach import start  # noqa: F401  # so that no fork compiles it
from swiftguard.runtime.redo import drain, shards
from swiftguard.runtime.shared.knobs import KNOBS
from tests.ports import free_ports

LONGEST = 100  # tokens of a row. The rows that the check shortens are well under half of that
KEEP_ALL = list(KNOBS)
OOM = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes."
KINDS = transformers.Trainer, transformers.LlamaForCausalLM, trl.DPOTrainer, peft.LoraConfig
# A step that is redone has a script's own state put back. This is kept out of its reach.
NOW = threading.Event()


@dataclasses.dataclass
class Case:
    name: str
    kind: str  # zero1, zero2, zero3, fsdp2 or ddp; then any of +offload +lora +dpo +bf16 +fp16 +checkpointing +large
    ranks: int = 2
    steps: int = 6
    is_guarded: bool = True
    may_change: bool = False  # without it, a step is redone as typed, and so bit for bit
    dropout: float = 0.1
    # "seeded": one at a random allocation of each step. Or [step, rank, phase, the most rows that fit, micro-batch].
    faults: object = ()
    counts_of: str = ""  # the case whose steps' allocations the seeded faults are drawn from
    sabotage: str = ""  # rank 1's recovery "stalls", or "forgets" to rewind

    def has(self, word):
        return word in self.kind.split("+")


def note(**event):
    with open("events.jsonl", "a") as file:
        print(json.dumps({"rank": NOW.rank, "launch": NOW.launch, **event}), file=file)


class Allocations(TorchDispatchMode):
    """Counts the operations that make a tensor, the libraries' own too, and fails one."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        returns = op._schema.returns
        if op.namespace == "aten" and returns and not returns[0].alias_info and "Tensor" in str(returns[0].type):
            NOW.count += not NOW.is_updating
            if NOW.count == NOW.fails_at:
                NOW.fails_at = None
                note(fault=NOW.step, op=str(op))
                raise RuntimeError(OOM)
        return op(*args, **(kwargs or {}))


class Faults(transformers.TrainerCallback, logging.Handler):
    def __init__(self):
        logging.Handler.__init__(self)

    def emit(self, record):
        note(said=record.getMessage())

    def on_train_begin(self, args, state, control, model, **_):
        def trip(phase, rows):
            for step, rank, *place in NOW.case.faults if NOW.case.faults != "seeded" and NOW.launch == 1 else ():
                if (step, rank, phase) == (NOW.step, NOW.rank, place[0]) and rows > place[1] and NOW.batch >= place[2]:
                    raise RuntimeError(OOM)

        def hook(module, _, output):
            rows = output.shape[:-1].numel() / (LONGEST + 2) / (1 + NOW.case.has("dpo"))
            trip("forward" if module.training else "evaluation", rows)
            if output.requires_grad:
                output.register_hook(lambda _: trip("backward", rows))

        def before_the_update(*_):
            trip("update", 1)

        layers = [module for module in model.modules() if type(module).__name__ == "LlamaMLP"]
        layers[1].register_forward_hook(hook)
        register_optimizer_step_pre_hook(before_the_update)

    def on_step_begin(self, args, state, control, **_):
        NOW.step = state.global_step + 1
        NOW.batch = NOW.count = 0
        NOW.is_updating = False
        NOW.fails_at = NOW.seeded.get(NOW.step)

    def on_substep_end(self, *_, **__):
        NOW.batch += 1

    def on_step_end(self, args, state, control, model, **_):
        weights = torch.cat([own.detach().double().reshape(-1) for own in map(shards_of, model.parameters())])
        note(step=NOW.step, allocations=NOW.count, weights=hashlib.sha256(weights.numpy()).hexdigest()[:16])
        torch.save(weights, f"weights-{NOW.rank}.pt")

    def on_log(self, args, state, control, logs, **_):
        numbers = {name: own for name, own in logs.items() if not any(word in name for word in ("runtime", "second"))}
        note(logged=state.global_step, numbers=numbers)


def shards_of(weight):
    return getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight))


def events_in(folder):
    path = Path(folder, "events.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def seeded_faults(case):
    """This rank's, by step. One step in three fails on a second rank too. A step that has failed is left alone."""
    own = [event for event in events_in(f"../{case.counts_of}") if "step" in event and event["rank"] == NOW.rank]
    done = {event["fault"] for event in events_in(".") if "fault" in event}
    found = {}
    for event in own:
        dice = random.Random(f"{case.name} {event['step']}")
        shares = {rank: dice.random() for rank in dice.sample(range(case.ranks), 1 + (event["step"] % 3 == 0))}
        if NOW.rank in shares and event["step"] not in done:
            found[event["step"]] = 1 + int(shares[NOW.rank] * event["allocations"])
    return found


def count_allocations():
    def training_step(*args, original=transformers.Trainer.training_step, **kwargs):
        with Allocations() if NOW.step else contextlib.nullcontext():
            return original(*args, **kwargs)

    def update(engine, original=deepspeed.DeepSpeedEngine.step):
        NOW.is_updating = True
        return original(engine)

    def rewind(*args, original=shards.Shards.rewind):
        NOW.fails_at = None  # a second rank's fault that the step never reached
        original(*args)

    shards.Shards.rewind = rewind
    transformers.Trainer.training_step = functools.wraps(transformers.Trainer.training_step)(training_step)
    deepspeed.DeepSpeedEngine.step = update


def sharding(case):
    """The arguments for it. accelerate offers neither library on the CPU unless it is told to."""
    if case.has("ddp"):
        if case.has("large"):  # as with so many trained weights that DDP reduces them itself, in several buckets
            ranks._SMALL_BYTES = 0
        return {"ddp_find_unused_parameters": not case.has("checkpointing"), "ddp_bucket_cap_mb": 0.02}
    if case.has("fsdp2"):

        def init(self, *args, fsdp_plugin=None, original=accelerate.state.AcceleratorState.__init__, **kwargs):
            original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
            if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):  # each call sets the type anew
                self.distributed_type = accelerate.DistributedType.FSDP
                self.fsdp_plugin = fsdp_plugin
                self.device = torch.device("cpu")

        accelerate.state.AcceleratorState.__init__ = init
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    zero = {"stage": int(case.kind[4]), "reduce_bucket_size": 8000}
    if case.has("zero3"):
        sizes = {"param_persistence_threshold": 100, "prefetch_bucket_size": 3000, "max_live_parameters": 9000}
        zero |= {f"stage3_{name}": size for name, size in {**sizes, "max_reuse_distance": 4000}.items()}
    if case.has("offload"):
        parts = ("optimizer", "param") if case.has("zero3") else ("optimizer",)
        zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": False} for part in parts}
    auto = dict.fromkeys(["gradient_clipping", "gradient_accumulation_steps", "train_micro_batch_size_per_gpu"], "auto")
    halves = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "initial_scale_power": 18, "hysteresis": 1}}
    return {"deepspeed": {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **auto, **halves}}


def trainer_for(case):
    options = {
        "use_cpu": True,
        "ddp_backend": "gloo",
        "bf16": case.has("bf16"),
        "fp16": case.has("fp16"),
        "gradient_checkpointing": case.has("checkpointing"),
        "max_steps": case.steps,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,  # or Adam would blow up the rounding of a gradient that is nearly zero
        "weight_decay": 0.1,
        "optim": "adamw_torch",
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    args = (trl.DPOConfig if case.has("dpo") else transformers.TrainingArguments)("out", **options, **sharding(case))
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM.from_pretrained("../model", attention_dropout=case.dropout)
    if case.has("lora"):
        adapter = peft.LoraConfig(
            r=4, lora_dropout=case.dropout, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, adapter)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(211)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    dice = random.Random(0)
    lengths = (dice.randint(LONGEST - 10, LONGEST) // (1 + case.has("dpo")) for _ in range(480))
    texts = [[dice.randrange(2, 211) for _ in range(length)] for length in lengths]
    if not case.has("dpo"):
        rows = [{"input_ids": ids, "labels": ids} for ids in texts]
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, args, collator, rows, rows[: 4 * case.ranks])
    texts = [" " + " ".join(map(str, ids)) for ids in texts]
    pairs = datasets.Dataset.from_dict({"prompt": texts[::3], "chosen": texts[1::3], "rejected": texts[2::3]})
    reference = None if case.has("lora") else transformers.LlamaForCausalLM.from_pretrained("../model")
    data = {"train_dataset": pairs, "eval_dataset": pairs.select(range(4 * case.ranks))}
    return trl.DPOTrainer(model, reference, args, processing_class=tokenizer, **data)


def save_the_model():
    torch.manual_seed(0)
    shape = {"vocab_size": 211, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**shape, intermediate_size=64, tie_word_embeddings=True, use_cache=False)
    transformers.LlamaForCausalLM(config).save_pretrained("model")


def train(case):
    NOW.case = case
    NOW.step = NOW.batch = 0
    NOW.seeded = seeded_faults(case) if case.counts_of else {}
    if case.faults == "seeded":
        count_allocations()
    if case.sabotage:
        drain.DEADLINE_SECONDS = 2
    trainer = trainer_for(case)
    trainer.add_callback(faults := Faults())
    logging.getLogger("swiftguard").addHandler(faults)
    if case.is_guarded:
        swiftguard.guard(trainer, keep=[] if case.may_change else KEEP_ALL)
    if case.sabotage and NOW.rank == 1:

        def rewind(*args, original=shards.Shards.rewind):
            if not NOW.step:
                original(*args)
            elif case.sabotage == "stalls":
                time.sleep(600)

        shards.Shards.rewind = rewind
    trainer.train(resume_from_checkpoint=next(map(str, Path("out/rescued").glob("checkpoint-*")), None))
    torch.distributed.barrier()


def launch(case, number):
    """Whether all ranks have ended well. As under torchrun, the first that fails ends the others."""
    port = free_ports()
    running = set()
    for rank in range(case.ranks):
        if pid := os.fork():
            running.add(pid)
            continue
        sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(case.ranks))
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_PORT": str(port), **sizes}
        NOW.rank = rank
        NOW.launch = number
        os.chdir(case.name)
        for stream in (1, 2):
            os.dup2(os.open(f"log-{number}-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(30 + 10 * case.steps)
        try:
            train(case)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    statuses = []
    while running:
        pid, status = os.wait()
        running.remove(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
        for other in running if status else ():
            os.kill(other, signal.SIGKILL)
    if -signal.SIGALRM in statuses:
        raise TimeoutError(f"{case.name} hangs")
    return not any(statuses)


def main(path):
    torch.set_num_threads(1)
    save_the_model()
    gc.collect()
    gc.freeze()
    for case in (Case(**own) for own in json.loads(Path(path).read_text())):
        os.mkdir(case.name)
        most = case.steps if case.counts_of else 2
        launches = next((number for number in range(1, most + 1) if launch(case, number)), None)
        Path(case.name, "result.json").write_text(json.dumps({"launches": launches}))


if __name__ == "__main__":
    main(sys.argv[1])
