#!/bin/bash
# One preference pair of 1,500 tokens each runs out of memory in the loss, even alone in its batch.
swift rlhf --rlhf_type dpo \
    --model ./tiny --model_type llama --template qwen \
    --dataset outlier-pairs.jsonl \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 2 \
    --num_train_epochs 1 --save_strategy epoch --logging_steps 1 --output_dir out \
    --use_cpu true --torch_dtype float32 --use_hf true --check_model false --report_to none \
    --dataloader_num_workers 0
