"""For `swiftguard size`: every model is loaded from a hole in a sparse file, and no weights are downloaded."""

from __future__ import annotations

import copy
import json
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Mapping

from ..patches import after_import, wrap

_FILE_BYTES = 4 << 30  # a file that is larger than the host's memory cannot be mapped
_WEIGHT_FILES = [f"*.{end}" for end in ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "h5", "msgpack", "onnx")]
_DTYPE_OPTIONS = ("dtype", "torch_dtype")
_FILE_OPTIONS = ("subfolder", "variant", "use_safetensors")  # they choose among the real files
_TYPE_NAMES = {"bfloat": "BF", "float": "F", "int": "I", "uint": "U"}  # in safetensors, before the bits


def install(folder: str) -> None:
    def load(original: Callable[..., Any], kind: Any, *args: Any, **options: Any) -> Any:
        source = args[0] if args else options.pop("pretrained_model_name_or_path")
        if source is None:  # the caller brings the weights
            return original(kind, source, *args[1:], **options)
        hollow = _hollow_copy(kind, source, args[1:], options, Path(tempfile.mkdtemp(dir=folder)))
        loaded = original(kind, hollow, *args[1:], **_without(options, _FILE_OPTIONS))
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(source)  # trainers look for the tokenizer there
        return loaded

    def patch_transformers(module: Any) -> None:
        base = module.PreTrainedModel
        base.from_pretrained = base.from_pretrained.__func__
        wrap(base, "from_pretrained", load)
        base.from_pretrained = classmethod(base.from_pretrained)

    after_import("transformers.modeling_utils", patch_transformers)
    after_import("huggingface_hub._snapshot_download", lambda module: wrap(module, "snapshot_download", _download))
    after_import("modelscope", lambda _: wrap(sys.modules["modelscope"], "snapshot_download", _download))
    after_import("torch.distributed.distributed_c10d", lambda module: wrap(module, "init_process_group", _over_gloo))


def write_weights(model: Any, dtype: Any, folder: Path) -> None:
    """Of a model on the meta device. A weight that is tied to an earlier one is left out, as in a real checkpoint."""
    headers: dict[str, dict[str, Any]] = {}
    ends: dict[str, int] = {}
    seen: set[int] = set()
    total = 0
    for key, weight in model.state_dict(keep_vars=True).items():
        if id(weight) in seen:
            continue
        seen.add(id(weight))
        weight = weight.to(dtype) if weight.is_floating_point() else weight
        size = weight.numel() * weight.element_size()
        total += size
        file = f"model-{total // _FILE_BYTES}.safetensors"
        start = ends.get(file, 0)
        ends[file] = start + size
        entry = {"dtype": _type_name(weight), "shape": list(weight.shape), "data_offsets": [start, start + size]}
        headers.setdefault(file, {})[key] = entry
    for file, header in headers.items():
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as stream:
            stream.write(struct.pack("<Q", len(text)) + text)
            stream.truncate(8 + len(text) + ends[file])
    places = {key: file for file, header in headers.items() for key in header}
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _type_name(weight: Any) -> str:
    kind = str(weight.dtype).partition(".")[2].rstrip("0123456789")
    return "BOOL" if kind == "bool" else f"{_TYPE_NAMES[kind]}{8 * weight.element_size()}"


def _hollow_copy(kind: Any, source: Any, args: tuple[Any, ...], options: Mapping[str, Any], folder: Path) -> str:
    import torch

    config: Any = options.get("config")
    if not hasattr(config, "to_json_file"):
        overrides = _without(options, ("config", "quantization_config", *_DTYPE_OPTIONS))
        config = kind.config_class.from_pretrained(config or source, **overrides)
    if getattr(config, "quantization_config", None) and not options.get("quantization_config"):
        raise NotImplementedError("swiftguard size cannot lay out weights that are stored quantised")
    config.to_json_file(folder / "config.json")
    with torch.device("meta"):
        model = kind(copy.deepcopy(config), *args)
        model.tie_weights()
    write_weights(model, _dtype(config, options), folder)
    return str(folder)


def _dtype(config: Any, options: Mapping[str, Any]) -> Any:
    """That in which it will be loaded, since a cast on the host would take real memory."""
    import torch
    import transformers

    usual = "float32" if transformers.__version__.startswith("4.") else "auto"
    asked = next(filter(None, map(options.get, _DTYPE_OPTIONS)), usual)
    if asked == "auto" or isinstance(asked, dict):
        asked = next(filter(None, map(vars(config).get, _DTYPE_OPTIONS)), "float32")
    return getattr(torch, asked) if isinstance(asked, str) else asked


def _without(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _download(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if options.get("repo_type") in (None, "model"):
        ignored = options.get("ignore_patterns") or []
        options["ignore_patterns"] = [*([ignored] if isinstance(ignored, str) else ignored), *_WEIGHT_FILES]
    return original(*args, **options)


def _over_gloo(original: Callable[..., Any], backend: Any = None, *args: Any, **options: Any) -> Any:
    """The emulated card has no NCCL."""
    return original("gloo", *args, **options)
