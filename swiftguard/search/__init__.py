"""The search: a pure function from a job and the outcomes so far to the next trial, or to a verdict."""

from swiftguard.search.candidates import Space
from swiftguard.search.history import as_resolved, is_searchable, rejects_expandable, typed_settings
from swiftguard.search.memory.fragmentation import may_fragment
from swiftguard.search.planner import plan

__all__ = ["Space", "as_resolved", "is_searchable", "may_fragment", "plan", "rejects_expandable", "typed_settings"]
