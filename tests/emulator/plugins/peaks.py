"""An ms-swift plugin, for emulated and real cards: at exit, each rank writes what torch says that it took."""

import atexit
import json
import os
from pathlib import Path

import torch


@atexit.register
def write_peaks():
    devices = []
    for device in range(torch.cuda.device_count()):
        if allocated := torch.cuda.max_memory_allocated(device):
            free, total = torch.cuda.mem_get_info(device)
            outside = total - free - torch.cuda.memory_reserved(device)
            reserved = torch.cuda.max_memory_reserved(device)
            devices.append({"allocated": allocated, "reserved": reserved, "outside": outside, "total": total})
    Path(f"peaks-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(devices))
