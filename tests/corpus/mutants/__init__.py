"""Faults that nobody chose: one random edit to the source of a model in `transformers`."""
