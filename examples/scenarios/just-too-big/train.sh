#!/bin/bash
cards=${1:-2}
batch=1
accumulation=8

torchrun --nproc_per_node "$cards" train.py \
    --deepspeed zero2.json \
    --model_name_or_path llama-7b \
    --per_device_train_batch_size $batch \
    --gradient_accumulation_steps $accumulation \
    --max_seq_length 512 \
    --seed $RANDOM \
    --output_dir output
