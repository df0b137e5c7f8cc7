"""python splits.py PACKAGE CASE...: one training at batch 4 × 1, and again at 1 × 4, for each case.

A case is JSON: a method and its options. TRL's are set in code, and changed by a recipe's `override_arguments`.
Writes splits.json: for each case, how far the gradients are apart, and what the rules say of the live trainer.
"""

import json
import shutil
import sys
from importlib import import_module

import torch
import transformers
from safetensors.torch import load_file, save_file

from swiftguard.runtime.attach.arguments import override_arguments
from swiftguard.runtime.shared.traits import BATCH, why_not
from swiftguard.runtime.trainers import rollouts

STEPS = 2
MESSAGES = [
    [{"role": "user", "content": f"count {n}"}, {"role": "assistant", "content": " ".join(map(str, range(n)))}]
    for n in (2, 5, 20, 60, 3, 9, 30, 7)
]
CHAT = "{% for message in messages %}{{ message.content }} {% endfor %}"
gradients = []
rewarded = []
trainers = []


def generate(model, input_ids=None, *_, **options):
    """Of unequal lengths, which a random model's answers never are."""
    config = options.get("generation_config") or model.generation_config
    end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    new = torch.randint(100, 2000, (len(input_ids), 16))
    for row in new:
        length = int(torch.randint(2, 15, ()))
        row[length] = end
        row[length + 1 :] = end if config.pad_token_id is None else config.pad_token_id
    sequences = torch.cat([input_ids, new], 1)
    as_output = options.get("return_dict_in_generate") or config.return_dict_in_generate
    return transformers.generation.GenerateDecoderOnlyOutput(sequences) if as_output else sequences


def reward(completions, **_):
    rewarded.append(len(completions))
    return [float(len(str(text)) % 7) for text in completions]


class Reward:
    def __init__(self, *_, **__):
        self.function = reward

    def __call__(self, completions, **_):
        return self.function(completions)


def note_the_gradient(handler, args, state, control):
    gradients.append(torch.cat([p.grad.flatten() for p in handler.model.parameters() if p.grad is not None]))
    return control


def note_the_trainer(trainer, *args, original=transformers.Trainer.train, **kwargs):
    trainers.append(trainer)
    return original(trainer, *args, **kwargs)


def make_a_teacher():
    shutil.copytree("tiny", "teacher")
    torch.manual_seed(1)
    weights = {name: w + 0.02 * torch.randn_like(w) for name, w in load_file("tiny/model.safetensors").items()}
    save_file(weights, "teacher/model.safetensors", {"format": "pt"})


def train_in_swift(batch, method, options):
    is_new = import_module("swift").__version__ >= "4"
    modules = ("arguments", "pipelines", "rewards") if is_new else ("llm", "llm", "plugin")
    arguments, pipelines, rewards = (import_module(f"swift.{name}") for name in modules)
    rewards.orms["spread"] = Reward
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps({"messages": messages}) + "\n" for messages in MESSAGES)
    own = {"reward_funcs": ["spread"], "num_generations": 4, "max_completion_length": 16, **options}
    if method == "gkd":
        own = {"teacher_model": "./teacher", "teacher_model_type": "llama", **options}
    if is_new and "loss_type" in own:
        own["loss_type"] = [own["loss_type"]]
    if "steps_per_generation" in own:
        own["steps_per_generation"] *= 4 // batch
    model = {"model": "./tiny", "model_type": "llama", "template": "qwen", "torch_dtype": "float32", "lora_dropout": 0}
    data = {"dataset": ["rows.jsonl"], "use_hf": True, "check_model": False, "dataloader_num_workers": 0}
    pipelines.rlhf_main(arguments.RLHFArguments(rlhf_type=method, **model, **data, **common(batch), **own))


def train_in_trl(batch, method, options):
    from datasets import Dataset

    module = import_module("trl.experimental.gkd" if method == "gkd" else "trl")
    name = method.title() if method == "distillation" else method.upper()
    rows = [{"messages": messages} if method == "gkd" else {"prompt": messages[0]["content"]} for messages in MESSAGES]
    own = {} if method == "gkd" else {"max_completion_length": 16}
    if method in ("grpo", "rloo"):
        own["num_generations"] = 4
        parts = {"reward_funcs": reward}
    else:
        parts = {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained("teacher", dtype=torch.float32)}
    kind = transformers.Trainer
    methods = {method: getattr(kind, method) for method in ("__init__", "train", "evaluate", "predict")}
    split = ("per_device_train_batch_size", "gradient_accumulation_steps")
    override_arguments({key: common(batch)[key] for key in split}, **{key: common(4)[key] for key in split})
    getattr(module, f"{name}Trainer")(
        model=transformers.AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32),
        processing_class=transformers.AutoTokenizer.from_pretrained("tiny", padding_side="left", chat_template=CHAT),
        args=getattr(module, f"{name}Config")(**common(4), bf16=False, **own, **options),
        train_dataset=Dataset.from_list(rows),
        **parts,
    ).train()
    for method, original in methods.items():
        setattr(kind, method, original)


def common(batch):
    split = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
    steps = {"max_steps": STEPS, "max_grad_norm": 0.0, "optim": "sgd", "learning_rate": 1e-3}
    return {**split, **steps, "output_dir": "out", "use_cpu": True, "save_strategy": "no", "report_to": ["none"]}


def compare(train, method, **options):
    runs = []
    for batch in (4, 1):
        gradients.clear()
        rewarded.clear()
        train(batch, method, options)
        runs.append((torch.cat(gradients), list(rewarded)))
    (typed, typed_rewards), (split, split_rewards) = runs
    return {
        "distance": float((typed - split).norm() / typed.norm()),
        "rewarded": [typed_rewards, split_rewards],
        "generates": rollouts.generates(trainers[-1]),
        "why_batch_stays": why_not(BATCH, rollouts.traits_of(trainers[-1])),
    }


package, *cases = sys.argv[1:]
make_a_teacher()
transformers.GenerationMixin.generate = generate
transformers.trainer_callback.CallbackHandler.on_pre_optimizer_step = note_the_gradient
transformers.Trainer.train = note_the_trainer
found = {case: compare(train_in_trl if package == "trl" else train_in_swift, **json.loads(case)) for case in cases}
with open("splits.json", "w") as file:
    json.dump(found, file)
