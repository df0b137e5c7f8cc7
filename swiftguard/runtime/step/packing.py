"""`packing`: the decoder's layers run on a piece's rows end to end, with no padding.

The padding is dropped where the decoder begins and put back where it ends. So the collator, a vision tower, the
positions, the output layer and the trainer's loss and metrics all see an ordinary padded piece.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import re
import sys
from typing import Any, Callable, Iterator, Mapping

import torch

from .. import ranks
from ..patches import around, replaced
from ..redo import oom
from ..shapes import IGNORED
from ..trainers.authors import package_of
from ..trainers.sharding import gathers_its_weights
from ..weights import models_of, modules_of
from .attention import PackedMask, attend, has_kernel, is_causal

_MASKS = "transformers.masking_utils"
_EAGER = "eager_attention_forward"
_ALONG_THE_ROW = re.compile(r"Conv1d|Mamba|DeltaNet|Linear_?Attention|Lightning|Recurrent|Rwkv")


class _Unpackable(Exception):
    pass


def follows_the_width(trainer: Any) -> bool:
    """Such a model picks its rotary frequencies by the longest row that it is given."""
    return any(re.search("dynamic|longrope", str(vars(module).get("rope_type"))) for module in modules_of(trainer))


def why_not_packed(trainer: Any, *, balances_experts: bool) -> str:
    """What rules it out before any comparison. Empty if nothing does."""
    decoders = [_decoder_of(model) for model in models_of(trainer)]
    if _MASKS not in sys.modules or None in decoders:
        return "the model has no decoder that takes positions and the masks of transformers 4.53 or later"
    kinds = {type(module).__name__ for decoder in decoders for module in decoder.modules()}
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    reasons = {
        "a layer other than attention carries state along the row": any(map(_ALONG_THE_ROW.search, kinds)),
        "its attention is not transformers' own eager, sdpa or flash": not all(map(_has_usual_attention, decoders)),
        "the model's positions follow the length of the batch": follows_the_width(trainer),
        "the router's loss reads the padded batch": balances_experts,
        "its rows are spread over ranks": any(getattr(parallel, name, 1) > 1 for name in ("cp_size", "sp_size")),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _decoder_of(model: Any) -> Any:
    """The module that holds the tokens' embedding and the layers."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        embedding = None if model.config.is_encoder_decoder else model.get_input_embeddings()
        for module in (module for module in model.modules() if embedding in module.children()):
            has_layers = any(isinstance(child, torch.nn.ModuleList) for child in module.children())
            if has_layers and "position_ids" in _parameters(module.__class__) and module.config.num_hidden_layers:
                return module
    return None


@functools.lru_cache(None)
def _parameters(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def _attentions() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def _has_usual_attention(decoder: Any) -> bool:
    kind = str(decoder.config._attn_implementation)
    is_known = kind == "sdpa" or kind.startswith("flash_attention")
    return kind == "eager" or (is_known and package_of(_attentions().get(kind)) == "transformers")


def _registered(table: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    return replaced(table, _local_mapping={**table._local_mapping, name: functools.partial(wrapper, table[name])})


class _Layout:
    """Where the real tokens of a padded piece are."""

    def __init__(self, real: Any, device: Any) -> None:
        """`real` is on the host."""
        self.shape = tuple(real.shape)
        self.lengths = [length for length in real.sum(1).tolist() if length]
        self.count = sum(self.lengths)
        self.places = real.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        self.masks: list[PackedMask] = []

    def packed(self, name: str, value: Any) -> Any:
        if name == "position_ids":  # a vision model's have their kinds first
            return value.expand(*value.shape[:-2], *self.shape).flatten(-2)[..., None, self.places.to(value.device)]
        if not torch.is_tensor(value) or value.shape[:2] != self.shape:
            return value
        return value.flatten(0, 1).index_select(0, self.places.to(value.device)).unsqueeze(0)

    def padded(self, value: Any, then: Callable[[Any], Any]) -> Any:
        """With zeros for the padding."""
        if isinstance(value, dict):
            for name, item in list(value.items()):
                value[name] = self.padded(item, then)
        elif isinstance(value, (list, tuple)):
            return type(value)(self.padded(item, then) for item in value)
        elif torch.is_tensor(value) and value.shape[:2] == (1, self.count):
            return self.padded(value.squeeze(0), then).unflatten(0, self.shape)
        elif torch.is_tensor(value) and value.shape[:1] == (self.count,):  # as a router's logits are
            zeros = value.new_zeros(math.prod(self.shape), *value.shape[1:])
            return zeros.index_put_((self.places.to(value.device),), then(value))
        return value

    def every_other_row(self) -> Any:
        return (torch.arange(len(self.lengths)) % 2 == 0).repeat_interleave(torch.tensor(self.lengths))


class Packing:
    """After a `refusal` it leaves the model alone, so that the step goes on, with its padding."""

    def __init__(self, trainer: Any) -> None:
        self.refusal = ""
        self.is_used = False
        self.seeks_leaks = False
        self._trainer = trainer
        self._is_watched = False

    @functools.cached_property
    def _decoders(self) -> list[Any]:
        return list(map(_decoder_of, models_of(self._trainer)))

    @contextlib.contextmanager
    def patched(self, *, is_watched: bool) -> Iterator[None]:
        """For a whole step, since its backward pass may run the layers again. One that `is_watched` is thrown away."""
        self._is_watched = is_watched
        with contextlib.ExitStack() as undo:
            with self._own_work():
                for decoder in self._decoders:
                    kind = decoder.config._attn_implementation
                    if kind == "eager":
                        undo.enter_context(around(sys.modules[type(decoder).__module__], **{_EAGER: attend}))
                    else:
                        undo.enter_context(_registered(_attentions(), kind, attend))
                    may_fuse = kind != "eager" and has_kernel(self._trainer.args.device)
                    undo.enter_context(around(decoder, forward=functools.partial(self._forward, decoder, may_fuse)))
            yield

    def note_a_piece(self, collated: Any) -> None:
        with self._own_work():
            self._look_at_the_labels(collated)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def refuse_for(self, error: Exception) -> None:
        words = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
        self.refuse(str(error) if isinstance(error, _Unpackable) else f"it fails ({words})")

    def _look_at_the_labels(self, collated: Any) -> None:
        given: Any = collated if isinstance(collated, Mapping) else {}
        mask = given.get("attention_mask")
        labels = given.get("labels")
        if not (torch.is_tensor(mask) and torch.is_tensor(labels)) or mask.ndim != 2 or labels.shape != mask.shape:
            return
        if ((labels[:, 1:] != IGNORED) & (mask[:, :-1] == 0)).any():
            self.refuse("a label is predicted from padding")

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if oom.is_oom(error, self._trainer.args.device):
                raise
            self.refuse_for(error)

    def _forward(self, decoder: Any, may_fuse: bool, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layout = None
        with self._own_work():
            given = {**dict(zip(_parameters(decoder.__class__), args)), **kwargs}
            if not self.refusal and (layout := self._layout(given)):
                output = self._packed(decoder, usual, given, layout, may_fuse)
                if not self.refusal or self._is_watched:
                    return output
                del output
        if layout and not self._is_watched and ranks.are_several() and gathers_its_weights(decoder):
            # A second pass would gather weights out of step with the other ranks, and hang them.
            advice = "Run with `--keep packing`, or take `packing` out of the recipe's plan."
            raise RuntimeError(f"swiftguard: packing cannot go on, since {self.refusal}. {advice}")
        return usual(*args, **kwargs)

    def _layout(self, given: Mapping[str, Any]) -> _Layout | None:
        """None with no mask, and for one row with no padding, which is fastest as it is."""
        tokens = given["input_ids"] if given.get("inputs_embeds") is None else given["inputs_embeds"]
        mask = given.get("attention_mask")
        if mask is None:
            return None
        if not torch.is_tensor(mask) or mask.shape != tokens.shape[:2] or given.get("past_key_values") is not None:
            raise _Unpackable("its decoder is not given a plain mask of the padding")
        mask = mask.cpu()
        real = mask != 0
        beginnings = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
        if (mask != real).any() or (beginnings > 1).any() or given.get("output_attentions"):
            raise _Unpackable("its mask has gaps or numbers, or the weights of attention are asked for")
        return None if len(real) == 1 and real.all() else _Layout(real, tokens.device)

    def _packed(self, decoder: Any, usual: Any, given: dict[str, Any], layout: _Layout, may_fuse: bool) -> Any:
        columns = torch.arange(layout.shape[1], device=layout.places.device)[None]
        positions = columns if given.get("position_ids") is None else given["position_ids"]
        packed = {name: layout.packed(name, value) for name, value in {**given, "position_ids": positions}.items()}
        packed["use_cache"] = False
        if "cache_position" in _parameters(decoder.__class__):
            packed["cache_position"] = layout.places % layout.shape[1]
        masks = sys.modules[_MASKS].ALL_MASK_ATTENTION_FUNCTIONS
        embedding = decoder.get_input_embeddings()
        with contextlib.ExitStack() as undo:
            make = functools.partial(self._mask, layout, may_fuse)
            undo.enter_context(_registered(masks, decoder.config._attn_implementation, make))
            if noise := vars(embedding).get("neftune_noise_alpha"):  # it is divided by the root of the length
                louder = noise * math.sqrt(layout.count / layout.shape[1])
                undo.enter_context(replaced(embedding, neftune_noise_alpha=louder))
            if self.seeks_leaks and packed.get("inputs_embeds") is not None:
                packed["inputs_embeds"] = self._listened_to(layout, packed["inputs_embeds"])
            elif self.seeks_leaks:
                undo.enter_context(embedding.register_forward_hook(lambda *own: self._listened_to(layout, own[2])))
            output = usual(**packed)
        if sum(mask.uses for mask in layout.masks) < decoder.config.num_hidden_layers:
            self.refuse("a layer has no attention that could keep the rows apart")
        self.is_used = True
        return layout.padded(output, functools.partial(_muted, layout) if self.seeks_leaks else lambda own: own)

    def _mask(self, layout: _Layout, may_fuse: bool, usual: Callable[..., Any], **options: Any) -> PackedMask:
        window = options.get("local_size")
        longest = max(layout.lengths)
        if not is_causal(options["mask_function"], window):
            self.refuse("its mask is neither causal nor a sliding window")
            return PackedMask(layout.lengths, None, lambda: None)
        one_row = {**options, "attention_mask": None, "kv_length": longest}
        if "q_length" in options:
            one_row["q_length"] = longest
        if "cache_position" in options:
            one_row["cache_position"] = torch.arange(longest, device=layout.places.device)
        layout.masks.append(PackedMask(layout.lengths, window, lambda: usual(**one_row)))
        layout.masks[-1].has_kernel = may_fuse
        return layout.masks[-1]

    def _listened_to(self, layout: _Layout, embedded: Any) -> Any:
        """Every other row is muted. Its tokens then have a gradient of exactly zero, unless another row sees them."""

        def listen(gradient: Any) -> None:
            if gradient[0].cpu()[layout.every_other_row()].nan_to_num(0).any():
                self.refuse("changing one row would change another's loss")

        change = torch.zeros_like(embedded, requires_grad=True)
        change.register_hook(listen)
        return embedded + change


def _muted(layout: _Layout, output: Any) -> Any:
    rows = layout.every_other_row().to(output.device).view(-1, *[1] * (output.ndim - 1))
    return torch.where(rows, output.detach(), output)
