"""python check_timer.py own|users ROWS STEPS: a Trainer under a recipe's plan. It prints its times, as JSON."""

import json
import random
import sys
import time

import torch
import transformers as hf
from swiftguard_runtime.attach.start import Start
from swiftguard_runtime.check.during import Vetter
from swiftguard_runtime.patches import wrap

VOCABULARY = 4096
seconds = {"before": 0.0, "during": 0.0}


def timing(name):
    def timed(original, *args):
        began = time.process_time()
        result = original(*args)
        seconds[name] += time.process_time() - began
        return result

    return timed


class WithZLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        normalisers = outputs.logits[:, :-1].logsumexp(-1)[inputs["labels"][:, 1:] >= 0]
        return outputs.loss + 1e-4 * normalisers.square().sum() / num_items_in_batch


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


loss, rows_a_step, steps = sys.argv[1:]
wrap(Start, "prepare", timing("before"))
wrap(Vetter, "vet", timing("during"))
draw = random.Random(0)
lengths = (min(1024, 8 + int(draw.lognormvariate(5.1, 0.6))) for _ in range(4000))
rows = [{"input_ids": draw.choices(range(1, VOCABULARY), k=length)} for length in lengths]
sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
hf.set_seed(0)
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
batch = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": int(rows_a_step) // 8}
arguments = hf.TrainingArguments("out", max_steps=int(steps), use_cpu=True, **batch, **quiet)
trainer = (WithZLoss if loss == "users" else hf.Trainer)(model, arguments, collate, rows)
began = time.process_time()
trainer.train()
print(json.dumps({"all": time.process_time() - began, **seconds}))
