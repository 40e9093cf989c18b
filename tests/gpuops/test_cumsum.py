import json
import re

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_same_bits
from pytest_gpudet.selfcheck import _references, _support
from tests.gpuops import scalar
from tests.gpuops.networks import DTYPES, one_nan
from tests.gpuops.sums import special_columns

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
LENGTHS = [1, 2, 31, 32, 33, 64, 65, 1023, 1024, 1025, 1056, 2049, 32_768, 32_769, 70_001]


def normal(shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


@every_dtype
def test_every_prefix_is_summed_in_the_documented_order(dtype):
    x = normal(LENGTHS[-1], dtype)
    whole = scalar.cumsum(x)
    for length in LENGTHS:
        assert_same_bits(gpuops.cumsum(x[:length]), whole[:length])


@every_dtype
def test_special_values_follow_the_documented_order(dtype):
    x = special_columns(dtype, 1100)
    y = gpuops.cumsum(x, 0)
    assert_same_bits(one_nan(y), one_nan(scalar.cumsum(x)))
    assert_same_bits(y[:, :2], np.cumsum(x[:, :2], 0))  # -0 stays, and subnormals add exactly


@every_dtype
def test_the_stored_digests_are_those_of_the_documented_order(dtype):
    x = _references.cumsum_input(dtype)
    sums = {"flat": scalar.cumsum(x.ravel()), "0": scalar.cumsum(x), "1": scalar.cumsum(x.T).T}
    stored = json.loads(_support.DIGESTS.read_text())[f"cumsum-{dtype}"]
    assert stored == {name: _support.digest(y) for name, y in sums.items()}


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2**40, 0), (70, 3, 1100)], ids=str)
def test_shapes_and_axes_are_numpys(shape):
    x = np.asarray(np.rint(normal(shape) * 8))  # small whole numbers, which any order sums exactly
    for axis in None, *range(-max(x.ndim, 1), max(x.ndim, 1)):
        expected = np.cumsum(x, axis) if x.size or axis is None else x
        assert_same_bits(gpuops.cumsum(x, axis), expected)


def test_a_line_has_the_same_bits_along_any_axis_and_in_any_layout():
    x = normal((40, 3, 70))
    odd = np.asfortranarray(x.astype(x.dtype.newbyteorder()))
    for axis in range(3):
        y = gpuops.cumsum(odd, axis)
        assert y.flags.c_contiguous
        assert_same_bits(y, np.ascontiguousarray(np.apply_along_axis(gpuops.cumsum, axis, x)))


def test_the_sums_of_weights_never_fall_and_a_zero_repeats_the_last():
    x = np.maximum(normal(1_100_000), 0) ** 8
    steps = np.diff(gpuops.cumsum(x))
    assert (steps >= 0).all()
    assert not steps[x[1:] == 0].any()


def test_a_long_float32_sum_is_more_accurate_than_numpys():
    x = abs(normal(1_000_000))
    exact = np.cumsum(x, dtype="float64")
    ours, theirs = (abs(y / exact - 1).max() for y in (gpuops.cumsum(x), np.cumsum(x)))
    assert ours < min(1e-6, theirs / 10)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([[1.0]], TypeError, "x must be a NumPy or CuPy array, got list"),
        ([np.arange(3)], TypeError, "x must have dtype float32 or float64, got int64"),
        ([np.ones((2, 3)), 2], ValueError, "axis is 2, but x has 2 dimensions"),
        ([np.ones((2, 3)), -3], ValueError, "axis is -3, but x has 2 dimensions"),
        ([np.ones((2, 3)), (0,)], TypeError, "axis must be an integer, got (0,)"),
    ],
)
def test_bad_input_is_refused(given, error, message):
    with pytest.raises(error, match=re.escape(message)):
        gpuops.cumsum(*given)
