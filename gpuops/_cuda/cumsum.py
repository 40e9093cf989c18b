"""cumsum on a GPU.

The first launch reads the input and writes each group's total: that is the first level. Each level
is then summed in place, group by group, and its groups' totals are the next level. The last launch
reads the input again, and adds to each group's running sums one number from each level.
"""

import functools

import cupy

from gpuops._arrays import Array, name_of
from gpuops._cuda.launch import Kernel, Pointer, blocks_for

_GROUP = 32
_THREADS = 128


def prefix_sums(x: Array, out: Array) -> None:
    outer, length, inner = x.shape
    lengths = []
    count = (length - 1) // _GROUP  # no later group needs the last one's total
    while count:
        lengths.append(count)
        count //= _GROUP
    levels = None
    if lengths:
        levels = cupy.empty(outer * sum(lengths) * inner, x.dtype)
        source, start = x, 0
        for count in [*lengths, 0]:
            end = start + outer * count * inner
            totals = levels[start:end].reshape(outer, count, inner)
            _sum_groups(source, None if source is x else source, None, totals)
            source, start = totals, end
    _sum_groups(x, out, levels, None)


def _sum_groups(x: Array, out: Array | None, levels: Array | None, totals: Array | None) -> None:
    outer, length, inner = x.shape
    # Staging a short row would leave most of a warp idle.
    kernel = _kernel("staged" if inner == 1 and length >= 16 else "direct", name_of(x.dtype))
    blocks = blocks_for(outer * -(-length // _GROUP) * inner, _THREADS)
    kept = 0 if totals is None else totals.shape[1]
    kernel(blocks, _THREADS, x, out, levels, totals, kept, outer, length, inner)


@functools.cache
def _kernel(access: str, dtype: str) -> Kernel:
    return Kernel("cumsum.cu", f"sum_groups_{access}_{dtype}", [Pointer(dtype)] * 4 + ["u8"] * 4)
