"""python families.py DEVICE CASE ...: for tiny models, what the check says of packing, and what packing does.

The rows are far longer than the check's, and than any window.
"""

import functools
import json
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from swiftguard.runtime.check.before import Checker
from swiftguard.runtime.check.comparing import Comparer
from swiftguard.runtime.check.observing import Observer
from swiftguard.runtime.patches import replaced
from swiftguard.runtime.shared.plan import Budget, Plan
from swiftguard.runtime.step import attention
from swiftguard.runtime.step.batches import Batch
from swiftguard.runtime.step.pieces import Cut
from swiftguard.runtime.step.run import Stepper
from swiftguard.runtime.step.splitter import Splitter
from swiftguard.runtime.trainers.hf import TrainerAdapter

IMAGE, START = 250, 251
LENGTHS = (60, 23, 41, 17, 12, 49, 35, 20)
IDS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = IDS | SIZES | {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 19}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_experts": 4}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START}
CLIP = SIZES | {"image_size": 8, "patch_size": 4}
DEEPSTACK = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "llama": ("Llama", TEXT),
    "gpt2": (
        "GPT2",
        IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    ),
    "window": ("Mistral", TEXT | WINDOW),
    "soft_capping": ("Gemma2", TEXT | WINDOW | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    "sinks": ("GptOss", TEXT | WINDOW | {"num_local_experts": 4, "attn_implementation": "eager"}),
    "experts": ("Qwen3Moe", TEXT | EXPERTS),
    "latent": ("DeepseekV3", IDS | SIZES | LATENT | {"num_key_value_heads": 4}),
    "qwen2_vl": (
        "Qwen2VL",
        QWEN_IDS | {"text_config": TEXT | MROPE, "vision_config": TOWER | {"embed_dim": 16, "hidden_size": 32}},
    ),
    "qwen3_vl": ("Qwen3VL", QWEN_IDS | {"text_config": TEXT | MROPE, "vision_config": TOWER | DEEPSTACK}),
    "llava": ("Llava", {"text_config": TEXT, "vision_config": CLIP, "image_token_index": IMAGE}),
    "balanced_experts": ("Qwen3Moe", TEXT | EXPERTS | {"output_router_logits": True}),
    "linear_attention": ("Qwen3Next", TEXT | EXPERTS | HYBRID),
    "convolutions": ("Lfm2", TEXT | {"layer_types": ["conv", "full_attention"]}),
    "chunks": ("Llama4Text", TEXT | {"attention_chunk_size": 19, "intermediate_size_mlp": 64, "num_local_experts": 2}),
    "dynamic_rope": ("Llama", TEXT | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "images_seen_both_ways": (
        "Gemma3",
        {"text_config": TEXT, "vision_config": CLIP, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
    ),
}
FAMILIES |= {f"deep_{name}": (kind, values | {"num_hidden_layers": 4}) for name, (kind, values) in FAMILIES.items()}


def row(prefix, length):
    ids = torch.randint(3, 240, (length,)).tolist()
    pictures = {}
    if prefix.endswith("VL"):
        pictures = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    elif prefix in ("Llava", "Gemma3"):
        pictures = {"pixel_values": torch.randn(1, 3, 8, 8)}
    ids[1 : 6 if pictures else 1] = [START, *[IMAGE] * 4] if pictures else []
    return {"input_ids": ids, "labels": [-100] * 6 + ids[6:], **pictures}


def trainer_of(name, device, *, is_lora=True, side="right", reentrant=False, **arguments):
    def collate(rows):
        def padded(key, value):
            own = [torch.tensor(row[key]) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=value, padding_side=side)

        batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0].keys() - {"input_ids", "labels"}}
        ids = padded("input_ids", 0)
        kinds = {"Qwen2VL": "mm_token_type_ids", "Qwen3VL": "mm_token_type_ids", "Gemma3": "token_type_ids"}
        batch |= {kinds[prefix]: (ids == IMAGE).int()} if prefix in kinds else {}
        return batch | {"input_ids": ids, "labels": padded("labels", -100), "attention_mask": (ids != 0).long()}

    torch.manual_seed(0)
    prefix, values = FAMILIES[name]
    config = getattr(hf, f"{prefix}Config")(**json.loads(json.dumps(values)))
    kind = hf.AutoModelForImageTextToText if "vision_config" in values else hf.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation=values.get("attn_implementation", "sdpa"))
    if is_lora:
        adapters = LoraConfig(target_modules=r"(?!.*vis).*\.(._proj|c_attn)", init_lora_weights=False)
        model = get_peft_model(model, adapters)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    args = hf.TrainingArguments(
        tempfile.mkdtemp(dir="."),
        use_cpu=device == "cpu",
        bf16=device != "cpu",
        report_to=[],
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **arguments,
    )
    return hf.Trainer(model, args, data_collator=collate, train_dataset=[row(prefix, n) for n in LENGTHS])


def stepper_of(trainer):
    trainer.model_wrapped = trainer.accelerator.prepare(trainer.model)
    return Stepper(TrainerAdapter(trainer))


def step(stepper, plan, rows):
    """Of two micro-batches: the loss and the gradient, and the logits of each piece."""
    trainer = stepper.trainer
    trainer.model.zero_grad()
    batches = [Batch.of(own, trainer.data_collator, stepper.reach) for own in (rows[:4], rows[4:])]
    _, call = stepper.adapter.fetch([batch.inputs for batch in batches])
    cuts = Splitter(stepper.adapter, stepper).cuts(batches, plan) if plan.budget else map(Cut.whole, batches)
    logits = []
    with trainer.model.get_output_embeddings().register_forward_hook(lambda *own: logits.append(own[2].detach())):
        losses = stepper.run_step(list(filter(None, cuts)), plan, call)
    gradients = [weight.grad.flatten() for weight in trainer.model.parameters() if weight.grad is not None]
    return sum(losses), torch.cat(gradients), logits


def waits_in(stepper, plan):
    """The file of each call by which a step makes the host wait for the card, by torch's own count."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step(stepper, plan, stepper.trainer.train_dataset)
        torch.cuda.set_sync_debug_mode("default")
    return [warning.filename for warning in caught if "called a synchronizing" in str(warning.message)]


def examine(trainer):
    stepper = stepper_of(trainer)
    checker = Checker(Comparer(Observer(stepper, lambda _: None)), Plan())
    check = checker.with_parts(checker.check(None), ["packing"])
    assert not (checker.fault or check.inconclusive), checker.fault or check.inconclusive
    if check.savers["packing"]:
        return {"refusal": check.savers["packing"]}
    rows = trainer.train_dataset
    plan = Plan(check.weighting, Budget(), tokens=140, packing=True)
    typed_loss, typed, _ = step(stepper, Plan(), rows)
    seen = []
    kernels = []
    layer = next(own for name, own in trainer.model.named_modules() if "vis" not in name and name.endswith(".mlp"))
    counted = replaced(attention, _at_once=lambda *own, usual=attention._at_once: kernels.append(1) or usual(*own))
    with counted, layer.register_forward_pre_hook(lambda _, own: seen.append(own[0].shape[:-1].numel())):
        loss, packed, pieces = step(stepper, plan, rows)
    other = rows[1] | {"input_ids": [*rows[1]["input_ids"][:6], *reversed(rows[1]["input_ids"][6:])]}
    before, after = (step(stepper, Plan(packing=True), [rows[0], own, *rows[2:]])[2][0] for own in (rows[1], other))
    found = {
        "loss_gap": abs(float(loss / typed_loss) - 1),
        "gap": float((packed - typed).norm() / typed.norm()),
        "pieces": len(pieces),
        "tokens": sum(seen) * len(pieces) // len(seen),  # checkpointing runs each piece twice
        "moved": (after - before).abs().amax((1, 2)).tolist(),
        "kernels": len(kernels),
    }
    if trainer.args.device.type == "cuda":
        found["waits"] = waits_in(stepper, plan)
        with layer.register_forward_pre_hook(lambda _, own: own[0].sum().item() and None):
            found["waits_with_one_in_a_layer"] = waits_in(stepper, plan)
    return found | {"refusal": stepper.packing.refusal}


def leaking(device):
    """Each token gets a little of the one before, so that a row's first reads the last of another."""
    trainer = trainer_of("llama", device)
    mlp = trainer.model.get_base_model().model.layers[0].mlp
    usual = mlp.forward
    mlp.forward = lambda hidden: usual(hidden + 1e-9 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)))
    return trainer


def labels_on_padding(device):
    trainer = trainer_of("llama", device, side="left")
    for own in trainer.train_dataset:
        own["labels"] = own["input_ids"]
    return trainer


CASES = {
    **{name: functools.partial(trainer_of, name) for name in FAMILIES},
    "full": functools.partial(trainer_of, "llama", is_lora=False),
    "reentrant": functools.partial(trainer_of, "llama", reentrant=True),
    "left_padding": functools.partial(trainer_of, "window", side="left"),
    "a_leak_within_rounding": leaking,
    "labels_on_padding": labels_on_padding,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[2:]:
        try:
            result = examine(CASES[case](sys.argv[1]))
        except Exception:
            result = {"error": traceback.format_exc()}
        Path(f"{case}.json").write_text(json.dumps(result))
