#!/bin/bash
# One long row comes before the first checkpoint, and another in every evaluation.
source "${VENV:?set VENV to the environment that holds ms-swift}/bin/activate"
accumulation=${1:-2}
batch=12
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True  # never exported, as in the report
echo "training with $PYTORCH_CUDA_ALLOC_CONF" >> history.txt

swift sft \
    --model ./tiny --model_type llama --template qwen \
    --dataset late.jsonl --val_dataset validation.jsonl \
    --per_device_train_batch_size $batch \
    --per_device_eval_batch_size 8 \
    --gradient_accumulation_steps "$accumulation" \
    --max_length 10240 --save_steps 100 \
    --num_train_epochs 1 --logging_steps 1 --output_dir out \
    --use_cpu true --torch_dtype float32 --use_hf true --check_model false --report_to none \
    --dataloader_num_workers 0 &> train.log
