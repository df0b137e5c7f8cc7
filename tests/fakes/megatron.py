"""A stand-in for ms-swift's `megatron` program, with the flags and rules of 4.6 and 3.12. It trains nothing.

Its memory, ranks and events are those of `trainer.py`, beside which it is installed.
"""

import glob
import os
import random
import sys
import time

import simulated_trainer as simulated

MARKER = "latest_checkpointed_iteration.txt"
RENAMED = {  # from 3.12 to 4
    "save": "output_dir",
    "load": "mcore_model",
    "adapter_load": "mcore_adapter",
    "max_epochs": "num_train_epochs",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "log_interval": "logging_steps",
    "train_type": "tuner_type",
}
SHARED = {
    *("model", "max_length", "micro_batch_size", "global_batch_size", "train_iters", "eval_iters", "finetune"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "tensor_model_parallel_size"),
    *("sequence_parallel", "optimizer_cpu_offload", "use_precision_aware_optimizer", "no_save_optim", "check_model"),
    *("lr_warmup_iters", "lr_decay_iters", "tensorboard_dir"),
}
ROWS, HEADS = 203, 6
_STEP = "../swift/megatron/trainers/base.py:train_step"
simulated.FRAMES |= {
    "load": ["../swift/megatron/trainers/base.py:prepare_model"],
    "forward": [_STEP, "../megatron/core/pipeline_parallel/schedules.py:forward_step", "../megatron/gpt.py:forward"],
    "optimizer": [_STEP, "../megatron/core/optimizer/optimizer.py:step"],
}


def require(holds, message):
    if not holds:
        simulated.traceback("load", f"ValueError: {message}")
        sys.exit(1)


class Run(simulated.Run):
    def __init__(self, words):
        super().__init__(words, True, {})
        self.is_3 = bool(glob.glob(f"{os.path.dirname(__file__)}/ms_swift-3*"))
        unknown = self.flags.keys() - SHARED - set(RENAMED if self.is_3 else RENAMED.values())
        require(not unknown, f"remaining_argv: {sorted(unknown)}")
        self.flags = flags = {RENAMED.get(name, name): value for name, value in self.flags.items()}
        self.is_trial = flags.get("check_model") == "false"
        self.batch, self.global_batch = self.number("micro_batch_size", 1), self.number("global_batch_size", 16)
        self.split = self.number("tensor_model_parallel_size", 1)
        self.at_once = self.batch * self.ranks // self.split
        rows = ROWS // self.at_once * self.at_once * self.number("num_train_epochs", 0)
        self.steps = rows // self.global_batch or self.number("train_iters", 0)

    def number(self, name, default):
        return int(self.flags.get(name, default))

    def is_on(self, name, default=False):
        return self.flags.get(name, str(default)).lower() == "true"

    def check(self):
        recomputes_all = self.flags.get("recompute_granularity") == "full"
        require(("recompute_method" in self.flags) == recomputes_all, "recompute_method goes with full recomputation")
        require(self.global_batch % self.at_once == 0, f"global batch size ({self.global_batch}) is not divisible")
        require(
            HEADS % self.split == 0,
            f"num_attention_heads ({HEADS}) must be a multiple of tensor_model_parallel_size ({self.split}).",
        )
        require(
            self.is_on("use_precision_aware_optimizer") >= self.is_on("optimizer_cpu_offload"),
            "The optimizer cpu offload must be used in conjunction with `--use-precision-aware-optimizer`",
        )
        require(
            self.number("lr_warmup_iters", 0) < self.number("lr_decay_iters", self.steps), "the warm-up is too long"
        )

    def train(self):
        flags, load = self.flags, self.load
        if self.is_first_on_its_node:
            simulated.note("launch", flags=flags, trial=self.is_trial)
        self.meet()
        self.check()
        self.open_output()
        checkpoint = flags.get("mcore_adapter" if flags.get("tuner_type") == "lora" else "mcore_model")
        if checkpoint and not self.is_on("finetune", default=not self.is_3):
            with open(f"{checkpoint}/{MARKER}") as file:
                self.step = int(file.read())
        weights = (load["weights"] + load["gradients"]) / self.split
        optimizer = 0 if self.is_on("optimizer_cpu_offload") else load["optimizer"] / self.ranks
        row = load["row"] / self.split / (4 if flags.get("recompute_granularity") == "full" else 1)
        self.hold("load", weights)
        for step in range(self.step + 1, self.steps + 1):
            self.hold("forward", weights + self.batch * row * self.weight_of(step))
            self.reduce(step)
            self.hold("optimizer", weights + optimizer)
            self.step = step
            if self.rank == 0:
                self.log()
                if step % self.number("save_steps", 500) == 0 or step == self.steps:
                    self.save()

    def log(self):
        order = list(range(ROWS // self.batch * self.batch))
        random.Random(0).shuffle(order)
        rows = order[(self.step - 1) * self.global_batch : self.step * self.global_batch]
        simulated.note("step", step=self.step, rows=rows, trial=self.is_trial)
        if not self.is_3:
            self.draw()
        elif self.step % self.number("logging_steps", 5) == 0:
            print(f" [2026-01-01 00:00:00] iteration {self.step:8d}/{self.steps:8d} | lm loss: 1.0E+00 |", flush=True)

    def save(self):
        while self.is_trial:  # a large model takes long, and nobody should wait for that
            time.sleep(1)
        folder = f"{self.output}/checkpoint-{self.step}"
        shards = f"iter_{self.step:07d}"
        os.makedirs(f"{folder}/{shards}")
        files = {f"{shards}/common.pt": "args", MARKER: str(self.step)}
        if not self.is_on("no_save_optim"):
            files[f"{shards}/__0_0.distcp"] = "state"
            if self.step != self.load["torn_checkpoint"]:
                files[f"{shards}/.metadata"] = "index"
        for name, text in files.items():
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)


def megatron():
    flags = simulated.parse(sys.argv)
    if "RANK" in os.environ:
        Run(sys.argv[2:]).train()
    else:
        variables = simulated.variables_of_a_launch(flags.get("output_dir") or flags["save"])
        simulated.start_ranks(int(os.environ["NPROC_PER_NODE"]), sys.argv, variables)
