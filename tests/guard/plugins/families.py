"""Run by the trainer's Python. For tiny models of several families it prints, as JSON, what the check says of each
saver, and how far a whole gradient with that saver alone is from the typed one."""

import functools
import json
import sys
import tempfile

import torch
import transformers
from peft import LoraConfig, get_peft_model

from swiftguard.runtime.check.before import Checker
from swiftguard.runtime.check.comparing import Comparer
from swiftguard.runtime.check.observing import Observer
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.step import slices
from swiftguard.runtime.step.batches import Batch
from swiftguard.runtime.step.pieces import Cut
from swiftguard.runtime.step.run import Stepper
from swiftguard.runtime.trainers.hf import TrainerAdapter

IMAGE, START = 250, 251
TEXT = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # so that soft-capping bends the logits
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_experts": 4}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
CLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "llama": ("Llama", TEXT),
    "mistral": ("Mistral", TEXT | {"sliding_window": 5}),
    "qwen3": ("Qwen3", TEXT | {"head_dim": 8}),
    "gemma2": ("Gemma2", TEXT | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 50.0}),
    "cohere": ("Cohere", TEXT | {"logit_scale": 0.25}),
    "granite": ("Granite", TEXT | {"logits_scaling": 4.0}),
    "phi3": ("Phi3", TEXT),
    "qwen3_moe": ("Qwen3Moe", TEXT | EXPERTS),
    "qwen3_moe, balanced": ("Qwen3Moe", TEXT | EXPERTS | {"output_router_logits": True}),
    "qwen3_5": ("Qwen3_5", TEXT | LINEAR | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}),
    "qwen2_vl": (
        "Qwen2VL",
        {
            "text_config": TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}},
            "vision_config": {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
            "image_token_id": IMAGE,
            "vision_start_token_id": START,
        },
    ),
    "llava": (
        "Llava",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": CLIP | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
            "image_token_index": IMAGE,
        },
    ),
}
FAMILIES = {name: own for name, own in FAMILIES.items() if hasattr(transformers, f"{own[0]}Config")}  # some are new
SAVERS = {"chunked_loss": True, "attention": "sdpa", "detached_tower": True, "tiled_mlp": True}


def row(name, length):
    ids = torch.randint(3, 240, (length,)).tolist()
    pictures = {
        "qwen2_vl": {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])},
        "llava": {"pixel_values": torch.randn(1, 3, 8, 8)},
    }.get(name, {})
    ids[1 : 6 if pictures else 1] = [START, *[IMAGE] * 4] if pictures else []
    return {"input_ids": ids, "labels": [-100] * 6 + ids[6:], **pictures}


def collate(rows):
    def padded(name, value):
        own = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=value)

    batch = {name: torch.cat([row[name] for row in rows]) for name in rows[0].keys() - {"input_ids", "labels"}}
    ids = padded("input_ids", 0)
    kinds = {"mm_token_type_ids": (ids == IMAGE).int()} if "image_grid_thw" in batch else {}
    return batch | kinds | {"input_ids": ids, "labels": padded("labels", -100), "attention_mask": (ids != 0).long()}


def model_of(name, tuning, lora=(), dtype=torch.float32, is_reentrant=False):
    torch.manual_seed(0)
    prefix, values = FAMILIES[name]
    suffix = "ForConditionalGeneration" if "vision_config" in values else "ForCausalLM"
    family = getattr(transformers, prefix + suffix)
    model = family._from_config(family.config_class(**values), attn_implementation="eager").to(dtype)
    if tuning != "full":
        targets = r"(?!.*vis).*\.(o_proj|down_proj)" + "|lm_head" * (tuning == "lora with the head")
        model = get_peft_model(
            model, LoraConfig(**{"target_modules": targets, "init_lora_weights": False, **dict(lora)})
        )
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.enable_input_require_grads()
    return model


def adapter_of(name, tuning, kind=transformers.Trainer, model=None, **arguments):
    model = model_of(name, tuning) if model is None else model
    options = {"report_to": [], "remove_unused_columns": False, "dataloader_pin_memory": False, **arguments}
    args = transformers.TrainingArguments(tempfile.mkdtemp(dir="."), **{"use_cpu": True, **options})
    rows = [row(name, length) for length in (40, 23, 31, 17, 12, 29, 35, 20)]
    trainer = kind(model, args, data_collator=collate, train_dataset=rows)
    return TrainerAdapter(trainer)


def gradient(stepper, plan):
    trainer = stepper.trainer
    trainer.model.zero_grad()
    (batch,), call = stepper.adapter.fetch([collate(trainer.train_dataset[:2])])
    (loss,) = stepper.run_step([Cut.whole(Batch(batch, 2, stepper.reach))], plan, call)
    found = [weight.grad.flatten() for weight in trainer.model.parameters() if weight.grad is not None]
    trainer.model.eval()
    cut = Cut.whole(Batch(collate(trainer.train_dataset[2:4]), 2, stepper.reach))
    evaluate = functools.partial(trainer.prediction_step, trainer.model, prediction_loss_only=True)
    ((evaluated, _),) = Stepper(stepper.adapter, evaluation=True).run_step([cut], plan, evaluate)
    return torch.cat([loss[None], evaluated[None], *found]).cpu()


def plan_with(switches):
    """With several slices, several tiles, and layers of both kinds."""
    return Plan(chunk=7, tile=11, spared=(60, 999) if "spared_layers" in switches else None).with_switches(switches)


def examine(adapter, savers=SAVERS, *, also_together=False):
    stepper = Stepper(adapter)
    checker = Checker(Comparer(Observer(stepper, lambda _: None)), Plan())
    check = checker.with_parts(checker.check(None), savers)
    assert not (checker.fault or check.inconclusive), checker.fault or check.inconclusive
    typed = gradient(stepper, Plan())

    def distance(switches):
        stepper.savers.used.clear()
        found = gradient(stepper, plan_with(switches))
        is_switched = adapter.trainer.model.config._attn_implementation == "sdpa"
        assert switches.keys() <= stepper.savers.used | ({"attention"} if is_switched else set()), switches
        return float((found - typed).norm() / typed.norm())

    found = {name: check.savers[name] or distance({name: on}) for name, on in savers.items()}
    if also_together:
        found["together"] = distance({name: on for name, on in savers.items() if not check.savers[name]})
    return found


class Sorting(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.sort(-1).values[..., -1].mean()
        return (loss, outputs) if return_outputs else loss


class AddedAside(torch.autograd.Function):
    """As a router that slips its balancing loss into the backward pass."""

    @staticmethod
    def forward(context, hidden, aside):
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, outer):
        return outer, torch.ones(())


def with_a_loss_aside(adapter):
    mlp = adapter.trainer.model.get_base_model().model.layers[1].mlp
    mlp.forward = lambda hidden, usual=mlp.forward: AddedAside.apply(usual(hidden), 1e-6 * hidden.mean())
    return adapter


def main():
    results = {
        f"{name}: {tuning}": examine(adapter_of(name, tuning))
        for name in FAMILIES
        for tuning in ("lora", "full", *["lora with the head"] * (name == "llama"))
    }
    results["label smoothing"] = examine(adapter_of("llama", "lora", label_smoothing_factor=0.1))
    results["a loss that sorts"] = examine(adapter_of("llama", "lora", Sorting))
    results["a loss aside"] = examine(with_a_loss_aside(adapter_of("llama", "lora")))
    right = slices.EarlyGradient.backward
    slices.EarlyGradient.backward = staticmethod(lambda context, outer, *rest: right(context, outer * 1.01, *rest))
    results["broken on purpose"] = examine(adapter_of("llama", "lora"))
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
