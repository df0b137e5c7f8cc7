"""One launch: its process tree, its output, its signals and its memory."""

from swiftguard.supervise.devices import Machine
from swiftguard.supervise.launch import Launch, check_runnable
from swiftguard.supervise.output import Capture, Output, PassThrough
from swiftguard.supervise.signals import Interrupted, Signals

__all__ = ["Capture", "Interrupted", "Launch", "Machine", "Output", "PassThrough", "Signals", "check_runnable"]
