"""The Trainer script of `gpu_check.py`: LoRA on a Llama with random weights, and one long row in step 6 of 8."""

import json
import os
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

WINDOW, STEPS, LONG_STEP = 32, 8, 6
GIB = 1 << 30


@dataclass
class Shape:
    width: int
    depth: int
    vocabulary: int
    long_row: int
    fragment: bool = False


class Fragmenter(TrainerCallback):
    """Leaves 3.5 GiB of holes of 512 MiB in one segment, then asks for 3 GiB in one piece."""

    def on_step_begin(self, args, state, control, **_):
        def block(size):
            return torch.empty(size, dtype=torch.uint8, device=args.device)

        torch.cuda.empty_cache()
        block(7 * GIB)
        kept = [block(GIB // 2) for _ in range(14)][::2]
        block(3 * GIB)
        del kept


def collate(rows):
    def padded(filler):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=filler)

    return {"input_ids": padded(0), "labels": padded(-100)}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def main():
    shape, args = HfArgumentParser((Shape, TrainingArguments)).parse_args_into_dataclasses()
    torch.manual_seed(0)
    lengths = [shape.long_row if row == WINDOW * (LONG_STEP - 1) else 16 for row in range(WINDOW * STEPS)]
    rows = [{"input_ids": torch.randint(1, shape.vocabulary, (length,)).tolist()} for length in lengths]
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.width // 64,
        use_cache=False,
    )
    on_gpu = args.device.type == "cuda"
    with args.device:
        model = LlamaForCausalLM(config).to(torch.bfloat16 if on_gpu else torch.float32)
    model.enable_input_require_grads()
    parameters = model.num_parameters()
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    trainer = InOrder(model, args, collate, rows, callbacks=[Fragmenter()] * shape.fragment)
    trainer.train()
    result = {
        "parameters": parameters,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
    if on_gpu:
        free, total = torch.cuda.mem_get_info()
        result |= {
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "outside": total - free - torch.cuda.memory_reserved(),
        }
    with open(os.path.join(args.output_dir, "result.json"), "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main()
