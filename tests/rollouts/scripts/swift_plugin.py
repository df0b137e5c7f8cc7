"""For ms-swift's --external_plugins."""

from sampling import Reward
from swift.rewards import orms

orms["noted"] = Reward
