"""Predictions of memory. They choose what to try, and prove nothing."""
