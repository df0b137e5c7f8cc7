"""Text to `Failure`: what went wrong in a training log, live or afterwards."""

from swiftguard.diagnose.advice import advise
from swiftguard.diagnose.logs import as_json, diagnose_stream, diagnose_text
from swiftguard.diagnose.scanner import Scanner

__all__ = ["Scanner", "advise", "as_json", "diagnose_stream", "diagnose_text"]
