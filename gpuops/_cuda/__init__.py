"""The CUDA backend. Importing it imports CuPy."""

from gpuops._cuda.arrays import assign, copy, empty, from_host, is_capturing, using, wait, zeros
from gpuops._cuda.cells import backward_step, forward_step
from gpuops._cuda.dropout import apply_mask
from gpuops._cuda.products import column_sums, product

__all__ = [
    "apply_mask",
    "assign",
    "backward_step",
    "column_sums",
    "copy",
    "empty",
    "forward_step",
    "from_host",
    "is_capturing",
    "product",
    "using",
    "wait",
    "zeros",
]
