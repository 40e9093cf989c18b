"""Check the guarantees of `index_add` and `cumsum` that other parallel sums lack."""

from typing import Any

import gpuops
from pytest_gpudet import assert_same_bits, deterministic
from pytest_gpudet.selfcheck._support import array_module, pattern


@deterministic
def test_index_add_does_not_depend_on_the_order_of_the_pairs(gpudet: Any) -> None:
    xp, order = array_module(gpudet), gpudet.rng.permutation(5000)
    index, values = gpudet.rng.integers(10, size=5000), pattern((5000, 4), "float32")
    x = xp.zeros((10, 4), "float32")
    y = gpudet.record("y", gpuops.index_add(x, xp.asarray(index), xp.asarray(values)))
    assert_same_bits(gpuops.index_add(x, xp.asarray(index[order]), xp.asarray(values[order])), y)


@deterministic
def test_a_prefix_gives_a_prefix_of_the_cumsum(gpudet: Any) -> None:
    x = array_module(gpudet).asarray(pattern((40_000,), "float32"))
    y, length = gpudet.record("y", gpuops.cumsum(x)), int(gpudet.rng.integers(1, 40_000))
    assert_same_bits(gpuops.cumsum(x[:length]), y[:length])
