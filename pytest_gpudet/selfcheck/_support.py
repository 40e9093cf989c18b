"""What the checks share: the array module, inputs, and the stored digests."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

DIGESTS = Path(__file__).with_name("digests.json")


def array_module(gpudet: Any) -> Any:
    if str(gpudet.device).startswith("cuda"):
        pytest.importorskip("cupy", reason="there is a GPU, but no CuPy to check it with")
    return gpudet.xp


def device_of(xp: Any) -> str:
    """Where this array module puts new arrays."""
    return "cpu" if xp is np else f"cuda:{xp.cuda.Device().id}"


def pattern(shape: tuple[int, ...], dtype: str, salt: int = 0) -> Any:
    """Return numbers in [-1, 1) that are the same on any machine, from integer arithmetic."""
    index = np.arange(np.prod(shape, dtype=np.uint64), dtype=np.uint64) + np.uint64(salt << 20)
    mixed = index * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(11)
    return (mixed.astype(np.float64) / 2**52 - 1).astype(dtype).reshape(shape)


def digest(arrays: Any) -> str:
    """Return the digest of an array's little-endian bytes, or of a list or tuple of arrays."""
    hasher = hashlib.sha256()
    for array in arrays if isinstance(arrays, list | tuple) else [arrays]:
        host = array if isinstance(array, np.ndarray) else array.get()
        hasher.update(host.astype(host.dtype.newbyteorder("<")).tobytes())
    return hasher.hexdigest()[:32]


def check_digests(gpudet: Any, case: str, arrays: dict[str, Any]) -> None:
    gpudet.record(case, arrays)
    stored = json.loads(DIGESTS.read_text("ascii"))[case]
    assert {name: digest(array) for name, array in arrays.items()} == stored
