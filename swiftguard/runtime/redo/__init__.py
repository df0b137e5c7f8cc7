"""Rewinding a step, so that it can be run again."""
