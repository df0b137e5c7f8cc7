"""For the emulated card: bitsandbytes uses its operators in plain torch, not its kernels."""

import os
import sys
import types

os.environ["TORCHDYNAMO_DISABLE"] = "1"
sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")
