"""Parts from which the tests build logs, after the wording of the libraries."""

SITE = "/home/kim/miniconda3/envs/tuning/lib/python3.11/site-packages"
BAR = "  7%|▋         | 21/300 [01:10<15:02,  3.20s/it]\n"
STEP = (
    ("transformers/trainer.py", "_inner_training_loop", "tr_loss_step = self.training_step(model, inputs)"),
    ("transformers/trainer.py", "training_step", "loss = self.compute_loss(model, inputs)"),
    ("transformers/trainer.py", "compute_loss", "outputs = model(**inputs)"),
)
FORWARD = (*STEP, ("transformers/models/llama/modeling_llama.py", "forward", "hidden = self.mlp(hidden)"))
LOSS = (*STEP, ("transformers/loss/loss_utils.py", "ForCausalLMLoss", "logits = logits.float()"))
BACKWARD = (
    STEP[0],
    ("transformers/trainer.py", "training_step", "self.accelerator.backward(loss, **kwargs)"),
    ("torch/autograd/graph.py", "_engine_run_backward", "return Variable._execution_engine.run_backward("),
)
EVAL = (("transformers/trainer.py", "evaluation_loop", "losses = self.prediction_step(model, inputs)"), *FORWARD[2:])
LOAD = (("transformers/modeling_utils.py", "from_pretrained", "param = param.to(device)"),)
OPTIMIZER = (("transformers/trainer.py", "_inner_training_loop", "self.optimizer.step()"),)


def allocator_message(device="CUDA", own="38.20 GiB", unused="120.00 MiB", others=""):
    return (
        f"{device} out of memory. Tried to allocate 3.25 GiB. GPU 0 has a total capacity of 39.50 GiB of which "
        f"1.25 GiB is free. {others}Including non-PyTorch memory, this process has {own} memory in use. Of the "
        f"allocated memory 30.00 GiB is allocated by PyTorch, and {unused} is reserved by PyTorch but unallocated. "
        "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    )


MESSAGE = allocator_message()
OOM = f"torch.OutOfMemoryError: {MESSAGE}"


def traceback(frames, error=OOM):
    """A path that does not begin with a slash is in the installed packages."""
    lines = (
        f'  File "{path if path[0] == "/" else f"{SITE}/{path}"}", line 318, in {function}\n    {source}\n'
        for path, function, source in frames
    )
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"
