"""The computations whose digests are stored. Each takes `numpy` or `cupy`, and returns arrays.

`python -m pytest_gpudet.selfcheck._references` writes digests.json from the NumPy path.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gpuops
from pytest_gpudet.selfcheck._support import DIGESTS, digest, pattern


def _dropout(dtype: str, axes: tuple[int, ...], xp: Any) -> dict[str, Any]:
    shape = (7, 33, 19)
    x, dy = pattern(shape, dtype), pattern(shape, dtype, salt=1)
    limits = np.finfo(dtype)
    x[0, 0, :16] = [limits.smallest_subnormal, -limits.max, np.inf, -0.0] * 4
    generator = gpuops.Generator(0)
    generator.state = (
        0x0123456789ABCDEF,
        2**32 + 5,
    )  # so that every word of key and counter counts
    y, backward = gpuops.dropout_vjp(xp.asarray(x), 0.3, axes=axes, generator=generator)
    return {"y": y, "dx": backward(xp.asarray(dy))}


CASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    f"dropout-{dtype}{'-shared' * bool(axes)}": partial(_dropout, dtype, axes)
    for dtype in ("float16", "float32", "float64")
    for axes in ((), (1,))
}

if __name__ == "__main__":
    digests = {
        case: {name: digest(array) for name, array in compute(np).items()}
        for case, compute in CASES.items()
    }
    DIGESTS.write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n", "ascii")
