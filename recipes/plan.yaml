# `make recipes` measures this plan. The model and the data are built by examples/tiny/build.py.
format: 1
output: nightly
timeout: 15m
targets:
  - {name: cpu-2600mib, gpus: 0, memory_limit: 2600MiB}
jobs:
  - name: tiny-sft-long-row
    command: >
      swift sft --model ./tiny --model_type llama --template qwen --use_hf true --check_model false
      --torch_dtype float32 --report_to none --dataloader_num_workers 0 --num_train_epochs 1 --output_dir out
      --dataset late.jsonl --per_device_train_batch_size 12 --gradient_accumulation_steps 1
  - name: tiny-dpo
    command: >
      swift rlhf --rlhf_type dpo --model ./tiny --model_type llama --template qwen --use_hf true --check_model false
      --torch_dtype float32 --report_to none --dataloader_num_workers 0 --num_train_epochs 1 --output_dir out
      --dataset pairs.jsonl --per_device_train_batch_size 8 --gradient_accumulation_steps 1
