# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 1
command: [swift, sft, --model, ./tiny, --model_type, llama, --template, qwen, --use_cpu, 'true', --use_hf, 'true',
  --check_model, 'false', --report_to, none, --dataloader_num_workers, '0', --torch_dtype, float32, --lora_dropout,
  '0', --logging_steps, '1', --num_train_epochs, '1', --dataset, outlier.jsonl, late.jsonl, --max_length, '512',
  --per_device_train_batch_size, '2', --gradient_accumulation_steps, '6', --output_dir, out]
env: {CUDA_VISIBLE_DEVICES: '', MASTER_ADDR: 127.0.0.1}
workdir: /srv/team
framework: ms-swift
world_size: 1
effective_batch: 12
original: {batch_size: 12, grad_accum: 1, eval_batch_size: 1, max_length: 8192, max_pixels: null, checkpointing: true,
  zero_stage: 0}
settings: {batch_size: 2, grad_accum: 6, eval_batch_size: 1, max_length: 512, max_pixels: null, checkpointing: true,
  zero_stage: 0}
evidence: worst-case
memory: {peak_gib: 2.1, limit_gib: 2.54}
data_loss: {rows: 1, of: 193}
peak_parts_gib: {weights: 0.02, gradients: 0.0, optimizer: 0.0, activations: 0.0, logits: 0.52, runtime: 1.57}
data_loss_kinds: {rows_dropped: 1}
hardware:
- {name: CPU (x86_64), memory_gib: 23.54}
versions: {python: 3.11.7, accelerate: 1.16.0, deepspeed: 0.20.3, ms-swift: 4.6.0, peft: 0.20.0, torch: 2.13.0+cpu,
  transformers: 5.19.0, trl: 0.29.1, swiftguard: 0.1.0}
date: '2026-12-26T09:22:34+00:00'
trials:
- launch: 1
  kind: rehearsal
  changes: {batch_size: 1, grad_accum: 12}
  result: host_oom
  phase: forward
  peak_gib: 2.1
  rungs: 5
  seconds: 32.3
