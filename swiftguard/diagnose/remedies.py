"""The changes that could cure a lack of device memory, for one job: those that it can make and has not made.

As in a search, `KNOBS` says which knob saves what, in which order they come and which change the data, and the job's
traits say where a knob would change the training.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from swiftguard.core import Failure, Phase
from swiftguard.diagnose.dialects import ACCELERATORS, DIALECTS
from swiftguard.diagnose.places import Place, is_in_tower
from swiftguard.diagnose.traits import generates
from swiftguard.runtime.shared import traits
from swiftguard.runtime.shared.knobs import KNOBS, Saves, Tier

Remedy = str | None  # None: it does not apply

_FORBIDDEN_AS = {
    "batch_size": traits.BATCH | traits.FLAGS,
    "eval_batch_size": traits.EVAL_BATCH,
    "zero_stage": traits.STAGE,
    "offload": traits.OFFLOAD,
}


class Remedies(NamedTuple):
    lossless: Sequence[Remedy] = ()
    lossy: Sequence[Remedy] = ()  # they may change the data or the training

    def then(self, later: Remedies) -> Remedies:
        return Remedies([*self.lossless, *later.lossless], [*self.lossy, *later.lossy])


class Options:
    def __init__(self, failure: Failure, place: Place) -> None:
        self._failure = failure
        self._place = place
        self._setup = failure.setup
        self._words = DIALECTS[failure.setup.trainer].for_task(failure.setup.task)
        self._device = ACCELERATORS[failure.setup.accelerator]

    def remedies(self) -> Remedies:
        in_places: Mapping[Place, Callable[[], Remedies]] = {
            Place.WEIGHTS: self._for_weights,
            Place.OPTIMIZER: self._for_optimizer,
            Place.SAVE: self._for_save,
            Place.EVALUATION: self._for_evaluation,
            Place.GENERATION: self._for_generation,
            Place.REWARD: self._for_reward,
            Place.WEIGHT_SYNC: self._for_weight_sync,
            Place.COLOCATED_VLLM: self._for_colocated_vllm,
            Place.VLLM_SERVER: self._for_server,
            Place.VLLM_CACHE: self._for_cache,
        }
        return in_places.get(self._place, self._for_step)()

    def allocator(self) -> Remedy:
        variable = self._device.allocator
        if variable is None or self._uses("expandable_segments"):
            return None
        option = "max_split_size_mb:512" if self._uses("fixed_segments") else "expandable_segments:True"
        return f"set {variable}={option}"

    def _for_step(self) -> Remedies:
        words = self._words
        knobs = self._knobs(Saves.TRAINING | Saves.STATE)
        if self._uses("vllm") and not self._uses("vllm_server") and not self._uses("vllm_sleep"):
            knobs = Remedies([words.vllm_sleep, f"lower {words.vllm_share}"]).then(knobs)
        if self._place is Place.TOWER:
            return knobs.then(Remedies(lossy=[words.freeze_tower if self._uses("trained_tower") else None]))
        # Liger brings a loss of its own for these, and refuses many of their options.
        liger = self._fused_loss() if self._generates else None
        spread = self._unless("sequence_parallel", words.sequence_parallel)
        return Remedies(self._teacher(), [liger, spread]).then(knobs)

    def _for_weights(self) -> Remedies:
        smaller = "choose a smaller model or teacher" if self._uses("teacher") else "choose a smaller model"
        lossy = [self._lora(), self._quantise(), smaller]
        return Remedies([self._shard_teacher()]).then(self._knobs(Saves.STATE)).then(Remedies(lossy=lossy))

    def _for_optimizer(self) -> Remedies:
        small = self._unless("small_optimizer", self._words.small_optimizer) if self._device.has_kernels else None
        return self._knobs(Saves.STATE).then(Remedies(lossy=[self._lora(), small]))

    def _for_save(self) -> Remedies:
        how = " (stage3_gather_16bit_weights_on_model_save false)" if self._setup.zero_stage == 3 else ""
        return Remedies([f"save sharded checkpoints{how} and merge them afterwards", "save only the adapter, if any"])

    def _for_evaluation(self) -> Remedies:
        gathering = self._keep_sharded() if self._uses("generation") else None
        return self._knobs(Saves.EVALUATION).then(Remedies([gathering, self._words.gathered_predictions]))

    def _for_generation(self) -> Remedies:
        """The whole generation batch runs at once, whatever the micro-batch."""
        lossy = [self._media(), self._fewer_completions(), self._length()]
        return Remedies([self._keep_sharded(), self._attention(), *self._teacher()], lossy)

    def _for_reward(self) -> Remedies:
        """It gets a rank's whole generation batch too."""
        lossless = ["score them a few at a time, in a reward function of your own", "serve it from other devices"]
        return Remedies(lossless, [self._fewer_completions(), self._length()])

    def _for_weight_sync(self) -> Remedies:
        """The trainer is offloaded only after this, and a vLLM that sleeps has not yet taken its cache back."""
        words = self._words
        in_parts = words.sync_in_parts if self._is_sharded or self._uses("lora") or not words.has_zero else None
        if self._uses("vllm_server"):
            room = [words.sync_buckets]
        elif self._uses("vllm_sleep"):
            room = [f"raise {words.vllm_split}"]
        else:
            room = [words.vllm_sleep, f"lower {words.vllm_share}"]
        offload = self._judged("offload", self._offload())
        return Remedies([in_parts, *room]).then(offload).then(Remedies([self._server()], [self._lora()]))

    def _for_colocated_vllm(self) -> Remedies:
        offload = self._unless("vllm_offload", self._words.vllm_offload)
        if self._uses("loading"):  # its share bounds the cache, and not the weights
            return Remedies([f"raise {self._words.vllm_split}", offload, self._server()])
        return self._knobs(Saves.VLLM).then(Remedies([offload, self._server()], [self._media()]))

    def _for_server(self) -> Remedies:
        words = self._words
        fewer = words.server_sequences and f"lower its {words.server_sequences}"
        wider = f"give it more devices ({words.server_split})"
        if self._uses("loading"):
            return Remedies([wider], ["choose a smaller model"])
        return Remedies([f"lower its {words.server_share}", fewer, wider], [self._media()])

    def _for_cache(self) -> Remedies:
        words = self._words
        if self._uses("server_log") or self._uses("vllm_server"):
            share = words.server_share
            length = words.server_length
            more: Remedy = f"raise {words.server_split}"
        else:
            share = words.vllm_share
            length = words.vllm_length
            more = self._server()
        return Remedies([f"raise {share}", f"lower {length} to what prompt and completion need", more])

    def _knobs(self, saves: Saves) -> Remedies:
        """A knob that is not here is no option of a trainer's, or another's words cover it."""
        turns: Mapping[str, Callable[[], Remedy]] = {
            "eval_batch_size": self._eval_batch,
            "batch_size": self._batch,
            "chunked_loss": lambda: None if self._generates else self._fused_loss(),
            "attention": self._attention,
            "checkpointing": self._checkpointing,
            "vision_checkpointing": self._vision_checkpointing,
            "zero_stage": self._shard,
            "tensor_parallel": lambda: self._words.split_model,
            "vllm_memory": lambda: f"lower {self._words.vllm_share}",
            "vllm_sleep": lambda: self._unless("vllm_sleep", self._words.vllm_sleep),
            "offload": self._offload,
            "max_pixels": self._media,
            "max_length": self._length,
        }
        remedies = Remedies()
        for name, knob in KNOBS.items():
            if name in turns and knob.saves & saves:
                remedies = remedies.then(self._judged(name, turns[name]()))
        return remedies

    def _judged(self, knob: str, remedy: Remedy) -> Remedies:
        why = traits.why_not(_FORBIDDEN_AS.get(knob, 0), dict(self._setup.traits))
        if knob == "eval_batch_size" and self._uses("chooses_by_evaluation"):
            why = "the evaluation's loss chooses a checkpoint"
        if remedy and why:
            return Remedies(lossy=[f"{remedy}, though {why}"])
        return Remedies(lossy=[remedy]) if KNOBS[knob].tier is Tier.CHANGES_DATA else Remedies([remedy])

    @property
    def _is_sharded(self) -> bool:
        return self._setup.zero_stage == 3 or self._uses("fsdp")

    @property
    def _generates(self) -> bool:
        return generates(self._setup.task)

    @property
    def _has_generation_batch(self) -> bool:
        return self._setup.task in ("grpo", "rloo")

    def _uses(self, feature: str) -> bool:
        return feature in self._setup.uses

    def _unless(self, feature: str, remedy: Remedy) -> Remedy:
        return None if self._uses(feature) else remedy

    def _batch(self) -> Remedy:
        size = self._setup.batch_size
        if size == 1:
            return None
        remedy = self._words.batch.format(now=f" (it is {size} now)" if size else "")
        if self._has_generation_batch:
            remedy += ", at the same generation batch"
        shows_no_arguments = size is None and not self._judged("batch_size", remedy).lossy
        if self._setup.task == "grpo" and shows_no_arguments:
            remedy += " and unless loss_type is bnpo"
        return remedy

    def _fewer_completions(self) -> Remedy:
        remedy = "generate fewer completions at a time"
        return f"{remedy} (generation_batch_size)" if self._has_generation_batch else remedy

    def _eval_batch(self) -> Remedy:
        if self._words.eval_batch is None:
            return self._batch()
        return None if self._setup.eval_batch_size == 1 else f"{self._words.eval_batch}, which may shift eval_loss"

    def _length(self) -> Remedy:
        if is_in_tower(self._failure):
            return None
        return f"lower {self._words.completions if self._generates else self._words.length}"

    def _checkpointing(self) -> Remedy:
        if self._setup.checkpointing is None:
            return f"{self._words.checkpointing} if it is off"
        return None if self._setup.checkpointing else self._words.checkpointing

    def _vision_checkpointing(self) -> Remedy:
        """A frozen tower keeps no activations."""
        remedy = self._words.vision_checkpointing
        if remedy is None or not self._uses("no_tower_checkpointing") or self._uses("frozen_tower"):
            return None
        if self._uses("trained_tower"):
            return remedy
        return f"{remedy} if it is trained" if self._place is Place.TOWER else None

    def _attention(self) -> Remedy:
        kind = self._setup.attention
        in_vision = self._failure.in_vision
        if self._place is Place.LOGITS:
            return None
        if kind == "eager" and not (in_vision and self._device.has_kernels):  # many towers have no sdpa
            return self._words.sdpa
        saves_memory = in_vision or self._place not in (Place.EVALUATION, Place.GENERATION)
        return self._words.flash if kind != "flash" and self._device.has_kernels and saves_memory else None

    def _fused_loss(self) -> Remedy:
        helps = self._device.has_kernels and self._place is Place.LOGITS
        return self._unless("fused_loss", self._words.fused_loss) if helps else None

    def _shard(self) -> Remedy:
        if not (self._device.shards and self._words.has_zero):
            return None
        # An adapter's gradients and optimizer state are too small to be worth sharding.
        has_states = self._place is Place.OPTIMIZER and not self._uses("lora")
        if self._is_sharded:
            return "shard over more devices, at the same effective batch"
        if has_states and (self._setup.zero_stage or 0) < 2:
            return "shard gradients and optimizer state over several devices with ZeRO-2, at the same effective batch"
        if self._place is Place.WEIGHTS and self._uses("teacher"):
            return "put the student under ZeRO-3, since only then is the teacher sharded as it loads"
        return "shard the weights over several devices with ZeRO-3, at the same effective batch"

    def _offload(self) -> Remedy:
        """In a step, it comes after sharding. An adapter alone leaves nothing worth moving."""
        is_early = self._failure.phase not in (Phase.LOAD, Phase.OPTIMIZER, Phase.GENERATE)
        if not self._device.shards or (not self._is_sharded and (is_early or self._uses("lora"))):
            return None
        return self._unless("offload", self._words.offload)

    def _teacher(self) -> list[Remedy]:
        if not self._uses("teacher"):
            return []
        return [self._unless("teacher_offload", self._words.teacher_offload), self._shard_teacher()]

    def _shard_teacher(self) -> Remedy:
        """It has the student's stage, unless it is given its own."""
        stage = self._setup.zero_stage
        is_whole = self._uses("whole_teacher") or (stage in (1, 2) and not self._uses("sharded_teacher"))
        return self._words.shard_teacher if self._uses("teacher") and is_whole else None

    def _keep_sharded(self) -> Remedy:
        return self._unless("generates_sharded", self._words.keep_sharded) if self._setup.zero_stage == 3 else None

    def _server(self) -> Remedy:
        return self._unless("vllm_server", "run vLLM as a server on other devices")

    def _lora(self) -> Remedy:
        return self._unless("lora", "train with LoRA")

    def _quantise(self) -> Remedy:
        return self._unless("quantisation", self._words.quantise) if self._device.has_kernels else None

    def _media(self) -> Remedy:
        setup = self._setup
        words = self._words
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
