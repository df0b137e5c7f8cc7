# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [python, train.py]
env: {PYTHONPATH: /tmp/team-e49z5qft/arguments/work/r.files/arguments-93956cbe}
workdir: /tmp/team-e49z5qft/arguments/work
framework: hf-trainer
world_size: 1
effective_batch: 12
original: {batch_size: 12, grad_accum: 1, eval_batch_size: 8, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 0}
settings: {batch_size: 6, grad_accum: 2, eval_batch_size: 8, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 0}
evidence: full-run
memory: {peak_gib: 1.95, limit_gib: 5.66}
data_loss: {rows: 0, of: null}
files: {/tmp/team-e49z5qft/arguments/work/r.files/arguments-93956cbe/sitecustomize.py: "\"\"\"Patching a library\
    \ when it is imported, and setting a Trainer's arguments from outside its script.\n\nA recipe for a script that\
    \ builds its own arguments carries a copy of this file, so it must stand alone.\n\"\"\"\n\nfrom __future__ import\
    \ annotations\n\nimport functools\nimport sys\nfrom typing import Any, Callable\n\n\nclass _AfterImport:\n \
    \   def __init__(self, name: str, patch: Callable[[Any], None]) -> None:\n        self._name = name\n      \
    \  self._patch = patch\n        self._searching = False\n\n    def find_spec(self, name: str, path: Any = None,\
    \ target: Any = None) -> Any:\n        if name != self._name or self._searching:\n            return None\n\
    \        import importlib.util\n\n        self._searching = True\n        try:\n            spec = importlib.util.find_spec(name)\n\
    \        finally:\n            self._searching = False\n        if spec is not None and spec.loader is not None:\n\
    \            execute = spec.loader.exec_module\n\n            def execute_and_patch(module: Any) -> None:\n\
    \                execute(module)\n                if module.__name__ == self._name:  # a zip file has one loader\
    \ for all its modules\n                    self._patch(module)\n\n            spec.loader.exec_module = execute_and_patch\
    \  # type: ignore[method-assign]\n        return spec\n\n\ndef after_import(name: str, patch: Callable[[Any],\
    \ None]) -> None:\n    if name in sys.modules:\n        patch(sys.modules[name])\n    else:\n        sys.meta_path.insert(0,\
    \ _AfterImport(name, patch))\n\n\ndef wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:\n  \
    \  \"\"\"`wrapper` gets the original method, then its arguments.\"\"\"\n    original = getattr(owner, name)\n\
    \n    @functools.wraps(original)\n    def wrapped(*args: Any, **kwargs: Any) -> Any:\n        return wrapper(original,\
    \ *args, **kwargs)\n\n    setattr(owner, name, wrapped)\n\n\ndef override_arguments(values: dict[str, Any])\
    \ -> None:\n    def construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:\n\
    \        for argument in (*args, *kwargs.values()):\n            if hasattr(argument, \"per_device_train_batch_size\"\
    ):\n                for name, value in values.items():\n                    if hasattr(argument, name):\n  \
    \                      setattr(argument, name, value)\n        original(trainer, *args, **kwargs)\n\n    after_import(\"\
    transformers.trainer\", lambda module: wrap(module.Trainer, \"__init__\", construct))\n\n\noverride_arguments({'per_device_train_batch_size':\
    \ 6, 'gradient_accumulation_steps': 2, 'per_device_eval_batch_size': 8, 'gradient_checkpointing': False})\n"}
hardware:
- {name: Emulated GPU 5.66GiB, memory_gib: 5.66}
versions: {python: 3.11.7, deepspeed: 0.17.6, ms-swift: 4.6.0, transformers: 4.57.6, swiftguard: 0.1.0}
date: '2027-01-03T01:49:21+00:00'
trials:
- launch: 1
  kind: real
  changes: {batch_size: 8}
  result: gpu_oom
  phase: forward
  seconds: 0.1
- launch: 2
  kind: short
  changes: {batch_size: 3, grad_accum: 4}
  result: passed
  step: 3
  seconds: 0.1
- launch: 3
  kind: short
  changes: {batch_size: 6, grad_accum: 2}
  result: passed
  step: 3
  seconds: 0.2
