# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 2
command: [swift, rlhf, --rlhf_type, dpo, --model, ./tiny, --model_type, llama, --template, qwen, --use_hf, 'true',
  --check_model, 'false', --torch_dtype, float32, --report_to, none, --dataloader_num_workers, '0', --num_train_epochs,
  '1', --output_dir, out, --dataset, pairs.jsonl, --per_device_train_batch_size, '8', --gradient_accumulation_steps,
  '1', --use_cpu, 'true']
env: {CUDA_VISIBLE_DEVICES: '', PYTHONPATH: recipe.files/plan-e4573017}
workdir: .
plan:
  costs:
  - {tokens: 1006, attention: 1012036, logits: 1006, pixels: 0, vision_attention: 0}
  overhead: 32
  weighting: rows
  packing: true
  savers: {chunked_loss: 0, lean_adapters: 0}
  chunk: 128
  spared: {all_up_to: 2313, none_from: 2313}
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 8
original: {batch_size: 8, grad_accum: 1, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
settings: {batch_size: 1, grad_accum: 8, eval_batch_size: 1, max_length: null, max_pixels: null, checkpointing: true,
  zero_stage: 0}
evidence: worst-case
checked: {batch_size: 6.4e-07, chunked_loss: 7.6e-07, lean_adapters: 2.4e-07, packing: 4.0e-07, spared_layers: 2.4e-07}
memory: {peak_gib: 2.01, limit_gib: 2.54}
data_loss: {rows: 0, of: 24, tokens: 0, of_tokens: 1264}
peak_parts_gib: {weights: 0.02, gradients: 0.0, optimizer: 0.0, activations: 0.0, logits: 0.31, runtime: 1.68}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, accelerate: 1.16.0, deepspeed: 0.20.3, ms-swift: 4.6.0, peft: 0.20.0, torch: 2.13.0+cpu,
  transformers: 5.19.0, trl: 0.29.1, swiftguard: 0.2.0}
date: '2027-01-04T19:39:27+00:00'
trials:
- launch: 1
  kind: rehearsal
  changes: {}
  result: host_oom
  phase: forward
  peak_gib: 2.01
  rungs: 7
  seconds: 36.4
