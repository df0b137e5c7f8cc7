"""Comparing a step under two plans."""
