"""A few numbers that summarize an array in a baseline, to estimate how much it has changed.

They are its root mean square, its count of non-finite elements, and four sums under fixed random
signs. Each sum changes by about the L2 norm of the difference, wherever in the array that is.
"""

import math

import numpy as np

from pytest_gpudet._values.distance import is_numeric, numbers
from pytest_gpudet._values.recorder import Leaf

_SUMS = 4
_MIXERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)  # they are part of the baseline's format


def sketch(leaf: Leaf) -> str | None:
    if leaf.data is None or not is_numeric(leaf.dtype) or not len(leaf.data):
        return None
    count, not_finite, squares, sums = 0, 0, 0.0, [0.0] * _SUMS
    with np.errstate(all="ignore"):
        for chunk in numbers(leaf):
            finite = np.where(np.isfinite(chunk), chunk, 0)
            bits = np.arange(count + 1, count + 1 + len(chunk), dtype=np.uint64)
            for mixer in _MIXERS:
                bits = (bits ^ bits >> np.uint64(31)) * np.uint64(mixer)
            for n in range(_SUMS):
                signs = bits >> np.uint64(63 - n) & np.uint64(1)
                sums[n] += float(np.where(signs, finite, -finite).sum())
            count, squares = count + len(chunk), squares + float((finite * finite).sum())
            not_finite += int((finite != chunk).sum())
    scaled = (repr(each / math.sqrt(count)) for each in sums)
    return " ".join([f"{math.sqrt(squares / count):.3g}", str(not_finite), *scaled])


def movement(old: object, new: str | None) -> str | None:
    """Say how far a value has moved. `old` comes from a file, and may be anything."""
    try:
        (size, was, *a), (_, now, *b) = (map(float, str(each).split()) for each in (old, new))
        distance = math.hypot(*(x - y for x, y in zip(a, b, strict=True))) / math.sqrt(_SUMS)
    except ValueError:
        return None
    if was != now:
        return f"it had {was:,.0f} NaNs and infinities, and now has {now:,.0f}"
    if not math.isfinite(distance + size):
        return None
    if distance == 0:
        return "the change is too small to measure"
    return f"it changed by about {distance:.2g} RMS, and its own RMS is {size:g}"
