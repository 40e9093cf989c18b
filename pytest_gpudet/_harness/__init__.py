"""The layer that connects gpudet to pytest."""
