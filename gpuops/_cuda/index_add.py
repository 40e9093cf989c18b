"""index_add on a GPU. Scratch memory is sized for the worst index, so nothing waits for a count."""

import functools

import cupy

from gpuops._arrays import Array, name_of
from gpuops._cuda.launch import THREADS, Kernel, Pointer, blocks_for

_CHUNK = 255  # as in index_add.cu
_WORDS = {"float32": 10, "float64": 67}  # of a sum in global memory, as in exact_sum.cuh
_SPOILERS = 2**15  # threads; few, since they have nothing to do unless an index is out of range
_U8 = Pointer("u8")
_INDEX = Pointer("i8"), "u8", "u8", "u8"
_RANK_PAIRS = Kernel("index_add.cu", "rank_pairs", [*_INDEX, _U8, _U8])
_PLACE_ROWS = Kernel("index_add.cu", "place_rows", ["u8", _U8, _U8, _U8, _U8])
_PLACE_PAIRS = Kernel("index_add.cu", "place_pairs", [*_INDEX, _U8, _U8, _U8, _U8])


def add_rows(out: Array, index: Array, values: Array) -> None:
    (rows, width), count, dtype = out.shape, len(index), name_of(out.dtype)
    most_chunks = min(count, rows) + count // _CHUNK
    most_long_rows = min(rows, count // (_CHUNK + 1))
    zeros = cupy.zeros(3 + rows, "u8")
    totals, table = zeros[:3], zeros[3:]
    ranks, order = cupy.empty(count, "u8"), cupy.empty(count, "u8")
    chunks, long_rows = cupy.empty((most_chunks, 4), "u8"), cupy.empty(most_long_rows, "u8")
    partial = cupy.zeros((most_long_rows, _WORDS[dtype], width), "u8")

    wrap = rows if index.dtype.kind == "i" else 0
    pairs = index.astype("i8", order="C", copy=False), count, rows, wrap
    _launch(_RANK_PAIRS, count, *pairs, table, ranks)
    _launch(_PLACE_ROWS, rows, rows, table, totals, chunks, long_rows)
    _launch(_PLACE_PAIRS, count, *pairs, table, ranks, chunks, order)
    sum_chunks, finish_long_rows, spoil = _kernels(dtype)
    _launch(sum_chunks, most_chunks * width, out, width, totals, partial, values, chunks, order)
    _launch(finish_long_rows, most_long_rows * width, out, width, totals, partial, long_rows)
    _launch(spoil, min(out.size, _SPOILERS), out, out.size, totals, count)


def _launch(kernel: Kernel, items: int, *arguments: object) -> None:
    kernel(blocks_for(items, THREADS), THREADS, *arguments)


@functools.cache
def _kernels(dtype: str) -> tuple[Kernel, Kernel, Kernel]:
    common = Pointer(dtype), "u8", _U8, _U8
    return (
        Kernel("index_add.cu", f"sum_chunks_{dtype}", [*common, Pointer(dtype), _U8, _U8]),
        Kernel("index_add.cu", f"finish_long_rows_{dtype}", [*common, _U8]),
        Kernel("index_add.cu", f"spoil_{dtype}", [Pointer(dtype), "u8", _U8, "u8"]),
    )
