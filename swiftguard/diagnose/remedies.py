"""The changes that could cure a lack of device memory, for one job: those that it can make and has not made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from swiftguard.core import Failure, Phase
from swiftguard.diagnose.dialects import ACCELERATORS, DIALECTS

Remedy = str | None  # None: it does not apply


class Remedies(NamedTuple):
    lossless: Sequence[Remedy]
    lossy: Sequence[Remedy] = ()  # they change the data or the training


class Options:
    def __init__(self, failure: Failure) -> None:
        self._failure, self._setup = failure, failure.setup
        self._words = DIALECTS[failure.setup.trainer]
        self._device = ACCELERATORS[failure.setup.accelerator]

    def for_the_phase(self) -> Remedies:
        phase, words = self._failure.phase, self._words
        if phase is Phase.LOAD:
            lossless = [self._shard(), self._offload()]
            return Remedies(lossless, [self._lora(), self._quantise(), "choose a smaller model"])
        if phase is Phase.OPTIMIZER:
            small = self._unless("small_optimizer", words.small_optimizer) if self._device.has_kernels else None
            return Remedies([self._shard(states_only=True), self._offload()], [self._lora(), small])
        if phase is Phase.SAVE:
            return Remedies(["save sharded checkpoints and merge them afterwards", "save only the adapter, if any"])
        if phase is Phase.GENERATE:
            return Remedies(["generate fewer completions at a time"], ["shorten the prompts or the completions"])
        shorter = [self._media(), f"lower {words.length}"]
        if phase is Phase.EVAL:
            batch = None if self._setup.eval_batch_size == 1 else words.eval_batch or self._batch()
            return Remedies([batch, words.gathered_predictions, self._attention(only_eager=True)], shorter)
        lossy = [self._unless("sequence_parallel", words.sequence_parallel), *shorter]
        if self._failure.in_vision:
            lossy = shorter[:1]
        first = [self._room_from_vllm(), self._batch()]
        if phase is Phase.LOSS:
            return Remedies([*first, self._fused_loss(), self._checkpointing(), self._shard()], lossy)
        offload = self._offload() if self._is_sharded else None
        return Remedies([*first, self._checkpointing(), self._attention(), self._shard(), offload], lossy)

    def for_vllm(self, *, lacks_cache: bool) -> Remedies:
        words = self._words
        server = self._unless("vllm_server", "run vLLM as a server on other devices")
        if lacks_cache:
            length = f"lower {words.vllm_length} to what prompt and completion need"
            return Remedies([f"raise {words.vllm_share}", length, server])
        sleep, offload = self._unless("vllm_sleep", words.vllm_sleep), self._unless("vllm_offload", words.vllm_offload)
        return Remedies([f"lower {words.vllm_share}", sleep, offload, server])

    def allocator(self) -> Remedy:
        variable = self._device.allocator
        if variable is None or "expandable_segments" in self._setup.uses:
            return None
        option = "max_split_size_mb:512" if "fixed_segments" in self._setup.uses else "expandable_segments:True"
        return f"set {variable}={option}"

    @property
    def _is_sharded(self) -> bool:
        return self._setup.zero_stage == 3 or "fsdp" in self._setup.uses

    def _unless(self, feature: str, remedy: Remedy) -> Remedy:
        return None if feature in self._setup.uses else remedy

    def _batch(self) -> Remedy:
        size = self._setup.batch_size
        return None if size == 1 else self._words.batch + (f" (it is {size} now)" if size else "")

    def _checkpointing(self) -> Remedy:
        is_on = self._setup.checkpointing
        return None if is_on else self._words.checkpointing + " if it is off" * (is_on is None)

    def _attention(self, *, only_eager: bool = False) -> Remedy:
        kind = self._setup.attention
        if kind == "eager" and not (self._failure.in_vision and self._device.has_kernels):  # many towers have no sdpa
            return self._words.sdpa
        return self._words.flash if kind != "flash" and self._device.has_kernels and not only_eager else None

    def _fused_loss(self) -> Remedy:
        can_fuse = self._device.has_kernels and (self._words.fuses_pairs or "pairs" not in self._setup.uses)
        return self._unless("fused_loss", self._words.fused_loss) if can_fuse else None

    def _shard(self, *, states_only: bool = False) -> Remedy:
        setup = self._setup
        if not self._device.shards:
            return None
        if not self._words.has_zero:
            return self._words.split_model
        if self._is_sharded:
            return "shard over more devices"
        # An adapter's gradients and optimizer state are too small to be worth sharding.
        if states_only and "lora" not in setup.uses and (setup.zero_stage or 0) < 2:
            return "shard gradients and optimizer state over several devices with ZeRO-2"
        return "shard the weights over several devices with ZeRO-3"

    def _offload(self) -> Remedy:
        if not self._device.shards or ("lora" in self._setup.uses and not self._is_sharded):
            return None
        return self._unless("offload", self._words.offload)

    def _lora(self) -> Remedy:
        return self._unless("lora", "train with LoRA")

    def _quantise(self) -> Remedy:
        return self._unless("quantisation", self._words.quantise) if self._device.has_kernels else None

    def _room_from_vllm(self) -> Remedy:
        if "vllm" not in self._setup.uses or "vllm_server" in self._setup.uses:
            return None
        return self._unless("vllm_sleep", self._words.vllm_sleep) or f"lower {self._words.vllm_share}"

    def _media(self) -> Remedy:
        setup, words = self._setup, self._words
        frames = "use fewer or smaller frames" + self._caps(words.video_caps, setup.video_caps)
        if setup.medium == "video":
            return frames
        if setup.medium != "images":
            return "shorten the audio clips" if setup.medium else None
        if setup.image_caps == ():  # every image takes the same number of tokens
            return "put fewer images in a row"
        images = "cap the size of images" + self._caps(words.image_caps, setup.image_caps or ("--max_pixels",))
        return f"{images}, and in videos {frames}" if "video_settings" in setup.uses else images

    def _caps(self, of_trainer: str | None, of_model: Sequence[str] | None) -> str:
        in_swift = " or ".join(of_model or ())
        if self._setup.trainer in (None, "transformers") and "own_script" not in self._setup.uses:
            return f" (in ms-swift, {in_swift})" if in_swift else ""
        names = in_swift if of_trainer is None else of_trainer
        return f" ({names})" if names else ""
