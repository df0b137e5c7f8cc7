# Every job is searched on every target. Paths are relative to this file, and every node must see them.
format: 1
output: nightly
timeout: 30m
max_token_loss: 2  # percent. A few long rows can hold most of what is trained on
targets:
  - {name: a100x2, gpus: 2, accelerator: A100}
  - {name: as-24g, gpus: 1, memory_limit: 24GiB}  # any card, held to the size of a smaller one
jobs:
  - name: qwen-lora
    command: >
      swift sft --model Qwen/Qwen2.5-7B-Instruct --dataset data/chat.jsonl
      --per_device_train_batch_size 8 --max_length 4096
    effective_batch: 64
    must_fit: [a100x2]  # or the night fails, every night
  - name: qwen-vl-lora
    command: [swift, sft, --model, Qwen/Qwen2.5-VL-7B-Instruct, --dataset, data/images.jsonl,
              --per_device_train_batch_size, 4, --gradient_accumulation_steps, 4]
    env: {MAX_PIXELS: 1003520}
    keep: [max_length]  # its images may be scaled, but no row may be lost
