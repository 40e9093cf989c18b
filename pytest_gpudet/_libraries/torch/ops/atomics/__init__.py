"""Reorder ops on the CPU wherever their CUDA kernels have no fixed order."""
