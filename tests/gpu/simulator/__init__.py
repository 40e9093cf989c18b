"""Tests of the simulator itself. They run on it even where there are real GPUs."""
