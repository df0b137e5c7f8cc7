"""For ms-swift's --external_plugins."""

import sys

import vllm_stand_in
from sampling import Reward

try:
    from swift.rewards import orms
except ImportError:  # ms-swift 3
    from swift.plugin import orms

orms["noted"] = Reward
if "--use_vllm" in sys.argv:
    vllm_stand_in.in_swift("rlhf_trainers")
