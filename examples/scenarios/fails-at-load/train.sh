#!/bin/bash
CUDA_VISIBLE_DEVICE=0 python train.py \
    --model_name_or_path chatglm2-6b \
    --quantization_bit 4 \
    --per_device_train_batch_size 4 \
    --gradient_accumulation_steps 2 \
    --output_dir output
