#!/bin/bash
# Batch 1 and checkpointing are already spent, and two of the images are 2800 x 2800.
swift sft \
    --model ./tiny-vl --model_type qwen2_vl --template qwen2_vl --attn_impl eager \
    --dataset images.jsonl \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 8 \
    --gradient_checkpointing true \
    --num_train_epochs 1 --logging_steps 1 --output_dir out \
    --use_cpu true --torch_dtype float32 --use_hf true --check_model false --report_to none \
    --dataloader_num_workers 0 &> train.log
