"""For ms-swift's --external_plugins."""

from sampling import Reward

try:
    from swift.rewards import orms
except ImportError:  # ms-swift 3
    from swift.plugin import orms

orms["noted"] = Reward
