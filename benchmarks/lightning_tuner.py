"""Lightning's Tuner on the model and rows of a workload of `peers.py`: LoRA of the same rank, the rows in order.

It has its own training loop, so its losses are not comparable with ms-swift's. It prints one line for each step.
"""

import json
import sys

import lightning
import torch
from lightning.pytorch.tuner import Tuner
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

TEMPLATE_TOKENS = 14  # what ms-swift's chat template adds to a row


class Module(lightning.LightningModule):
    def __init__(self, train_file, validation_file, batch_size, eval_batch_size):
        super().__init__()
        self.batch_size, self.eval_batch_size = batch_size, eval_batch_size
        self.tokenizer = AutoTokenizer.from_pretrained("tiny")
        self.model = get_peft_model(
            AutoModelForCausalLM.from_pretrained("tiny"), LoraConfig(target_modules="all-linear")
        )
        self.rows = self.read(train_file)
        self.validation_rows = self.read(validation_file) if validation_file else []

    def read(self, path):
        with open(path) as file:
            texts = [" ".join(turn["content"] for turn in json.loads(line)["messages"]) for line in file]
        encoded = ([1] * TEMPLATE_TOKENS + ids for ids in self.tokenizer(texts)["input_ids"])
        return [{"input_ids": ids, "labels": ids} for ids in encoded]

    def loader(self, rows, size):
        return torch.utils.data.DataLoader(rows, size, collate_fn=DataCollatorForSeq2Seq(self.tokenizer))

    def train_dataloader(self):
        return self.loader(self.rows, self.batch_size)

    def val_dataloader(self):
        return self.loader(self.validation_rows, self.eval_batch_size) if self.validation_rows else []

    def training_step(self, batch, _):
        return self.model(**batch).loss

    def validation_step(self, batch, _):
        return self.model(**batch).loss

    def on_train_batch_end(self, *_):
        print(f"step at batch {self.batch_size}", flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW((weight for weight in self.parameters() if weight.requires_grad), lr=1e-4)


def main(train_file, validation_file, batch_size, eval_batch_size):
    module = Module(train_file, validation_file, int(batch_size), int(eval_batch_size))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    Tuner(trainer).scale_batch_size(module, mode="binsearch")
    print("tuned", flush=True)
    trainer.fit(module)


if __name__ == "__main__":
    main(*sys.argv[1:])
