"""The search: a pure function from a job and the outcomes so far to the next trial, or to a verdict."""

from swiftguard.search.guarding import why_throwaway, why_unguarded
from swiftguard.search.history import as_resolved, is_searchable, original_settings, rejects_expandable
from swiftguard.search.planner import plan

__all__ = [
    "as_resolved",
    "is_searchable",
    "original_settings",
    "plan",
    "rejects_expandable",
    "why_throwaway",
    "why_unguarded",
]
