# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [swift, sft, --model, m, --deepspeed, /srv/team/gpus/work/recipe.files/deepspeed-cc7b58e6f5.json, --gradient_checkpointing,
  'false', --per_device_train_batch_size, '2', --gradient_accumulation_steps, '4', --save_steps, '2']
env: {NPROC_PER_NODE: '2'}
workdir: /srv/team/gpus/work
framework: ms-swift
world_size: 2
effective_batch: 16
original: {batch_size: 8, grad_accum: 1, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 2}
settings: {batch_size: 2, grad_accum: 4, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: false,
  zero_stage: 2}
evidence: full-run
memory: {peak_gib: null, limit_gib: 4.49}
data_loss: {rows: 0, of: null}
files: {/srv/team/gpus/work/recipe.files/deepspeed-cc7b58e6f5.json: "{\n  \"zero_optimization\": {\n    \"stage\"\
    : 2\n  },\n  \"train_micro_batch_size_per_gpu\": 2,\n  \"gradient_accumulation_steps\": 4\n}\n"}
omitted_secrets: [--hub_token]
hardware:
- {name: Simulated GPU, memory_gib: 4.49}
- {name: Simulated GPU, memory_gib: 4.49}
versions: {python: 3.11.7, deepspeed: 0.17.6, ms-swift: 4.6.0, transformers: 4.57.6, swiftguard: 0.1.0}
date: '2026-12-26T09:26:22+00:00'
trials:
- launch: 1
  kind: real
  changes: {}
  result: gpu_oom
  phase: forward
  step: 4
  seconds: 0.1
