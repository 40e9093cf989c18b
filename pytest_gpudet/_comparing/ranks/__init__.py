"""Runs of several ranks: one graph for them all, their results, and their reductions."""
