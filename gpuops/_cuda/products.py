"""Matrix products and column sums on a GPU."""

import math

import cupy

from gpuops._arrays import Array
from gpuops._cuda.launch import Kernel, Pointer

BLOCK = (256,)


def tiles(shape: tuple[int, ...], tile: tuple[int, ...]) -> tuple[int]:
    """Return the grid with one block for each tile."""
    return (math.prod(-(-size // step) for size, step in zip(shape, tile, strict=True)),)


def product(a: Array, b: Array, plus: Array | None = None) -> Array:
    (rows, terms), columns, dtype = a.shape, b.shape[1], a.dtype.name
    if not a.flags.c_contiguous:
        layout, a = "tn", a.T
    elif not b.flags.c_contiguous:
        layout, b = "nt", b.T
    else:
        layout = "nn"
    out = cupy.empty((rows, columns), dtype)
    plus_stride = columns if plus is not None and plus.ndim == 2 else 0
    kernel = Kernel("products.cu", f"product_{layout}_{dtype}", [Pointer(dtype)] * 4 + ["i8"] * 4)
    grid = tiles(out.shape, (512 // out.itemsize, 64))
    kernel(grid, BLOCK, a, b, plus, out, rows, columns, terms, plus_stride)
    return out


def column_sums(a: Array) -> Array:
    dtype = a.dtype.name
    out = cupy.empty(a.shape[1], dtype)
    kernel = Kernel("products.cu", f"column_sums_{dtype}", [Pointer(dtype)] * 2 + ["i8"] * 2)
    kernel(tiles(out.shape, (32,)), BLOCK, a, out, *a.shape)
    return out
