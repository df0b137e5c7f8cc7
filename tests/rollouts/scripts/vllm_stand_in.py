"""In the place of a colocated vLLM that sleeps between rollouts. The trainers' own code drives it.

It draws from a random state of its own, as vLLM does, and nothing may read its tensors while it sleeps.
"""

import os
import random
import sys
import types
from importlib import import_module
from types import SimpleNamespace

import sampling
import torch


class Unmapped(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *_, **__):
        print(f"vLLM's memory was read, by {function}", flush=True)
        os._exit(1)


class LLM:
    __module__ = "vllm"

    def __init__(self, **_):
        self.cache = torch.zeros(4).as_subclass(Unmapped)
        self.is_sleeping = False
        self._draw = random.Random(sampling.rank())

    def __getattr__(self, name):
        if name not in ("llm_engine", "model_executor", "driver_worker", "model_runner", "model"):
            raise AttributeError(name)
        return self

    def sleep(self, level=1):
        self.is_sleeping = True

    def wake_up(self, tags=None):
        self.is_sleeping = tags == ["weights"]

    def load_weights(self, *_):
        pass

    reset_prefix_cache = reset_mm_cache = collective_rpc = load_weights

    def sample(self):
        """Some tokens, and their log-probabilities, which are near a random model's."""
        assert not self.is_sleeping
        longest = sampling.LONGEST["tokens"]
        tokens = [self._draw.randrange(100, 2000) for _ in range(self._draw.randrange(longest * 3 // 4, longest))]
        sampling.note("generated", sum(tokens))
        return tokens, [self._draw.gauss(-10.8, 0.1) for _ in tokens]

    def generate(self, prompts, **_):
        def answer(prompt):
            tokens, scores = self.sample()
            ranked = [{token: SimpleNamespace(logprob=own, rank=1)} for token, own in zip(tokens, scores, strict=True)]
            outputs = [SimpleNamespace(token_ids=tokens, logprobs=ranked)]
            return SimpleNamespace(prompt_token_ids=prompt["prompt_token_ids"], outputs=outputs)

        return list(map(answer, prompts))


class SwiftEngine:
    __module__ = "swift"

    def __init__(self, trainer):
        self.engine = self.inner_model_executor = LLM()
        self._tokenizer = trainer.template.tokenizer
        self._protocol = sys.modules.get("swift.infer_engine.protocol") or import_module("swift.llm.infer.protocol")

    def infer(self, requests, *_, **__):
        return [self._answer() for _ in requests]

    def _answer(self):
        protocol = self._protocol
        tokens, scores = self.engine.sample()
        message = protocol.ChatMessage("assistant", self._tokenizer.decode(tokens))
        logprobs = {"content": [{"logprob": own} for own in scores]}
        choice = protocol.ChatCompletionResponseChoice(0, message, "length", logprobs, token_ids=tokens)
        return protocol.ChatCompletionResponse("tiny", [choice], protocol.UsageInfo(0, 0, 0))


def in_trl():
    """The options that turn it on."""
    sys.modules["vllm"] = types.ModuleType("vllm")
    sys.modules["vllm"].__version__ = "0.12.0"
    sys.modules["vllm.sampling_params"] = SimpleNamespace(StructuredOutputsParams=dict)
    stand_ins = {"LLM": LLM, "SamplingParams": dict, "is_vllm_available": lambda min_version=None: not min_version}
    vars(import_module("trl.generation.vllm_generation")).update(stand_ins)
    correction = {"vllm_importance_sampling_mode": "token_truncate"}
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True, **correction}


def in_swift(trainers):
    module = import_module(f"swift.{trainers}.rollout_mixin")
    vars(module).update(is_vllm_available=lambda: True, check_vllm_version_ge=lambda version: version == "0.10.2")
    for own in (module, import_module(f"swift.{trainers}.utils")):
        own.aggressive_empty_cache = lambda: None  # it needs a card
    module.RolloutTrainerMixin._prepare_vllm_engine = lambda trainer: SwiftEngine(trainer)
    module.RolloutTrainerMixin._move_model_to_vllm = lambda trainer, **_: trainer.engine.engine.load_weights()
    return {"use_vllm": True, "vllm_mode": "colocate", "sleep_level": 1}
