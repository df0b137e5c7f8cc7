"""The loop: read the command, ask the planner, launch, record, and go on until there is a verdict."""

from swiftguard.guard.entry import explain, guard
from swiftguard.guard.request import Placement, Request, Result, TimedOut

__all__ = ["Placement", "Request", "Result", "TimedOut", "explain", "guard"]
