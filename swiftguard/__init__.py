"""swiftguard: finish a fine-tuning run that would run out of memory. The command line is the public interface."""

__version__ = "0.2.0"
