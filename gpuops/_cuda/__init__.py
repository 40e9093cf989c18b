"""The CUDA backend. Importing it imports CuPy."""

from gpuops._cuda.dropout import apply_mask, copy, zeros_like

__all__ = ["apply_mask", "copy", "zeros_like"]
