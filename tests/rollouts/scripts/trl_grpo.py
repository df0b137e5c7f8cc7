"""A user's GRPO script for TRL. It leaves its log where ms-swift would."""

import json
from pathlib import Path

import sampling
import transformers
import trl
from datasets import Dataset

(args,) = transformers.HfArgumentParser(trl.GRPOConfig).parse_args_into_dataclasses()
trainer = trl.GRPOTrainer(
    model="./tiny",
    processing_class=transformers.AutoTokenizer.from_pretrained("./tiny", padding_side="left"),
    args=args,
    train_dataset=Dataset.from_list([{"prompt": f"count {row}"} for row in range(16)]),
    reward_funcs=sampling.reward,
)
trainer.train()
if trainer.is_world_process_zero():
    Path(args.output_dir, "v0").mkdir(parents=True, exist_ok=True)
    Path(args.output_dir, "v0/logging.jsonl").write_text("\n".join(map(json.dumps, trainer.state.log_history)))
