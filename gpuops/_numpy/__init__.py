"""The NumPy backend."""

from gpuops._numpy.dropout import apply_mask, copy, zeros_like

__all__ = ["apply_mask", "copy", "zeros_like"]
