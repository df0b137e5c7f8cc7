# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [swift, sft, --model, ./tiny, --model_type, llama, --template, qwen, --use_cpu, 'true', --use_hf, 'true',
  --check_model, 'false', --report_to, none, --dataloader_num_workers, '0', --torch_dtype, float32, --lora_dropout,
  '0', --logging_steps, '1', --num_train_epochs, '1', --dataset_shuffle, 'false', --train_dataloader_shuffle, 'false',
  --dataset, late.jsonl, --per_device_train_batch_size, '12', --gradient_accumulation_steps, '1', --output_dir,
  out, --label_smoothing_factor, '0.1']
env: {CUDA_VISIBLE_DEVICES: '', PYTHONPATH: /tmp/team-e49z5qft/pieces/r.files/pieces-028075ec}
workdir: /tmp/team-e49z5qft/pieces
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 12
original: {batch_size: 12, grad_accum: 1, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
settings: {batch_size: 1, grad_accum: 12, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
evidence: worst-case
checked: {batch_size: 2.3e-06}
memory: {peak_gib: 1.88, limit_gib: 2.54}
data_loss: {rows: 0, of: 144, tokens: 0, of_tokens: 2658}
peak_parts_gib: {weights: 0.02, gradients: 0.0, optimizer: 0.0, activations: 0.0, logits: 0.26, runtime: 1.6}
files: {/tmp/team-e49z5qft/pieces/r.files/pieces-028075ec/sitecustomize.py: "\"\"\"Patching a library when it is\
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
    \        hidden.loader.exec_module(module)\n\n\n\"\"\"Running a batch in pieces that add up to its gradient.\n\
    \nA collated batch cannot be sliced, so its rows are fetched and collated again. A recipe may carry a copy of\
    \ this file\nafter one of `patches.py`, so it imports nothing else of the probe, and torch only once the trainer\
    \ has.\n\"\"\"\n\n\nimport collections\nimport contextlib\nimport copy\nimport itertools\nimport random\nimport\
    \ sys\nfrom typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence\n\n\nWEIGHTINGS = (\"scaled\"\
    , \"tokens\", \"labels\", \"rows\")\nIGNORED = -100\n_MOST_AHEAD = 4096  # batches that a loader may have asked\
    \ its sampler for\n\n\ndef random_state() -> Callable[[], None]:\n    \"\"\"Returns what puts it back. It waits\
    \ for no device.\"\"\"\n    import numpy\n    import torch\n\n    python, arrays, host = random.getstate(),\
    \ numpy.random.get_state(), torch.get_rng_state()\n    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized()\
    \ else []\n\n    def put_back() -> None:\n        random.setstate(python)\n        numpy.random.set_state(arrays)\n\
    \        torch.set_rng_state(host)\n        for card, state in enumerate(cards):\n            torch.cuda.set_rng_state(state,\
    \ card)\n\n    return put_back\n\n\ndef collated(collate: Callable[[list[Any]], Any], rows: Sequence[Any]) ->\
    \ Any:\n    \"\"\"Collators change the rows that they are given.\"\"\"\n    return collate([list(map(copy.copy,\
    \ row)) if isinstance(row, list) else copy.copy(row) for row in rows])\n\n\ndef is_same(first: Any, second:\
    \ Any) -> bool:\n    \"\"\"In all their tensors, wherever those are.\"\"\"\n    if isinstance(first, Mapping):\n\
    \        return (\n            isinstance(second, Mapping)\n            and first.keys() == second.keys()\n\
    \            and all(is_same(first[k], second[k]) for k in first)\n        )\n    if isinstance(first, (list,\
    \ tuple)):\n        return isinstance(second, (list, tuple)) and len(first) == len(second) and all(map(is_same,\
    \ first, second))\n    if hasattr(first, \"is_floating_point\"):\n        return getattr(second, \"shape\",\
    \ None) == first.shape and bool(first.cpu().equal(second.cpu().to(first.dtype)))\n    return True\n\n\nclass\
    \ Origin(NamedTuple):\n    dataset: Any\n    collate: Callable[[list[Any]], Any]\n    indices: list[int]\n\n\
    \nclass Origins:\n    \"\"\"Notes which rows each loader asks for. That is in this process, so nothing more\
    \ has to come from the workers.\"\"\"\n\n    def __init__(self) -> None:\n        self._base = sys.modules[\"\
    torch.utils.data.dataloader\"]._BaseDataLoaderIter\n        self._original = self._base._next_index\n      \
    \  self._latest: collections.deque[Origin] | None = None\n        self._training: collections.deque[Origin]\
    \ | None = None\n        wrap(self._base, \"_next_index\", self._note)\n\n    def close(self) -> None:\n   \
    \     self._base._next_index = self._original\n\n    def _note(self, original: Callable[[Any], Any], iterator:\
    \ Any) -> Any:\n        if getattr(iterator, \"_noted_sampler\", None) is not iterator._sampler_iter:  # a new\
    \ epoch\n            iterator._noted_sampler, iterator._noted = iterator._sampler_iter, collections.deque(maxlen=_MOST_AHEAD)\n\
    \        self._latest = iterator._noted\n        indices = original(iterator)\n        if isinstance(indices,\
    \ list) and indices and indices[0] is not None:  # a stream's rows have no numbers\n            iterator._noted.append(Origin(iterator._dataset,\
    \ iterator._collate_fn, indices))\n        return indices\n\n    def of_the_latest(self) -> Origin | None:\n\
    \        return self._latest.popleft() if self._latest else None\n\n    def following(self, batches: Iterator[Any],\
    \ found: list[Origin | None]) -> Iterator[Any]:\n        \"\"\"The training's batches, while the origin of each\
    \ is added to `found`.\"\"\"\n        self._latest = None\n        for batch in batches:\n            # The\
    \ last batches of an epoch were asked for before an evaluation could come between.\n            self._training\
    \ = self._training if self._latest is None else self._latest\n            found.append(self._training.popleft()\
    \ if self._training else None)\n            yield batch\n\n\nclass Piece(NamedTuple):\n    inputs: Any\n   \
    \ weight: float = 1.0\n\n\nclass TypedBatch:\n    def __init__(self, inputs: Any, origin: Origin | None) ->\
    \ None:\n        self.inputs, self.origin = copy.copy(inputs), origin  # the trainer takes keys out of its own\n\
    \        self._rows: list[Any] | None = None\n\n    def rows(self) -> list[Any]:\n        \"\"\"Empty unless\
    \ they give this very batch again, which random or substituted ones do not.\"\"\"\n        if self._rows is\
    \ None:\n            self._rows = []\n            if self.origin is not None:\n                (dataset, collate,\
    \ indices), put_back = self.origin, random_state()\n                try:\n                    fetch_all = getattr(dataset,\
    \ \"__getitems__\", None)\n                    rows = fetch_all(indices) if fetch_all else [dataset[index] for\
    \ index in indices]\n                    self._rows = rows if is_same(self.inputs, collated(collate, rows))\
    \ else []\n                finally:\n                    put_back()\n        return self._rows\n\n\ndef weights(weighting:\
    \ str, batches: Sequence[Any], sizes: Sequence[int]) -> list[float]:\n    \"\"\"A loss is already `scaled` for\
    \ the whole step, or a mean over next `tokens`, all `labels`, or `rows`.\"\"\"\n    counts = list(sizes)\n \
    \   if weighting != \"rows\" and all(\"labels\" in batch for batch in batches):\n        labels = [batch[\"\
    labels\"] for batch in batches]\n        shifted = [own[..., 1:] if weighting == \"tokens\" and own.ndim > 1\
    \ else own for own in labels]\n        counts = [int((own != IGNORED).sum()) for own in shifted]\n    return\
    \ [float(count > 0) if weighting == \"scaled\" else count / (sum(counts) or 1) for count in counts]\n\n\ndef\
    \ pieces_of(collate: Callable[[list[Any]], Any], groups: Sequence[Sequence[Any]], weighting: str) -> list[Piece]:\n\
    \    batches = [collated(collate, group) for group in groups]\n    pieces = list(map(Piece, batches, weights(weighting,\
    \ batches, list(map(len, groups)))))\n    # A piece with no label has no finite mean. Another stands in at no\
    \ weight, since other ranks may count the pieces.\n    stand_in = next((piece.inputs for piece in reversed(pieces)\
    \ if piece.weight), None)\n    return [piece if piece.weight or stand_in is None else Piece(stand_in, 0.0) for\
    \ piece in pieces]\n\n\ndef on_the_device(trainer: Any, inputs: Any) -> Any:\n    return sys.modules[\"accelerate.utils\"\
    ].send_to_device(copy.copy(inputs), trainer.args.device)\n\n\ndef run_pieces(trainer: Any, step: Callable[[Any],\
    \ Any], pieces: Sequence[Piece]) -> list[Any]:\n    \"\"\"Their weighted losses. Only the last may reduce the\
    \ gradients, or make DeepSpeed apply them.\"\"\"\n    accelerator, losses = trainer.accelerator, []\n    backward,\
    \ syncs = accelerator.backward, accelerator.sync_gradients\n    try:\n        for number, (inputs, weight) in\
    \ enumerate(pieces, start=1):\n            is_last = number == len(pieces)\n            accelerator.gradient_state._set_sync_gradients(syncs\
    \ and is_last)\n            accelerator.backward = lambda loss, *args, by=weight, **kwargs: backward(loss *\
    \ by, *args, **kwargs)\n            is_plain = is_last or trainer.is_deepspeed_enabled\n            with contextlib.nullcontext()\
    \ if is_plain else accelerator.no_sync(trainer.model_wrapped):\n                losses.append(step(on_the_device(trainer,\
    \ inputs)) * weight)\n    finally:\n        accelerator.backward = backward\n        accelerator.gradient_state._set_sync_gradients(syncs)\n\
    \    return losses\n\n\ndef split_batches(rows: int, weighting: str, *, of: int, training: int) -> None:\n \
    \   \"\"\"For a recipe: in that call of `Trainer.train`, a micro-batch `of` that size runs in pieces of so many\
    \ `rows`.\"\"\"\n    calls = itertools.count(1)\n\n    def train(original: Callable[..., Any], trainer: Any,\
    \ *args: Any, **kwargs: Any) -> Any:\n        if next(calls) != training or trainer.args.per_device_train_batch_size\
    \ != of:\n            return original(trainer, *args, **kwargs)\n        origins, found = Origins(), []  # type:\
    \ ignore[var-annotated]\n\n        def fetch(original: Callable[..., Any], batches: Iterator[Any], *args: Any,\
    \ **kwargs: Any) -> Any:\n            found.clear()\n            return original(origins.following(batches,\
    \ found), *args, **kwargs)\n\n        def step(original: Callable[..., Any], model: Any, inputs: Any, *args:\
    \ Any, **kwargs: Any) -> Any:\n            batch = TypedBatch(inputs, found.pop(0) if found else None)\n   \
    \         starts = range(0, len(batch.origin.indices) if batch.origin else 1, rows)\n            pieces = [Piece(inputs,\
    \ float(not start)) for start in starts]  # as many as the other ranks run\n            if batch.origin and\
    \ batch.rows():\n                pieces = pieces_of(batch.origin.collate, [batch.rows()[n : n + rows] for n\
    \ in starts], weighting)\n            return sum(run_pieces(trainer, lambda piece: original(model, piece, *args,\
    \ **kwargs), pieces))\n\n        usual = trainer.get_batch_samples, trainer.training_step\n        wrap(trainer,\
    \ \"get_batch_samples\", fetch)\n        wrap(trainer, \"training_step\", step)\n        try:\n            return\
    \ original(trainer, *args, **kwargs)\n        finally:\n            origins.close()\n            trainer.get_batch_samples,\
    \ trainer.training_step = usual\n\n    def patch(module: Any) -> None:\n        wrap(module.Trainer, \"train\"\
    , train)\n        module.Trainer.splits_its_batches = True\n\n    after_import(\"transformers.trainer\", patch)\n\
    \n\nsplit_batches(**{'rows': 1, 'of': 12, 'weighting': 'tokens', 'training': 1})\nrun_hidden_sitecustomize()\n"}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, accelerate: 1.16.0, deepspeed: 0.20.3, ms-swift: 4.6.0, peft: 0.20.0, torch: 2.13.0+cpu,
  transformers: 5.19.0, trl: 0.29.1, swiftguard: 0.1.0}
date: '2027-01-03T01:49:57+00:00'
trials:
- launch: 1
  kind: rehearsal
  changes: {}
  result: host_oom
  phase: forward
  peak_gib: 2.13
  rungs: 5
  seconds: 12.8
