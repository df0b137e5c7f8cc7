format: 1
jobs:
- command:
  - ./swift
  - sft
  - --model
  - m
  - --dataset
  - fits.json
  - --per_device_train_batch_size
  - '8'
  - --gradient_accumulation_steps
  - '1'
  effective_batch: 16
  env:
    USE_HF: '1'
  name: fits
- command:
  - ./swift
  - sft
  - --model
  - m
  - --dataset
  - broken.json
  - --per_device_train_batch_size
  - '8'
  - --gradient_accumulation_steps
  - '1'
  name: broken
- command:
  - ./swift
  - sft
  - --model
  - m
  - --dataset
  - huge.json
  - --per_device_train_batch_size
  - '1'
  - --gradient_accumulation_steps
  - '1'
  name: huge
output: nightly
targets:
- gpus: 0
  memory_limit: 1GiB
  name: cpu
- accelerator: H100
  gpus: 8
  name: h100
timeout: 5m
