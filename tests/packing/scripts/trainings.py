"""python trainings.py TRAINING:WAY ...: real trainers, each in a fork, which leaves its results in TRAINING/WAY.

The way `typed` has no guard, and `recipe` only the side files in the folder `plan`. With `-forward` or `-backward`
after its name, packed attention fails in that pass.
"""

import importlib
import json
import os
import random
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import families
import torch
import transformers as hf

from examples.tiny import build, rig
from swiftguard.runtime import COPY
from swiftguard.runtime.attach.hooks import Attachment
from swiftguard.runtime.patches import wrap
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.shared.protocol import Guard, Hooks
from swiftguard.runtime.step.batches import Batch
from tests.ports import free_ports

HOME = Path.cwd()
STEPS = 3
PACKED = Plan(budget=Budget(((160, *[1 << 40] * 4),), regroups=True), packing=True)
PLANS = {"packed": PACKED, "chunked": replace(PACKED, savers={"chunked_loss": 0}, chunk=16)}
USUAL = {"max_steps": STEPS, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no", "logging_steps": 1}
RECORD = {"pieces": [], "complaints": []}  # the pieces are those of each batch of each step


def write_data():
    rng = random.Random(0)
    rows = [build.chat(rng, rng.randint(2, 8), 90 if place % 8 == 3 else rng.randint(3, 30)) for place in range(48)]
    for row in rows[::2]:  # a model with tied embeddings repeats its input, so the accuracy is not zero
        row["messages"][1]["content"] += " w100" * rng.randint(2, 6)
    build.save_rows(HOME / "rows.jsonl", rows)
    build.save_rows(
        HOME / "both.jsonl", [row | {"rejected_response": build.words(rng, rng.randint(3, 20))} for row in rows]
    )
    for row in rows[::3] + rows[1::3]:
        row["messages"][0]["content"] += "<image>"
        row["images"] = [str(HOME / "small.png")]
    build.save_rows(HOME / "pictures.jsonl", rows)


def swift(size, accumulation, *flags, task="sft", data="rows", model=rig.TEXT):
    argv = [*model, "--dataset", f"{HOME}/{data}.jsonl", *rig.batch(size, accumulation), "--output_dir", "out"]
    argv += [word for name, value in USUAL.items() for word in (f"--{name}", str(value))]
    argv += ["--ddp_backend", "gloo"] if "RANK" in os.environ else []
    argv = [word.replace("./tiny", f"{HOME}/tiny") for word in (*argv, *flags)]
    getattr(swift_commands(), f"{task}_main")(argv)


def swift_commands():
    return importlib.import_module("swift.pipelines" if importlib.util.find_spec("swift.pipelines") else "swift.llm")


def under_zero(stage, *flags, **more):
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = json.dumps({"zero_optimization": {"stage": stage, **buckets}, **sizes})
    importlib.import_module("deepspeed").init_distributed("gloo")  # stage 3 counts its ranks as the model loads
    swift(2, 3, "--deepspeed", config, "--bf16", "false", "--fp16", "false", *flags, **more)


def with_trl(kind):
    import peft
    import trl
    from datasets import Dataset

    rows = [json.loads(line) for line in (HOME / "both.jsonl").read_text().splitlines()]
    texts = [(*(own["content"] + " " for own in row["messages"]), row["rejected_response"]) for row in rows]
    columns = ("prompt", "completion") if kind == "SFT" else ("prompt", "chosen", "rejected")
    data = Dataset.from_list([dict(zip(columns, own, strict=False)) for own in texts])
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    # A reward is the difference of two large sums, and mostly their rounding until the model has moved.
    usual = USUAL | {"learning_rate": 50.0} if kind == "DPO" else USUAL
    args = getattr(trl, f"{kind}Config")("out", use_cpu=True, bf16=False, report_to="none", **sizes, **usual)
    hf.set_seed(0)
    getattr(trl, f"{kind}Trainer")(
        hf.AutoModelForCausalLM.from_pretrained(HOME / "tiny"),
        args=args,
        train_dataset=data,
        processing_class=hf.AutoTokenizer.from_pretrained(HOME / "tiny"),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    ).train()


def script(family):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = families.trainer_of(family, "cpu", **sizes, **USUAL | {"learning_rate": 0.1})
    trainer.train_dataset = trainer.train_dataset * 2 + trainer.train_dataset[:1]  # step 3 has one row
    trainer.args.max_steps += 1
    for name, weight in trainer.model.named_parameters():
        weight.data *= "lora_B" not in name
    trainer.train()


def with_no_room_for_the_check():
    def with_rows(usual, batch, rows):
        if batch.inputs is None:  # the rows of a whole step
            raise MemoryError
        return usual(batch, rows)

    wrap(Batch, "with_rows", with_rows)
    swift(1, 8)


DPO = {"task": "rlhf", "data": "both"}
TRAININGS = {
    "sft": lambda: swift(1, 8),
    "sft_with_no_room": with_no_room_for_the_check,
    "sft_in_one_batch": lambda: swift(8, 1),
    "qlora": lambda: swift(2, 4, "--quant_method", "bnb", "--quant_bits", "4", "--bnb_4bit_compute_dtype", "float32"),
    "pretraining": lambda: swift(2, 4, task="pretrain"),
    "dpo": lambda: swift(4, 2, "--rlhf_type", "dpo", **DPO),
    "images": lambda: swift(2, 4, "--attn_impl", "sdpa", data="pictures", model=rig.VISION),
    "script": lambda: script("qwen2_vl"),
    "script_hybrid": lambda: script("linear_attention"),
    "trl_sft": lambda: with_trl("SFT"),
    "trl_dpo": lambda: with_trl("DPO"),
    "ranks_sft": lambda: swift(2, 3),
    "ranks_dpo": lambda: swift(4, 2, "--rlhf_type", "dpo", **DPO),
    "ranks_zero2": lambda: under_zero(2),
    "ranks_zero3": lambda: under_zero(3),
}


def break_attention(runtime, where):
    """On the last rank, in the middle of step 3, which no check precedes."""
    packing = importlib.import_module(f"{runtime}.step.packing")

    def fail(*_):
        raise RuntimeError("broken on purpose")

    def attend(usual, *args, **kwargs):
        output, weights = usual(*args, **kwargs)
        is_due = len(RECORD["pieces"]) == 2 and os.environ.get("RANK", "1") == "1"
        if is_due and isinstance(args[5], packing.PackedMask) and output.requires_grad:
            fail() if where == "forward" else output.register_hook(fail)
        return output, weights

    wrap(packing, "attend", attend)


def attach(way, flaw=None):
    if way == "recipe":
        sys.path.insert(0, str(HOME / "plan"))
        runpy.run_path(str(HOME / "plan/sitecustomize.py"))
    else:
        Attachment(Hooks(guard=Guard(True, True, (), "saved", plan=PLANS[way])))
    runtime = COPY if way == "recipe" else "swiftguard.runtime"
    wrap(importlib.import_module(f"{runtime}.step.run").Stepper, "count", counted)
    log = importlib.import_module(f"{runtime}.attach.reporter").Log
    wrap(log, "try_to_send", heard)
    if flaw:
        break_attention(runtime, flaw)


def counted(usual, stepper, batches, cuts, plan):
    usual(stepper, batches, cuts, plan)
    RECORD["pieces"].append([len(cut.pieces) for cut in cuts])
    RECORD["tokens"] = stepper.tokens


def heard(usual, log, message):
    usual(log, message)
    if type(message).__name__ in ("Refused", "Fault"):
        RECORD["complaints"].append(repr(message))


def recorded(usual, trainer, *args, **kwargs):
    result = usual(trainer, *args, **kwargs)
    numbers = {}
    for entry in trainer.state.log_history:
        for name, value in entry.items():
            if isinstance(value, float | int) and not any(own in name for own in ("time", "second", "speed", "mem")):
                numbers.setdefault(name, {}).setdefault(entry["step"], value)
    weights = {name: getattr(own, "ds_tensor", own) for name, own in trainer.model.named_parameters()}
    moved = {name: own.flatten().tolist() for name, own in weights.items() if "lora_B" in name}  # they start at zero
    record = RECORD | {"numbers": numbers, "moved": moved}
    Path(f"result-{trainer.args.process_index}.json").write_text(json.dumps(record))
    return result


def in_a_fork(training, way, variables):
    if child := os.fork():
        return child
    os.chdir(HOME / training / way)
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    try:
        wrap(hf.Trainer, "train", recorded)
        if way != "typed":
            attach(*way.split("-"))
        TRAININGS[training]()
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def two_ranks():
    shared = {"MASTER_PORT": str(free_ports()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def is_swifts(training):
    return not training.startswith(("trl", "script"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    build.save_text_model(HOME / "tiny", hidden=32, layers=2, vocabulary=2048)
    write_data()
    # Importing ms-swift patches every Trainer, so the others go first.
    for training, way in sorted((own.split(":") for own in sys.argv[1:]), key=lambda run: is_swifts(run[0])):
        if is_swifts(training):
            swift_commands().sft_main  # noqa: B018, so that the forks share the import
        (HOME / training / way).mkdir(parents=True)
        for child in [in_a_fork(training, way, own) for own in (two_ranks() if "ranks" in training else [{}])]:
            os.waitpid(child, 0)
