"""The ways of searching, among which the planner chooses."""
