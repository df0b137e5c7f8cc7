"""A Trainer script that classifies rows, nearly all of which are of one class. CLASS_WEIGHT is that of the other.

The long row of late.jsonl is of the other, so the step that is too heavy is one in which the weights matter.
"""

import json
import os

import torch
from train import DataArguments, build_trainer
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


def weighted(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(
        outputs.logits, labels, torch.tensor([1, float(os.environ["CLASS_WEIGHT"])])
    )


data, args = HfArgumentParser((DataArguments, TrainingArguments)).parse_args_into_dataclasses()
texts = build_trainer(data, args).train_dataset
rows = [{"input_ids": text["input_ids"], "label": int(place % 18 == 10)} for place, text in enumerate(texts)]
trainer = Trainer(
    model=AutoModelForSequenceClassification.from_pretrained(data.model_name_or_path),
    args=args,
    train_dataset=rows,
    data_collator=DataCollatorWithPadding(AutoTokenizer.from_pretrained(data.model_name_or_path)),
    compute_loss_func=weighted if "CLASS_WEIGHT" in os.environ else None,
)
trainer.train()
print("result", json.dumps({"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}))
