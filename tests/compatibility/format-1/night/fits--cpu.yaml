# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [./swift, sft, --model, m, --dataset, fits.json, --per_device_train_batch_size, '4', --gradient_accumulation_steps,
  '4', --use_cpu, 'true']
env: {CUDA_VISIBLE_DEVICES: '', USE_HF: '1'}
workdir: /srv/team/night
framework: ms-swift
world_size: 1
effective_batch: 16
original: {batch_size: 8, grad_accum: 2, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
settings: {batch_size: 4, grad_accum: 4, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
evidence: first-steps
memory: {peak_gib: 0.79, limit_gib: 1.0}
data_loss: {rows: 0, of: null}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, swiftguard: 0.1.0}
date: '2026-12-26T09:26:20+00:00'
trials:
- launch: 1
  kind: short
  changes: {}
  result: host_oom
  peak_gib: 0.01
  seconds: 0.1
- launch: 2
  kind: short
  changes: {batch_size: 2, grad_accum: 8}
  result: passed
  peak_gib: 0.4
  seconds: 0.6
- launch: 3
  kind: short
  changes: {batch_size: 4, grad_accum: 4}
  result: passed
  peak_gib: 0.79
  seconds: 0.7
