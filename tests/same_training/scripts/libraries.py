"""Cases for in_process.py with TRL and bitsandbytes."""

import functools
import random

import common
import peft
import torch
import transformers as hf
import trl
from datasets import Dataset
from kinds import arguments, llama
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import DPOTrainer, SFTTrainer


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(common.VOCABULARY)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def quantised(options, room_mib=1500):
    """A few features of the embedding are far larger than the rest, as in real models."""
    model = llama()
    model.model.embed_tokens.weight.data[:, :2] *= 8
    model.model.layers[0].input_layernorm.weight.data[:2] *= 1.5
    model.save_pretrained("model")
    config = hf.BitsAndBytesConfig(**options)
    model = hf.AutoModelForCausalLM.from_pretrained("model", quantization_config=config, device_map="cpu")
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trainer = hf.Trainer(model, arguments(learning_rate=1.0), common.collate, common.mixed_rows())
    return trainer, {"room_mib": room_mib}


def sft(model=llama, mib=1.0, **more):
    rows = Dataset.from_list([{"input_ids": row["input_ids"]} for row in common.mixed_rows(64)])
    args = arguments(trl.SFTConfig, **{"bf16": False, "gradient_checkpointing": False, "max_steps": 4} | more)
    return SFTTrainer(model(), args, train_dataset=rows, processing_class=tokenizer()), {"mib": mib}


def experts():
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
    return common.model_of(hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig, router_aux_loss_coef=0.0, **sizes)


def dpo():
    draw = random.Random(0)

    def text(most):
        return "".join(f" w{draw.randrange(2, 128)}" for _ in range(draw.randint(3, most)))

    rows = Dataset.from_list([{"prompt": text(10), "chosen": text(70), "rejected": text(30)} for _ in range(32)])
    args = arguments(trl.DPOConfig, bf16=False, gradient_checkpointing=False, eval_strategy="epoch")
    trainer = DPOTrainer(llama(), llama(), args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer())
    return trainer, {}


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
CASES = {
    "four_bits": functools.partial(quantised, FOUR_BITS),
    "eight_bits": functools.partial(quantised, {"load_in_8bit": True}),
    "eight_bits_that_fit": functools.partial(quantised, {"load_in_8bit": True}, 0),
    "packed_rows": functools.partial(sft, packing=True, max_length=192),
    "wrapped_rows": functools.partial(sft, packing=True, packing_strategy="wrapped", max_length=128),
    "padding_free": functools.partial(sft, padding_free=True, max_length=None, mib=1.5),
    "experts_in_bfloat16": functools.partial(sft, experts, bf16=True),
    "dpo": dpo,
}
