# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [python, train.py]
env: {PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', PYTORCH_ALLOC_CONF: 'expandable_segments:True', PYTHONPATH: /tmp/team-e49z5qft/60751de/arguments/work/r.files/arguments-6eca27ff}
workdir: /tmp/team-e49z5qft/60751de/arguments/work
framework: hf-trainer
trainer: transformers
world_size: 1
effective_batch: 12
original: {batch_size: 12, grad_accum: 1, eval_batch_size: 8, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 0, expandable_segments: false}
settings: {batch_size: 6, grad_accum: 2, eval_batch_size: 8, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 0, expandable_segments: true}
evidence: full-run
checked: {batch_size: 'not measured: the probe did not run'}
memory: {peak_gib: null, limit_gib: 5.66}
data_loss: {rows: 0, of: null, tokens: 0, of_tokens: null}
files: {/tmp/team-e49z5qft/60751de/arguments/work/r.files/arguments-6eca27ff/sitecustomize.py: "\"\"\"Patching a\
    \ library when it is imported, and setting a Trainer's arguments from outside its script.\n\nA recipe for a\
    \ script that builds its own arguments carries a copy of this file, so it must stand alone.\n\"\"\"\n\nfrom\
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
    \        hidden.loader.exec_module(module)\n\n\noverride_arguments({'per_device_train_batch_size': 6, 'gradient_accumulation_steps':\
    \ 2, 'per_device_eval_batch_size': 8, 'gradient_checkpointing': False}, per_device_train_batch_size=12, gradient_accumulation_steps=1,\
    \ per_device_eval_batch_size=8, gradient_checkpointing=False)\nrun_hidden_sitecustomize()\n"}
hardware:
- {name: Emulated GPU 5.66GiB, memory_gib: 5.66}
versions: {python: 3.11.7, deepspeed: 0.17.6, ms-swift: 4.6.0, transformers: 4.57.6, swiftguard: 0.1.0}
date: '2027-01-03T01:49:22+00:00'
trials:
- launch: 1
  kind: real
  changes: {batch_size: 8}
  result: gpu_oom
  phase: forward
  seconds: 0.2
- launch: 2
  kind: short
  changes: {batch_size: 3, grad_accum: 4, expandable_segments: true}
  result: passed
  step: 3
  seconds: 0.2
- launch: 3
  kind: short
  changes: {batch_size: 6, grad_accum: 2, expandable_segments: true}
  result: passed
  step: 3
  seconds: 0.2
