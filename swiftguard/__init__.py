"""swiftguard: finish a fine-tuning run that would run out of memory. The command line and `guard` are public."""

from swiftguard.library import guard

__all__ = ["guard"]
__version__ = "0.2.0"
