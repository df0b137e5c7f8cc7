"""The search: a pure function from a job and the outcomes so far to the next trial, or to a verdict."""

from swiftguard.search.evidence import is_searchable, typed_settings
from swiftguard.search.planner import plan
from swiftguard.search.space import Space

__all__ = ["Space", "is_searchable", "plan", "typed_settings"]
