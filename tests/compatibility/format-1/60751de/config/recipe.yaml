# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [swift, sft, --model, m, --deepspeed, /tmp/team-ehxn1o02/config/work/r.files/deepspeed-39e60dd0df.json,
  --per_device_train_batch_size, '1', --gradient_accumulation_steps, '4']
env: {PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', PYTORCH_ALLOC_CONF: 'expandable_segments:True'}
workdir: /tmp/team-ehxn1o02/config/work
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 4
original: {batch_size: 2, grad_accum: 2, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 1, expandable_segments: false}
settings: {batch_size: 1, grad_accum: 4, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 1, expandable_segments: true}
evidence: full-run
checked: {batch_size: 'not measured: the probe did not run'}
memory: {peak_gib: 1.95, limit_gib: 2.15}
data_loss: {rows: 0, of: null, tokens: 0, of_tokens: null}
files: {/tmp/team-ehxn1o02/config/work/r.files/deepspeed-39e60dd0df.json: "{\n  \"zero_optimization\": {\n    \"\
    stage\": 1\n  },\n  \"train_micro_batch_size_per_gpu\": 1\n}\n"}
hardware:
- {name: Emulated GPU 2.15GiB, memory_gib: 2.15}
versions: {python: 3.11.7, deepspeed: 0.17.6, ms-swift: 4.6.0, transformers: 4.57.6, swiftguard: 0.1.0}
date: '2027-01-03T01:52:58+00:00'
trials:
- launch: 1
  kind: real
  changes: {}
  result: gpu_oom
  phase: forward
  seconds: 0.4
- launch: 2
  kind: short
  changes: {batch_size: 1, grad_accum: 4, expandable_segments: true}
  result: passed
  step: 3
  peak_gib: 1.95
  seconds: 0.3
