"""An ordinary transformers.Trainer script, with nothing of swiftguard in it."""

import json
from dataclasses import dataclass

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class DataArguments:
    model_name_or_path: str
    train_file: str
    max_seq_length: int = 8192


def build_trainer(data, args):
    tokenizer = AutoTokenizer.from_pretrained(data.model_name_or_path)
    with open(data.train_file) as file:
        texts = [" ".join(turn["content"] for turn in json.loads(line)["messages"]) for line in file]
    encoded = tokenizer(texts, truncation=True, max_length=data.max_seq_length)["input_ids"]
    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(data.model_name_or_path),
        args=args,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in encoded],
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )


if __name__ == "__main__":
    trainer = build_trainer(*HfArgumentParser((DataArguments, TrainingArguments)).parse_args_into_dataclasses())
    trainer.train()
    trainer.save_state()
