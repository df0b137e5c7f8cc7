"""The search: a pure function from a job and the outcomes so far to the next trial, or to a verdict."""

from swiftguard.search.evidence import as_resolved, is_searchable, rejects_expandable, typed_settings
from swiftguard.search.fragmentation import may_fragment
from swiftguard.search.planner import plan
from swiftguard.search.space import Space

__all__ = ["Space", "as_resolved", "is_searchable", "may_fragment", "plan", "rejects_expandable", "typed_settings"]
