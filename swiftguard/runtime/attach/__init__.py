"""Hooks into the Trainer, and the events that they send."""
