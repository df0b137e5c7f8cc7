"""An ms-swift plugin: the emulator has no NCCL, and DeepSpeed takes no notice of --ddp_backend."""

import torch.distributed

_init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, **options: _init_process_group("gloo", **options)
