"""The CUDA backend. Importing it imports CuPy."""

from gpuops._cuda.arrays import (
    assign,
    copy,
    empty,
    from_host,
    is_capturing,
    plain,
    using,
    wait,
    zeros,
)
from gpuops._cuda.cells import backward_steps, forward_steps
from gpuops._cuda.cumsum import prefix_sums
from gpuops._cuda.dropout import apply_mask
from gpuops._cuda.index_add import add_rows
from gpuops._cuda.lengths import copy_sequences, put_lengths
from gpuops._cuda.products import column_sums, product

__all__ = [
    "add_rows",
    "apply_mask",
    "assign",
    "backward_steps",
    "column_sums",
    "copy",
    "copy_sequences",
    "empty",
    "forward_steps",
    "from_host",
    "is_capturing",
    "plain",
    "prefix_sums",
    "product",
    "put_lengths",
    "using",
    "wait",
    "zeros",
]
