"""TRL's own trainers, whose metrics read the logits. All that they log is printed at the end."""

import json
import sys

import datasets
import peft
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

kind = sys.argv.pop(1)
(args,) = trl.TrlParser({"sft": trl.SFTConfig, "dpo": trl.DPOConfig}[kind]).parse_args_and_config()
with open("long-pairs.jsonl") as file:
    rows = [(*(turn["content"] for turn in row["messages"]), row["rejected_response"]) for row in map(json.loads, file)]
if kind == "sft":
    data = [{"text": f"{prompt} {chosen} {rejected}"} for prompt, chosen, rejected in rows]
else:
    data = [{"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"} for prompt, chosen, rejected in rows]
set_seed(0)
trainer = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer}[kind](
    peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained("small"), peft.LoraConfig(target_modules=["q_proj", "lm_head"])
    ),
    args=args,
    train_dataset=datasets.Dataset.from_list(data),
    processing_class=AutoTokenizer.from_pretrained("small"),
)
trainer.train()
print("result", json.dumps({"logged": [entry for entry in trainer.state.log_history if "loss" in entry]}))
