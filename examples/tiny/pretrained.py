"""A small real model, for what a random one cannot show. It is downloaded once."""

from examples.tiny import rig

DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "*.txt", "model.safetensors"]
huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=sys.argv[1], allow_patterns=files)
"""


def smollm2():
    online = rig.environment("swift4") | {"HF_HUB_OFFLINE": "0"}
    return rig.built_once(
        "models/smollm2", lambda to: rig.succeeded(rig.run(["python", "-c", DOWNLOAD, to], to, online))
    )
