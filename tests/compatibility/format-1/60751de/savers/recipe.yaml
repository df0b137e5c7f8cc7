# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [swift, sft, --model, ./tiny, --model_type, llama, --template, qwen, --use_cpu, 'true', --use_hf, 'true',
  --check_model, 'false', --report_to, none, --dataloader_num_workers, '0', --torch_dtype, float32, --lora_dropout,
  '0', --logging_steps, '1', --num_train_epochs, '1', --dataset_shuffle, 'false', --train_dataloader_shuffle, 'false',
  --dataset, outlier.jsonl, --per_device_train_batch_size, '1', --gradient_accumulation_steps, '7', --output_dir,
  out]
env: {CUDA_VISIBLE_DEVICES: '', PYTHONPATH: /tmp/team-e49z5qft/savers/r.files/savers-93279cfd}
workdir: /tmp/team-e49z5qft/savers
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 7
original: {batch_size: 1, grad_accum: 7, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0, chunked_loss: false}
settings: {batch_size: 1, grad_accum: 7, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0, chunked_loss: true}
evidence: worst-case
checked: {chunked_loss: 5.2e-07}
memory: {peak_gib: 1.78, limit_gib: 2.54}
data_loss: {rows: 0, of: 49, tokens: 0, of_tokens: 6700}
peak_parts_gib: {weights: 0.02, gradients: 0.0, optimizer: 0.0, activations: 0.08, logits: 0.0, runtime: 1.68}
files: {/tmp/team-e49z5qft/savers/r.files/savers-93279cfd/sitecustomize.py: "\"\"\"Patching a library when it is\
    \ imported, and setting a Trainer's arguments from outside its script.\n\nA recipe for a script that builds\
    \ its own arguments carries a copy of this file, so it must stand alone.\n\"\"\"\n\nfrom __future__ import annotations\n\
    \nimport contextlib\nimport functools\nimport itertools\nimport os\nimport sys\nfrom typing import Any, Callable,\
    \ Iterator\n\n_SPLIT = (\"per_device_train_batch_size\", \"gradient_accumulation_steps\")\n# Checkpointing that\
    \ is on from the start would change both: to the reentrant kind in older versions, and to no search.\nAS_REHEARSED:\
    \ dict[str, Any] = {\n    \"gradient_checkpointing_kwargs\": {\"use_reentrant\": False},\n    \"ddp_find_unused_parameters\"\
    : True,\n}\n# From transformers 5.23 the Trainer reads only the new name, and the old one is a copy.\nRENAMED\
    \ = {\n    name: name.replace(\"gradient\", \"activation\") for name in (\"gradient_checkpointing\", \"gradient_checkpointing_kwargs\"\
    )\n}\n\n\nclass _AfterImport:\n    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:\n  \
    \      self._name = name\n        self._patch = patch\n        self._searching = False\n\n    def find_spec(self,\
    \ name: str, path: Any = None, target: Any = None) -> Any:\n        if name != self._name or self._searching:\n\
    \            return None\n        import importlib.util\n\n        self._searching = True\n        try:\n  \
    \          spec = importlib.util.find_spec(name)\n        finally:\n            self._searching = False\n  \
    \      if spec is not None and spec.loader is not None:\n            execute = spec.loader.exec_module\n\n \
    \           def execute_and_patch(module: Any) -> None:\n                execute(module)\n                if\
    \ module.__name__ == self._name:  # a zip file has one loader for all its modules\n                    self._patch(module)\n\
    \n            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]\n        return spec\n\
    \n\ndef after_import(name: str, patch: Callable[[Any], None]) -> None:\n    if name in sys.modules:\n      \
    \  patch(sys.modules[name])\n    else:\n        sys.meta_path.insert(0, _AfterImport(name, patch))\n\n\ndef\
    \ wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:\n    \"\"\"`wrapper` gets the original method,\
    \ then its arguments.\"\"\"\n    original = getattr(owner, name)\n\n    @functools.wraps(original)\n    def\
    \ wrapped(*args: Any, **kwargs: Any) -> Any:\n        return wrapper(original, *args, **kwargs)\n\n    setattr(owner,\
    \ name, wrapped)\n\n\n@contextlib.contextmanager\ndef replaced(owner: Any, **values: Any) -> Iterator[None]:\n\
    \    \"\"\"Attributes of an object, for a while. One that it only inherited is inherited again afterwards.\"\
    \"\"\n    own = {name: vars(owner)[name] for name in values if name in vars(owner)}\n    vars(owner).update(values)\n\
    \    try:\n        yield\n    finally:\n        for name in values:\n            vars(owner).pop(name, None)\n\
    \        vars(owner).update(own)\n\n\ndef arguments_among(args: tuple[Any, ...], kwargs: dict[str, Any]) ->\
    \ Any:\n    \"\"\"The TrainingArguments in a call of Trainer(...), or None.\"\"\"\n    return next((value for\
    \ value in (*args, *kwargs.values()) if hasattr(value, _SPLIT[0])), None)\n\n\n@contextlib.contextmanager\n\
    def _changed(trainer: Any, arguments: Any, changes: dict[str, Any]) -> Iterator[None]:\n    def assign(values:\
    \ dict[str, Any]) -> None:\n        for name, value in values.items():\n            setattr(arguments, name,\
    \ value)\n        trainer._train_batch_size = arguments.train_batch_size  # its own copy, from which it builds\
    \ the loader\n\n    if changes.get(\"gradient_checkpointing\") and not getattr(arguments, \"deepspeed\", None):\n\
    \        unset = {name: value for name, value in AS_REHEARSED.items() if getattr(arguments, name, value) is\
    \ None}\n        changes = {**changes, **unset}\n    renamed = {new: changes[old] for old, new in RENAMED.items()\
    \ if old in changes and hasattr(arguments, new)}\n    changes = {**changes, **renamed}\n    before = {name:\
    \ getattr(arguments, name) for name in changes}\n    assign(changes)\n    try:\n        yield\n    finally:\n\
    \        assign(before)\n\n\ndef override_arguments(values: dict[str, Any], **own: Any) -> None:\n    \"\"\"\
    Gives `values` to each Trainer that has the batch size and accumulation of `own`. Any other is left alone.\n\
    \n    They hold only while that Trainer works, since the script may go on to build another from the same arguments.\n\
    \    \"\"\"\n    changes = {name: value for name, value in values.items() if value != own[name]}\n\n    def\
    \ is_meant(arguments: Any) -> bool:\n        return all(getattr(arguments, name, None) == own[name] for name\
    \ in _SPLIT)\n\n    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) ->\
    \ None:\n        arguments = arguments_among(args, kwargs)\n        # Older versions fix the accumulation here,\
    \ so a Trainer that is built with other values cannot be changed.\n        trainer._takes_overrides = is_meant(arguments)\n\
    \        with _changed(trainer, arguments, changes) if trainer._takes_overrides else contextlib.nullcontext():\n\
    \            original(trainer, *args, **kwargs)\n\n    def work(original: Callable[..., Any], trainer: Any,\
    \ *args: Any, **kwargs: Any) -> Any:\n        sets_its_own = kwargs.get(\"trial\") is not None  # a hyperparameter\
    \ search\n        applies = getattr(trainer, \"_takes_overrides\", False) and is_meant(trainer.args) and not\
    \ sets_its_own\n        with _changed(trainer, trainer.args, changes) if applies else contextlib.nullcontext():\n\
    \            return original(trainer, *args, **kwargs)\n\n    def patch(module: Any) -> None:\n        wrap(module.Trainer,\
    \ \"__init__\", construct)\n        for method in (\"train\", \"evaluate\", \"predict\"):\n            wrap(module.Trainer,\
    \ method, work)\n\n    after_import(\"transformers.trainer\", patch)\n\n\ndef take_savers(above: dict[str, int],\
    \ *, chunk: int, tile: int, training: int) -> None:\n    \"\"\"For a recipe, which has the savers in a module\
    \ beside this one. They serve that call of `Trainer.train`.\"\"\"\n    calls = itertools.count(1)\n\n    def\
    \ train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:\n        if next(calls)\
    \ == training:\n            __import__(\"recipe_savers\").use_savers(trainer, above, chunk, tile)\n        return\
    \ original(trainer, *args, **kwargs)\n\n    def patch(module: Any) -> None:\n        wrap(module.Trainer, \"\
    train\", train)\n        module.Trainer.takes_savers_from_a_file = True\n\n    after_import(\"transformers.trainer\"\
    , patch)\n\n\ndef sync_each_batch() -> None:\n    \"\"\"FSDP then shards the gradients after every micro-batch.\
    \ Older Trainers ignore accelerate's option for that.\"\"\"\n\n    def no_sync(original: Callable[..., Any],\
    \ accelerator: Any, *args: Any, **kwargs: Any) -> Any:\n        is_fsdp = accelerator.distributed_type == \"\
    FSDP\"\n        return contextlib.nullcontext() if is_fsdp else original(accelerator, *args, **kwargs)\n\n \
    \   after_import(\"accelerate.accelerator\", lambda module: wrap(module.Accelerator, \"no_sync\", no_sync))\n\
    \n\ndef run_hidden_sitecustomize() -> None:\n    \"\"\"As a recipe's `sitecustomize`, this file hides the next\
    \ one on the path.\"\"\"\n    import importlib.machinery\n    import importlib.util\n\n    folders = list(dict.fromkeys(map(os.path.abspath,\
    \ sys.path)))\n    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]\n    others\
    \ = [folder for folder in later if not os.path.exists(os.path.join(folder, \"swiftguard.boot\"))]\n    hidden\
    \ = importlib.machinery.PathFinder.find_spec(\"sitecustomize\", others)\n    if hidden is not None and hidden.loader\
    \ is not None:\n        sys.modules[\"sitecustomize\"] = module = importlib.util.module_from_spec(hidden)\n\
    \        hidden.loader.exec_module(module)\n\n\ntake_savers({'chunked_loss': 0}, chunk=256, tile=512, training=1)\n\
    run_hidden_sitecustomize()\n", /tmp/team-e49z5qft/savers/r.files/savers-93279cfd/recipe_savers.py: "\"\"\"Patching\
    \ a library when it is imported, and setting a Trainer's arguments from outside its script.\n\nA recipe for\
    \ a script that builds its own arguments carries a copy of this file, so it must stand alone.\n\"\"\"\n\nfrom\
    \ __future__ import annotations\n\nimport contextlib\nimport functools\nimport itertools\nimport os\nimport\
    \ sys\nfrom typing import Any, Callable, Iterator\n\n_SPLIT = (\"per_device_train_batch_size\", \"gradient_accumulation_steps\"\
    )\n# Checkpointing that is on from the start would change both: to the reentrant kind in older versions, and\
    \ to no search.\nAS_REHEARSED: dict[str, Any] = {\n    \"gradient_checkpointing_kwargs\": {\"use_reentrant\"\
    : False},\n    \"ddp_find_unused_parameters\": True,\n}\n# From transformers 5.23 the Trainer reads only the\
    \ new name, and the old one is a copy.\nRENAMED = {\n    name: name.replace(\"gradient\", \"activation\") for\
    \ name in (\"gradient_checkpointing\", \"gradient_checkpointing_kwargs\")\n}\n\n\nclass _AfterImport:\n    def\
    \ __init__(self, name: str, patch: Callable[[Any], None]) -> None:\n        self._name = name\n        self._patch\
    \ = patch\n        self._searching = False\n\n    def find_spec(self, name: str, path: Any = None, target: Any\
    \ = None) -> Any:\n        if name != self._name or self._searching:\n            return None\n        import\
    \ importlib.util\n\n        self._searching = True\n        try:\n            spec = importlib.util.find_spec(name)\n\
    \        finally:\n            self._searching = False\n        if spec is not None and spec.loader is not None:\n\
    \            execute = spec.loader.exec_module\n\n            def execute_and_patch(module: Any) -> None:\n\
    \                execute(module)\n                if module.__name__ == self._name:  # a zip file has one loader\
    \ for all its modules\n                    self._patch(module)\n\n            spec.loader.exec_module = execute_and_patch\
    \  # type: ignore[method-assign]\n        return spec\n\n\ndef after_import(name: str, patch: Callable[[Any],\
    \ None]) -> None:\n    if name in sys.modules:\n        patch(sys.modules[name])\n    else:\n        sys.meta_path.insert(0,\
    \ _AfterImport(name, patch))\n\n\ndef wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:\n  \
    \  \"\"\"`wrapper` gets the original method, then its arguments.\"\"\"\n    original = getattr(owner, name)\n\
    \n    @functools.wraps(original)\n    def wrapped(*args: Any, **kwargs: Any) -> Any:\n        return wrapper(original,\
    \ *args, **kwargs)\n\n    setattr(owner, name, wrapped)\n\n\n@contextlib.contextmanager\ndef replaced(owner:\
    \ Any, **values: Any) -> Iterator[None]:\n    \"\"\"Attributes of an object, for a while. One that it only inherited\
    \ is inherited again afterwards.\"\"\"\n    own = {name: vars(owner)[name] for name in values if name in vars(owner)}\n\
    \    vars(owner).update(values)\n    try:\n        yield\n    finally:\n        for name in values:\n      \
    \      vars(owner).pop(name, None)\n        vars(owner).update(own)\n\n\ndef arguments_among(args: tuple[Any,\
    \ ...], kwargs: dict[str, Any]) -> Any:\n    \"\"\"The TrainingArguments in a call of Trainer(...), or None.\"\
    \"\"\n    return next((value for value in (*args, *kwargs.values()) if hasattr(value, _SPLIT[0])), None)\n\n\
    \n@contextlib.contextmanager\ndef _changed(trainer: Any, arguments: Any, changes: dict[str, Any]) -> Iterator[None]:\n\
    \    def assign(values: dict[str, Any]) -> None:\n        for name, value in values.items():\n            setattr(arguments,\
    \ name, value)\n        trainer._train_batch_size = arguments.train_batch_size  # its own copy, from which it\
    \ builds the loader\n\n    if changes.get(\"gradient_checkpointing\") and not getattr(arguments, \"deepspeed\"\
    , None):\n        unset = {name: value for name, value in AS_REHEARSED.items() if getattr(arguments, name, value)\
    \ is None}\n        changes = {**changes, **unset}\n    renamed = {new: changes[old] for old, new in RENAMED.items()\
    \ if old in changes and hasattr(arguments, new)}\n    changes = {**changes, **renamed}\n    before = {name:\
    \ getattr(arguments, name) for name in changes}\n    assign(changes)\n    try:\n        yield\n    finally:\n\
    \        assign(before)\n\n\ndef override_arguments(values: dict[str, Any], **own: Any) -> None:\n    \"\"\"\
    Gives `values` to each Trainer that has the batch size and accumulation of `own`. Any other is left alone.\n\
    \n    They hold only while that Trainer works, since the script may go on to build another from the same arguments.\n\
    \    \"\"\"\n    changes = {name: value for name, value in values.items() if value != own[name]}\n\n    def\
    \ is_meant(arguments: Any) -> bool:\n        return all(getattr(arguments, name, None) == own[name] for name\
    \ in _SPLIT)\n\n    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) ->\
    \ None:\n        arguments = arguments_among(args, kwargs)\n        # Older versions fix the accumulation here,\
    \ so a Trainer that is built with other values cannot be changed.\n        trainer._takes_overrides = is_meant(arguments)\n\
    \        with _changed(trainer, arguments, changes) if trainer._takes_overrides else contextlib.nullcontext():\n\
    \            original(trainer, *args, **kwargs)\n\n    def work(original: Callable[..., Any], trainer: Any,\
    \ *args: Any, **kwargs: Any) -> Any:\n        sets_its_own = kwargs.get(\"trial\") is not None  # a hyperparameter\
    \ search\n        applies = getattr(trainer, \"_takes_overrides\", False) and is_meant(trainer.args) and not\
    \ sets_its_own\n        with _changed(trainer, trainer.args, changes) if applies else contextlib.nullcontext():\n\
    \            return original(trainer, *args, **kwargs)\n\n    def patch(module: Any) -> None:\n        wrap(module.Trainer,\
    \ \"__init__\", construct)\n        for method in (\"train\", \"evaluate\", \"predict\"):\n            wrap(module.Trainer,\
    \ method, work)\n\n    after_import(\"transformers.trainer\", patch)\n\n\ndef take_savers(above: dict[str, int],\
    \ *, chunk: int, tile: int, training: int) -> None:\n    \"\"\"For a recipe, which has the savers in a module\
    \ beside this one. They serve that call of `Trainer.train`.\"\"\"\n    calls = itertools.count(1)\n\n    def\
    \ train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:\n        if next(calls)\
    \ == training:\n            __import__(\"recipe_savers\").use_savers(trainer, above, chunk, tile)\n        return\
    \ original(trainer, *args, **kwargs)\n\n    def patch(module: Any) -> None:\n        wrap(module.Trainer, \"\
    train\", train)\n        module.Trainer.takes_savers_from_a_file = True\n\n    after_import(\"transformers.trainer\"\
    , patch)\n\n\ndef sync_each_batch() -> None:\n    \"\"\"FSDP then shards the gradients after every micro-batch.\
    \ Older Trainers ignore accelerate's option for that.\"\"\"\n\n    def no_sync(original: Callable[..., Any],\
    \ accelerator: Any, *args: Any, **kwargs: Any) -> Any:\n        is_fsdp = accelerator.distributed_type == \"\
    FSDP\"\n        return contextlib.nullcontext() if is_fsdp else original(accelerator, *args, **kwargs)\n\n \
    \   after_import(\"accelerate.accelerator\", lambda module: wrap(module.Accelerator, \"no_sync\", no_sync))\n\
    \n\ndef run_hidden_sitecustomize() -> None:\n    \"\"\"As a recipe's `sitecustomize`, this file hides the next\
    \ one on the path.\"\"\"\n    import importlib.machinery\n    import importlib.util\n\n    folders = list(dict.fromkeys(map(os.path.abspath,\
    \ sys.path)))\n    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]\n    others\
    \ = [folder for folder in later if not os.path.exists(os.path.join(folder, \"swiftguard.boot\"))]\n    hidden\
    \ = importlib.machinery.PathFinder.find_spec(\"sitecustomize\", others)\n    if hidden is not None and hidden.loader\
    \ is not None:\n        sys.modules[\"sitecustomize\"] = module = importlib.util.module_from_spec(hidden)\n\
    \        hidden.loader.exec_module(module)\n\n\n\"\"\"Running a module on a slice of the positions at a time.\"\
    \"\"\n\n\nfrom typing import Any, Callable\n\nimport torch\nimport torch.utils.checkpoint\n\n\ndef recomputed(function:\
    \ Callable[..., Any], *args: Any) -> Any:\n    \"\"\"Nothing of it is kept for the backward pass, which runs\
    \ it again.\"\"\"\n    if not torch.is_grad_enabled():\n        return function(*args)\n    # ms-swift replaces\
    \ it with one that may be reentrant, under which a weight cannot be used twice.\n    checkpoint = getattr(torch.utils.checkpoint,\
    \ \"_old_checkpoint\", torch.utils.checkpoint.checkpoint)\n    # ZeRO-3 empties a weight between its uses, which\
    \ would look like another tensor.\n    return checkpoint(function, *args, use_reentrant=False, determinism_check=\"\
    none\")\n\n\ndef positions_in(hidden: Any) -> int:\n    return int(hidden.shape[:-1].numel()) if torch.is_tensor(hidden)\
    \ and hidden.ndim > 1 else 0\n\n\ndef in_tiles(forward: Callable[[Any], Any], hidden: Any, count: int) -> Any:\n\
    \    \"\"\"A mixture of experts may return its router's scores too, with a row for each position.\"\"\"\n  \
    \  positions = positions_in(hidden)\n    flat = hidden.reshape(*[1] * (hidden.ndim - 2), positions, hidden.shape[-1])\n\
    \    # With fewer positions than tiles, which other ranks may ask for, the first is repeated and then left out.\n\
    \    sizes = [len(part) for part in torch.arange(positions).tensor_split(min(count, positions))]\n    tiles\
    \ = [*flat.split(sizes, -2), *[flat[..., :1, :]] * (count - len(sizes))]\n    results = [recomputed(forward,\
    \ tile) for tile in tiles]\n\n    def joined(parts: Any) -> Any:\n        return None if parts[0] is None else\
    \ torch.cat(parts, -2)[..., :positions, :]\n\n    if torch.is_tensor(results[0]):\n        return joined(results).reshape(*hidden.shape[:-1],\
    \ -1)\n    first, *others = map(joined, zip(*results))\n    return first.reshape(*hidden.shape[:-1], -1), *others\n\
    \n\n\"\"\"Logits that are never whole: the output layer runs a slice of positions at a time, once something\
    \ is asked of them.\n\nThe model's and the trainer's own code runs unchanged on a stand-in. What treats each\
    \ position alike is noted for later,\nsuch as soft-capping or a cast. What picks positions picks hidden states.\
    \ What reduces the vocabulary runs in slices.\nAnything else gets the real tensor, which is right and saves\
    \ nothing.\n\"\"\"\n\n\nimport contextlib\nimport copy\nimport functools\nfrom dataclasses import dataclass,\
    \ field\nfrom typing import Any, Callable, Iterator, Sequence\n\nimport torch\n\n\n_ELEMENTWISE = frozenset(\n\
    \    (\"add\", \"radd\", \"sub\", \"rsub\", \"mul\", \"rmul\", \"div\", \"truediv\", \"neg\", \"pow\", \"exp\"\
    , \"log\", \"tanh\", \"clamp\")\n)\n_CASTS = frozenset((\"float\", \"double\", \"half\", \"bfloat16\", \"to\"\
    , \"detach\", \"contiguous\", \"clone\"))\n_NORMALISING = frozenset((\"softmax\", \"log_softmax\"))\n_TOTALS\
    \ = frozenset((\"sum\", \"mean\", \"nansum\", \"nanmean\"))\n_REDUCING = _TOTALS | {\"logsumexp\", \"amax\"\
    }\n_RESHAPING = frozenset((\"view\", \"reshape\", \"flatten\", \"squeeze\", \"unsqueeze\"))\n_OPERATORS = \"\
    add radd sub rsub mul rmul truediv rtruediv neg pow lt le gt ge eq ne matmul getitem setitem\"\n_OF_THE_SHAPE\
    \ = frozenset((\"shape\", \"ndim\", \"size\", \"dim\", \"numel\"))\n_OF_THE_SAMPLE = frozenset((\"dtype\", \"\
    device\", \"is_cuda\", \"requires_grad\", \"is_floating_point\"))\n\n\n@dataclass\nclass Chunking:\n    \"\"\
    \"What all logits of a training have in common.\"\"\"\n\n    size: int  # positions in a slice\n    needed_whole:\
    \ list[str] = field(default_factory=list)  # the first operation for which more than a slice was\n    wants_best:\
    \ bool = False  # an argmax was asked for, so it is taken along with the next loss\n\n\n@dataclass(eq=False,\
    \ repr=False)\nclass LazyLogits:\n    \"\"\"A dataclass, since DDP searches those for the tensors that lead\
    \ it to the weights in use.\"\"\"\n\n    hidden: Any  # one row for each position\n    head: Callable[[Any],\
    \ Any]\n    then: Callable[[Any], Any]  # what has been done to the head's output since\n    positions: Any\
    \  # the rows of `hidden`, in the shape of the logits without the vocabulary\n    sample: Any  # the logits\
    \ of one position\n    best: Any  # the argmax of each row of `hidden`, or -1\n    chunking: Chunking\n    has_early_gradient:\
    \ bool  # it is worked out with the value, which saves running the head again\n    real: Any = None\n\n    @classmethod\n\
    \    def of(cls, hidden: Any, head: Callable[[Any], Any], chunking: Chunking, *, is_frozen: bool) -> LazyLogits:\n\
    \        rows = hidden.reshape(-1, hidden.shape[-1])\n        positions, sample = torch.arange(len(rows), device=rows.device),\
    \ head(rows[:1])\n        is_early = is_frozen and sample.dtype != torch.float16  # which underflows without\
    \ the loss scale\n        shaped, best = positions.view(hidden.shape[:-1]), torch.full_like(positions, -1)\n\
    \        return cls(rows, head, lambda logits: logits, shaped, sample, best, chunking, is_early)\n\n    @classmethod\n\
    \    def __torch_function__(cls, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:\n\
    \        return _dispatch(function, *args, **kwargs or {})\n\n    def __getattr__(self, name: str) -> Any:\n\
    \        if name.startswith(\"__\") or not hasattr(torch.Tensor, name):\n            raise AttributeError(name)\n\
    \        if name in _OF_THE_SHAPE or name in _OF_THE_SAMPLE:\n            return getattr(self._without_values()\
    \ if name in _OF_THE_SHAPE else self.sample, name)\n        method = getattr(torch.Tensor, name)\n        return\
    \ functools.partial(_dispatch, method, self) if callable(method) else getattr(self.whole(name), name)\n\n  \
    \  def __len__(self) -> int:\n        return int(self.shape[0])\n\n    def __iter__(self) -> Iterator[Any]:\n\
    \        return (_dispatch(torch.Tensor.__getitem__, self, row) for row in range(len(self)))\n\n    def whole(self,\
    \ operation: str) -> Any:\n        if self.real is None:\n            if self.positions.numel() > self.chunking.size\
    \ and not self.chunking.needed_whole:\n                self.chunking.needed_whole.append(operation)\n      \
    \      with torch.set_grad_enabled(self.sample.requires_grad):\n                self.real = self.then(self.head(self.hidden[self.positions.reshape(-1)])).reshape(self.shape)\n\
    \        return self.real\n\n    def lazily(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str,\
    \ Any]) -> Any:\n        \"\"\"`function` of these logits and the further arguments. None if that needs them\
    \ whole.\"\"\"\n        if name in _RESHAPING:\n            wanted = function(self._without_values(), *args,\
    \ **kwargs)\n            keeps_rows = wanted.shape[-1:] == self.shape[-1:] and wanted.dtype == self.dtype\n\
    \            return self._at(self.positions.reshape(wanted.shape[:-1])) if keeps_rows else None\n        if\
    \ name == \"getitem\":\n            return self._at(self.positions[..., None][args[0]][..., 0]) if self._picks_positions(args[0])\
    \ else None\n        if name in (\"split\", \"chunk\") and not self._is_last(args[1] if len(args) > 1 else kwargs.get(\"\
    dim\", 0)):\n            return tuple(self._at(part[..., 0]) for part in function(self.positions[..., None],\
    \ *args, **kwargs))\n        if name == \"cross_entropy\":\n            return self._cross_entropy(function,\
    \ *args, **kwargs)\n        if name in _TOTALS and not args and not kwargs:\n            return function(self._reduced(lambda\
    \ logits: function(logits, -1)))\n        if not self._is_last(args[0] if args else kwargs.get(\"dim\", kwargs.get(\"\
    axis\"))):\n            return None\n        options = {key: value for key, value in kwargs.items() if key not\
    \ in (\"dim\", \"axis\")}\n        return self._along_the_vocabulary(name, function, args[1:], options)\n\n\
    \    def _along_the_vocabulary(self, name: str, function: Any, args: Sequence[Any], options: dict[str, Any])\
    \ -> Any:\n        if name in _NORMALISING:\n            return self.deferred(function, (self, -1, *args), options)\n\
    \        if name in _REDUCING:\n            return self._reduced(lambda logits: function(logits, -1, *args,\
    \ **options))\n        if name == \"gather\" and (index := args[0] if args else options[\"index\"]).shape[:-1]\
    \ == self.positions.shape:\n            return self._reduced(lambda logits, own: logits.gather(-1, own), index.reshape(-1,\
    \ index.shape[-1]))\n        if name == \"argmax\" and not args and not options:\n            self.chunking.wants_best,\
    \ known = True, self.best[self.positions].to(self.device)\n            with torch.no_grad():\n             \
    \   return self._reduced(lambda logits: logits.argmax(-1)) if bool((known < 0).any()) else known\n        return\
    \ None\n\n    def _cross_entropy(self, function: Any, target: Any, reduction: str = \"mean\", **options: Any)\
    \ -> Any:\n        is_unusual = any(options.get(name) is not None for name in (\"weight\", \"size_average\"\
    , \"reduce\"))\n        if is_unusual or self.ndim != 2 or target.shape != self.positions.shape:\n         \
    \   return None\n\n        def loss(logits: Any, own: Any, positions: Any) -> Any:\n            if self.chunking.wants_best:\n\
    \                self.best[positions] = logits.detach().argmax(-1).to(self.best.device)\n            return\
    \ function(logits, own, reduction=\"none\", **options)\n\n        losses = self._reduced(loss, target, self.positions)\n\
    \        if reduction == \"mean\":\n            return losses.sum() / (target != options.get(\"ignore_index\"\
    , -100)).sum()\n        return losses.sum() if reduction == \"sum\" else losses\n\n    def deferred(self, function:\
    \ Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_cast: bool = False) -> Any:\n        \"\"\"`args`\
    \ has these logits among it. None if another argument differs from position to position.\"\"\"\n        lazies\
    \ = [value for value in args if isinstance(value, LazyLogits)]\n        others = [value for value in (*args,\
    \ *kwargs.values()) if not any(value is lazy for lazy in lazies)]\n        if any(lazy.positions is not self.positions\
    \ for lazy in lazies) or not all(map(_is_constant, others)):\n            return None\n        later = as_now(function,\
    \ self.device.type)\n\n        def applied(values_of: Callable[[LazyLogits], Any]) -> Any:\n            return\
    \ later(*(values_of(value) if isinstance(value, LazyLogits) else value for value in args), **kwargs)\n\n   \
    \     result = copy.copy(self)\n        result.sample, result.then = applied(lambda lazy: lazy.sample), lambda\
    \ raw: applied(lambda lazy: lazy.then(raw))\n        if not (is_cast and torch.promote_types(self.dtype, result.dtype)\
    \ == result.dtype):\n            result.best = torch.full_like(self.best, -1)\n        return result\n\n   \
    \ def _reduced(self, reduce: Callable[..., Any], *columns: Any) -> Any:\n        \"\"\"`reduce` gets a slice\
    \ of the logits, and its part of each of the `columns`.\"\"\"\n\n        def run(hidden: Any, *own: Any) ->\
    \ Any:\n            return reduce(self.then(self.head(hidden)), *own)\n\n        has_gradient = torch.is_grad_enabled()\
    \ and self.sample.requires_grad\n        is_early = self.has_early_gradient and all(column.shape[1:].numel()\
    \ == 1 for column in columns)\n        each = (_EarlyGradient.apply if is_early else recomputed) if has_gradient\
    \ else lambda run, *own: run(*own)\n        with torch.set_grad_enabled(has_gradient):\n            columns\
    \ = self.hidden.index_select(0, self.positions.reshape(-1)), *columns\n            values = torch.cat([each(run,\
    \ *own) for own in zip(*(c.split(self.chunking.size) for c in columns))])\n        return values.reshape((*self.positions.shape,\
    \ *values.shape[1:]))\n\n    def _at(self, positions: Any) -> LazyLogits:\n        result: LazyLogits = copy.copy(self)\
    \ if torch.is_grad_enabled() else self.detach()\n        result.positions = positions\n        return result\n\
    \n    def _picks_positions(self, index: Any) -> bool:\n        \"\"\"Whether it leaves the vocabulary whole,\
    \ and last.\"\"\"\n        entries = index if isinstance(index, tuple) else (index,)\n        if any(isinstance(entry,\
    \ (list, LazyLogits)) for entry in entries) or not entries:\n            return False\n        dimensions =\
    \ (entry.ndim if getattr(entry, \"dtype\", None) == torch.bool else 1 for entry in entries)\n        reaches_it\
    \ = sum(dimensions) >= self.ndim or any(entry is Ellipsis for entry in entries)\n        last = entries[-1]\n\
    \        return not reaches_it or last is Ellipsis or (isinstance(last, slice) and last == slice(None))\n\n\
    \    def _is_last(self, dimension: Any) -> bool:\n        return isinstance(dimension, int) and dimension in\
    \ (-1, self.ndim - 1)\n\n    def _without_values(self) -> Any:\n        return torch.empty((*self.positions.shape,\
    \ self.sample.shape[-1]), dtype=self.dtype, device=\"meta\")\n\n\nclass _EarlyGradient(torch.autograd.Function):\
    \  # type: ignore[misc,unused-ignore]\n    \"\"\"For one value at each position, which depends on nothing that\
    \ is trained but that position's hidden state.\"\"\"\n\n    @staticmethod\n    def forward(context: Any, run:\
    \ Callable[..., Any], hidden: Any, *columns: Any) -> Any:\n        with torch.enable_grad():\n            hidden\
    \ = hidden.detach().requires_grad_()\n            values = run(hidden, *columns)\n            context.save_for_backward(*torch.autograd.grad(values.sum(),\
    \ hidden))\n        context.columns = len(columns)\n        return values.detach()\n\n    @staticmethod\n  \
    \  def backward(context: Any, outer: Any) -> tuple[Any, ...]:\n        (inner,) = context.saved_tensors\n  \
    \      return None, (outer.reshape(-1, 1).to(inner.device) * inner).to(inner.dtype), *[None] * context.columns\n\
    \n\ndef _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:\n    name = function.__name__[2:-2] if\
    \ function.__name__.startswith(\"__\") else function.__name__\n    lazies, result = [value for value in args\
    \ if isinstance(value, LazyLogits)], None\n    if lazies and all(lazy.real is None for lazy in lazies):\n  \
    \      if name in _ELEMENTWISE or name in _CASTS:\n            result = lazies[0].deferred(function, args, kwargs,\
    \ is_cast=name in _CASTS)\n        elif len(lazies) == 1 and lazies[0] is args[0]:\n            result = lazies[0].lazily(name,\
    \ function, args[1:], kwargs)\n    if result is not None:\n        return result\n    return function(*_made_whole(args,\
    \ name), **dict(zip(kwargs, _made_whole(list(kwargs.values()), name))))\n\n\ndef _made_whole(value: Any, operation:\
    \ str) -> Any:\n    if type(value) in (list, tuple):\n        return type(value)(_made_whole(part, operation)\
    \ for part in value)\n    return value.whole(operation) if isinstance(value, LazyLogits) else value\n\n\ndef\
    \ _is_constant(value: Any) -> bool:\n    if torch.is_tensor(value):\n        return not value.ndim and not value.requires_grad\n\
    \    return not isinstance(value, LazyLogits)\n\n\ndef as_now(function: Callable[..., Any], device_type: str,\
    \ modules: Sequence[Any] = ()) -> Callable[..., Any]:\n    \"\"\"It will run under today's autocast and gradient\
    \ mode, and with the switches that the `modules` have now.\n\n    A reference model is often the trained one\
    \ with its adapters switched off, and its logits are read after that.\n    \"\"\"\n    precision = torch.get_autocast_dtype(device_type),\
    \ torch.is_autocast_enabled(device_type)\n    has_gradient = torch.is_grad_enabled()\n    switches = [\n   \
    \     (module, {name: value for name, value in vars(module).items() if isinstance(value, (bool, str, list))})\n\
    \        for module in modules\n    ]\n\n    def later(*args: Any, **kwargs: Any) -> Any:\n        with contextlib.ExitStack()\
    \ as stack:\n            stack.enter_context(torch.autocast(device_type, *precision, cache_enabled=False))\n\
    \            stack.enter_context(torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()))\n       \
    \     for module, values in switches:\n                stack.enter_context(replaced(module, **values))\n   \
    \         return function(*args, **kwargs)\n\n    return later\n\n\ndef _add_operator(name: str) -> None:\n\
    \    setattr(LazyLogits, name, lambda self, *args: _dispatch(getattr(torch.Tensor, name), self, *args))\n\n\n\
    for _operator in _OPERATORS.split():\n    _add_operator(f\"__{_operator}__\")\n\n\n\"\"\"Keeping the inputs\
    \ of checkpointed layers in host memory until the backward pass needs them.\"\"\"\n\n\nimport contextlib\nimport\
    \ os\nimport re\nfrom pathlib import Path\nfrom typing import Any, Callable\n\nimport torch\n\n_MOST_TAKEN =\
    \ 0.8  # of what the host has free\n# By a cgroup's controller, which version 2 does not name: the file with\
    \ the limit, and what cannot be reclaimed.\n_CGROUPS = {\"\": (\"memory.max\", \"anon\"), \"memory\": (\"memory.limit_in_bytes\"\
    , \"total_rss\")}\n\n\nclass HostStore:\n    \"\"\"For one forward pass. What the host has no room for stays\
    \ on the device, since an OOM there can be caught.\"\"\"\n\n    def __init__(self) -> None:\n        self._room:\
    \ float | None = None\n\n    def checkpoint(self, original: Callable[..., Any], function: Any, hidden: Any,\
    \ *args: Any, **kwargs: Any) -> Any:\n        \"\"\"Only the hidden states move. The other inputs are the same\
    \ for all layers.\"\"\"\n        if self._room is None:\n            self._room = _free_on_the_host() * _MOST_TAKEN\
    \ / int(os.environ.get(\"LOCAL_WORLD_SIZE\", \"1\"))\n        self._room -= hidden.numel() * hidden.element_size()\n\
    \        if self._room < 0:\n            return original(function, hidden, *args, **kwargs)\n        address,\
    \ shape = hidden.data_ptr(), hidden.shape\n\n        def pack(tensor: Any) -> tuple[Any, Any]:\n           \
    \ is_hidden = tensor.shape == shape and tensor.data_ptr() == address\n            return tensor.detach().cpu()\
    \ if is_hidden else tensor.detach(), tensor.device\n\n        with torch.autograd.graph.saved_tensors_hooks(pack,\
    \ lambda packed: packed[0].to(packed[1])):\n            return original(function, hidden, *args, **kwargs)\n\
    \n\ndef _free_on_the_host() -> int:\n    \"\"\"Within the limit of each cgroup above this process, as of a container\
    \ or a Slurm job.\"\"\"\n    free = _number(Path(\"/proc/meminfo\"), \"MemAvailable:\") << 10\n    with contextlib.suppress(OSError):\n\
    \        for controller, path in re.findall(r\"(?m)^\\d+:(memory|):/(.*)\", Path(\"/proc/self/cgroup\").read_text()):\n\
    \            limit, held = _CGROUPS[controller]\n            for group in (Path(path), *Path(path).parents):\n\
    \                folder = Path(\"/sys/fs/cgroup\", controller, group)\n                with contextlib.suppress(OSError,\
    \ ValueError):\n                    free = min(free, int((folder / limit).read_text()) - _number(folder / \"\
    memory.stat\", held))\n    return free\n\n\ndef _number(file: Path, name: str) -> int:\n    (digits,) = re.findall(rf\"\
    (?m)^{name}\\s+(\\d+)\", file.read_text())\n    return int(digits)\n\n\n\"\"\"The savers: ways to run a step\
    \ in less memory, with the same gradient. They patch the model only during a step.\n\nA recipe may carry a copy\
    \ of this package after one of `patches.py`, so it imports nothing else of the probe.\n\"\"\"\n\n\nimport contextlib\n\
    import functools\nfrom typing import Any, Callable, Iterator\n\nimport torch\n\n\n_ATTENTION = \"_attn_implementation_internal\"\
    \n_MLP_NAMES = (\"mlp\", \"feed_forward\", \"ffn\", \"block_sparse_moe\", \"shared_mlp\")\n_TOWER_NAMES = (\"\
    visual\", \"vision_tower\", \"vision_model\", \"vpm\")\n\n\nclass Savers:\n    def __init__(self, trainer: Any,\
    \ chunk: int, tile: int) -> None:\n        \"\"\"`chunk` and `tile` are the positions in a slice of the logits\
    \ and of an MLP.\"\"\"\n        self._trainer, self.chunking, self.tile = trainer, Chunking(chunk), tile\n \
    \       self.above: dict[str, int] = {}  # those that are on, each with the tokens up to which a batch runs\
    \ without it\n        self.used: set[str] = set()\n        self._is_zero3 = False\n        trainer.memory_savers\
    \ = self\n        wrap(trainer, \"training_step\", self._training_step)\n        wrap(trainer, \"prediction_step\"\
    , self._prediction_step)\n\n    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs:\
    \ Any) -> Any:\n        with self._patched(keeps_logits=False):\n            return original(*args, **kwargs)\n\
    \n    def _prediction_step(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs:\
    \ Any) -> Any:\n        with self._patched(keeps_logits=not (args[0] if args else kwargs.get(\"prediction_loss_only\"\
    ))):\n            return original(model, inputs, *args, **kwargs)\n\n    @contextlib.contextmanager\n    def\
    \ _patched(self, *, keeps_logits: bool) -> Iterator[None]:\n        with contextlib.ExitStack() as undo:\n\n\
    \            def around(module: Any, name: str, wrapper: Callable[..., Any]) -> None:\n                undo.enter_context(replaced(module,\
    \ **{name: functools.partial(wrapper, getattr(module, name))}))\n\n            # Looked up for each step, since\
    \ `train` may build a new model, or shard it.\n            store, models = HostStore(), models_of(self._trainer)\
    \ if self.above else []\n            self._is_zero3 = any(hasattr(weight, \"ds_id\") for model in models for\
    \ weight in model.parameters())\n            for model in models:\n                head = head_of(model)\n \
    \               if \"chunked_loss\" in self.above and head is not None and not keeps_logits:\n             \
    \       around(head, \"_call_impl\", functools.partial(self._head, head))  # outside the module's hooks\n  \
    \              for mlp in _outermost(model, _MLP_NAMES) if \"tiled_mlp\" in self.above else ():\n          \
    \          around(mlp, \"forward\", self._mlp)\n                for tower in frozen_towers(model) if \"detached_tower\"\
    \ in self.above else ():\n                    for part in (part for part in tower.modules() if part._forward_hooks):\n\
    \                        around(part, \"_call_impl\", self._detached)\n                for layer in model.modules()\
    \ if \"activation_offload\" in self.above else ():\n                    if \"_gradient_checkpointing_func\"\
    \ in vars(layer):\n                        around(layer, \"_gradient_checkpointing_func\", functools.partial(self._checkpoint,\
    \ store))\n            yield\n\n    def _head(self, head: Any, call: Callable[..., Any], *args: Any, **kwargs:\
    \ Any) -> Any:\n        is_long = len(args) == 1 and not kwargs and positions_in(args[0]) > self.chunking.size\
    \ * (not self._is_zero3)\n        is_plain = type(head) is torch.nn.Linear and \"forward\" not in vars(head)\n\
    \        if not is_long or (self._is_zero3 and not is_plain):\n            return call(*args, **kwargs)\n  \
    \      (hidden,), is_frozen = args, not any(weight.requires_grad for weight in head.parameters())\n        if\
    \ self._is_zero3:\n            hidden, call = _gathered_once(head, call, hidden)\n        self.used.add(\"chunked_loss\"\
    )\n        later = as_now(call, hidden.device.type, list(head.modules()))\n        return LazyLogits.of(hidden,\
    \ later, self.chunking, is_frozen=is_frozen)\n\n    def _mlp(self, forward: Callable[..., Any], *args: Any,\
    \ **kwargs: Any) -> Any:\n        positions = positions_in(args[0]) if len(args) == 1 and not kwargs else 0\n\
    \        count = -(-positions // self.tile) if positions > self.above[\"tiled_mlp\"] else 1\n        if self._is_zero3\
    \ and positions:  # each tile gathers the weights, so all ranks run as many\n            most = torch.tensor(count,\
    \ device=args[0].device)\n            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)\n \
    \           count = int(most)\n        if count < 2:\n            return forward(*args, **kwargs)\n        self.used.add(\"\
    tiled_mlp\")\n        return in_tiles(forward, args[0], count)\n\n    def _detached(self, call: Callable[...,\
    \ Any], *args: Any, **kwargs: Any) -> Any:\n        \"\"\"For checkpointing's sake, a hook makes a tower's first\
    \ output need a gradient, which nothing then uses.\"\"\"\n        output = call(*args, **kwargs)\n        if\
    \ not (type(output) is torch.Tensor and output.requires_grad and output.is_leaf):\n            return output\n\
    \        self.used.add(\"detached_tower\")\n        return output.detach()\n\n    def _checkpoint(self, store:\
    \ HostStore, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:\n        if len(args) < 2 or positions_in(args[1])\
    \ <= self.above[\"activation_offload\"] or not torch.is_grad_enabled():\n            return original(*args,\
    \ **kwargs)\n        self.used.add(\"activation_offload\")\n        return store.checkpoint(original, *args,\
    \ **kwargs)\n\n\ndef models_of(trainer: Any) -> list[Any]:\n    \"\"\"The trained model and its reference, without\
    \ what DeepSpeed or DDP wrap them in.\"\"\"\n    models = (trainer.model, getattr(trainer, \"ref_model\", None))\n\
    \    return [getattr(model, \"_modules\", {}).get(\"module\", model) for model in models if model is not None]\n\
    \n\ndef head_of(model: Any) -> Any:\n    return getattr(model, \"get_output_embeddings\", lambda: None)()\n\n\
    \ndef fuse_attention(trainer: Any) -> Callable[[], None]:\n    \"\"\"Returns what puts it back, for each part\
    \ of the model as it was.\"\"\"\n    configs = [vars(module).get(\"config\") for model in models_of(trainer)\
    \ for module in model.modules()]\n    configs += [getattr(config, name, None) for config in configs for name\
    \ in getattr(config, \"sub_configs\", ())]\n    before = [(config, vars(config)[_ATTENTION]) for config in configs\
    \ if _ATTENTION in getattr(config, \"__dict__\", ())]\n    for model in models_of(trainer):\n        model.set_attn_implementation(\"\
    sdpa\")\n\n    def put_back() -> None:\n        for config, kind in before:\n            vars(config)[_ATTENTION]\
    \ = kind\n\n    return put_back\n\n\ndef frozen_towers(model: Any) -> list[Any]:\n    \"\"\"Those none of whose\
    \ layers is trained. What follows the layers may be.\"\"\"\n\n    def is_trained(tower: Any) -> bool:\n    \
    \    layers = (part for part in tower.modules() if isinstance(part, torch.nn.ModuleList))\n        return any(weight.requires_grad\
    \ for part in layers for weight in part.parameters())\n\n    return [tower for tower in _outermost(model, _TOWER_NAMES)\
    \ if not is_trained(tower)]\n\n\ndef _outermost(module: Any, names: tuple[str, ...]) -> Iterator[Any]:\n   \
    \ \"\"\"So a mixture of experts is tiled as a whole.\"\"\"\n    for name, child in module.named_children():\n\
    \        yield from [child] if name in names else _outermost(child, names)\n\n\ndef _gathered_once(head: Any,\
    \ call: Callable[..., Any], hidden: Any) -> tuple[Any, Callable[[Any], Any]]:\n    \"\"\"Ranks need different\
    \ numbers of slices, so under ZeRO-3 those run on a copy of the gathered weights.\"\"\"\n    with replaced(head,\
    \ forward=lambda own: (own.view_as(own), *(weight.clone() for weight in head.parameters()))):\n        hidden,\
    \ *weights = call(hidden)\n    return hidden, lambda rows: torch.nn.functional.linear(rows, *weights)\n\n\n\
    def use_savers(trainer: Any, above: dict[str, int], chunk: int, tile: int) -> None:\n    \"\"\"For a recipe,\
    \ as `train` is called. That may yet build a new model.\"\"\"\n\n    def loop(original: Callable[..., Any],\
    \ *args: Any, **kwargs: Any) -> Any:\n        fuse_attention(trainer)\n        return original(*args, **kwargs)\n\
    \n    if \"attention\" in above:\n        wrap(trainer, \"_inner_training_loop\", loop)\n    if above.keys()\
    \ - {\"attention\"}:\n        Savers(trainer, chunk, tile).above.update(above)\n"}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, accelerate: 1.16.0, deepspeed: 0.20.3, ms-swift: 4.6.0, peft: 0.20.0, torch: 2.13.0+cpu,
  transformers: 5.19.0, trl: 0.29.1, swiftguard: 0.1.0}
date: '2027-01-03T01:49:44+00:00'
trials:
- launch: 1
  kind: rehearsal
  changes: {}
  result: host_oom
  phase: forward
  peak_gib: 1.78
  rungs: 4
  seconds: 19.0
