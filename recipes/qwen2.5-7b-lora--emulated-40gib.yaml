# Written by swiftguard. Train with it: swiftguard replay RECIPE
format: 2
command: [swift, sft, --model, Qwen/Qwen2.5-7B, --model_type, qwen2, --template, qwen, --use_hf, 'true', --check_model,
  'false', --report_to, none, --dataloader_num_workers, '0', --tuner_type, lora, --torch_dtype, bfloat16, --dataset,
  train.jsonl, --max_length, '8192', --num_train_epochs, '1', --output_dir, out, --per_device_train_batch_size,
  '1', --gradient_accumulation_steps, '16']
env: {PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', PYTORCH_ALLOC_CONF: 'expandable_segments:True'}
workdir: .
framework: ms-swift
trainer: ms-swift
world_size: 1
effective_batch: 16
original: {batch_size: 4, grad_accum: 4, eval_batch_size: 1, max_length: 8192, max_pixels: null, checkpointing: true,
  zero_stage: 0, expandable_segments: false}
settings: {batch_size: 1, grad_accum: 16, eval_batch_size: 1, max_length: 8192, max_pixels: null, checkpointing: true,
  zero_stage: 0, expandable_segments: true}
evidence: worst-case
checked: {batch_size: 'not measured: the typed gradient does not follow the loss'}
memory: {peak_gib: 29.12, limit_gib: 39.55}
data_loss: {rows: 0, of: 64, tokens: 0, of_tokens: 51414}
peak_parts_gib: {weights: 14.26, gradients: 0.08, optimizer: 0.15, activations: 1.78, logits: 12.33, runtime: 0.52}
hardware:
- {name: Emulated GPU 40GiB, memory_gib: 40.0}
versions: {python: 3.11.7, accelerate: 1.16.0, ms-swift: 4.6.0, peft: 0.20.0, qwen-vl-utils: 0.0.14, torch: 2.14.1,
  transformers: 5.19.0, trl: 0.29.1, swiftguard: 0.2.0}
date: '2027-01-04T19:40:27+00:00'
trials:
- launch: 1
  kind: rehearsal
  changes: {expandable_segments: true}
  result: gpu_oom
  phase: loss
  peak_gib: 29.12
  rungs: 6
  seconds: 13.9
