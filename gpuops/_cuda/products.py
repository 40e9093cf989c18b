"""Matrix products and column sums on a GPU."""

import functools

import cupy

from gpuops._arrays import Array, name_of
from gpuops._cuda.launch import THREADS, Kernel, Pointer


def tiles(rows: int, columns: int, tile_rows: int, tile_columns: int) -> int:
    """Return how many tiles cover a matrix. Each takes one block."""
    return -(-rows // tile_rows) * -(-columns // tile_columns)


def product(a: Array, b: Array, plus: Array | None = None) -> Array:
    (rows, terms), columns = a.shape, b.shape[1]
    if not a.flags.c_contiguous:
        layout, a = "tn", a.T
    elif not b.flags.c_contiguous:
        layout, b = "nt", b.T
    else:
        layout = "nn"
    out = cupy.empty((rows, columns), a.dtype)
    plus_stride = columns if plus is not None and plus.ndim == 2 else 0
    kernel = _kernel(f"product_{layout}", name_of(a.dtype), 4)
    blocks = tiles(rows, columns, 512 // out.itemsize, 64)
    kernel(blocks, THREADS, a, b, plus, out, rows, columns, terms, plus_stride)
    return out


def column_sums(a: Array) -> Array:
    out = cupy.empty(a.shape[1], a.dtype)
    _kernel("column_sums", name_of(a.dtype), 2)(
        tiles(1, out.size, 1, 32), THREADS, a, out, *a.shape
    )
    return out


@functools.cache
def _kernel(name: str, dtype: str, count: int) -> Kernel:
    """Return the kernel that takes `count` arrays and then as many sizes."""
    return Kernel("products.cu", f"{name}_{dtype}", [Pointer(dtype)] * count + ["i8"] * count)
