# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [./swift, sft, --model, m, --dataset, fits.json, --per_device_train_batch_size, '8', --gradient_accumulation_steps,
  '2', --use_cpu, 'true']
env: {CUDA_VISIBLE_DEVICES: '', USE_HF: '1'}
workdir: /tmp/team-e49z5qft/night
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 16
original: {batch_size: 8, grad_accum: 2, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
settings: {batch_size: 8, grad_accum: 2, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
evidence: first-steps
checked: {}
memory: {peak_gib: 0.02, limit_gib: 1.0}
data_loss: {rows: 0, of: null, tokens: 0, of_tokens: null}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, swiftguard: 0.1.0}
date: '2027-01-03T01:50:04+00:00'
trials:
- launch: 1
  kind: short
  changes: {}
  result: passed
  peak_gib: 0.02
  seconds: 0.8
