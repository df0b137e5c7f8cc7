"""Measuring what fits, and choosing the next plan."""
