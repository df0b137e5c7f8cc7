"""`make demo-gpu`: a 7B fine-tune runs out of memory on an emulated 80 GiB card, and finishes under swiftguard."""

import shutil
from pathlib import Path

from examples.demo import tell
from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import EmulatedWorkspace, command


def main():
    folder = Path(__file__).resolve().parents[1] / "build/demo-gpu"
    print("EMULATED: no GPU is used. torch's CUDA allocator and its OOMs are real; losses and times mean nothing.")
    print(
        f"Building an 80 GiB card, a Qwen2.5-7B with no weights and 640 rows, one of them long, in {folder}", flush=True
    )
    shutil.rmtree(folder, ignore_errors=True)
    workspace = EmulatedWorkspace(folder, Card(80 * 1024))
    lengths = hollow.uneven(640, 300, 800)
    lengths[500] = 3400  # in step 16 of 20
    workspace.write_rows("rows.jsonl", lengths)
    typed = command("qwen2.5-7b", "rows.jsonl", 32, 1, *rig.IN_ORDER)
    tell(typed, folder, workspace.env, place="on the emulated card")


if __name__ == "__main__":
    main()
