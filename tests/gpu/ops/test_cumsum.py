"""cumsum gives NumPy's bits."""

import cupy
import numpy as np
import pytest

import gpuops
from gpuops._cuda import cumsum, launch
from pytest_gpudet import assert_same_bits, deterministic
from tests.gpu.ops.test_index_add import no_pool  # noqa: F401
from tests.gpuops.networks import DTYPES, one_nan
from tests.gpuops.sums import special_columns

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
pytestmark = deterministic(repeats=2)


def assert_agrees(x, axis=None, view=lambda array: array):
    on_gpu = cupy.asarray(x)
    found, expected = (one_nan(gpuops.cumsum(view(each), axis)) for each in (on_gpu, x))
    assert_same_bits([found, on_gpu], [expected, x])


@every_dtype
@pytest.mark.parametrize("length", [0, 1, 15, 32, 33, 1024, 1025, 1057, 4097, 32_769, 70_001])
def test_every_length_agrees(gpudet, dtype, length):
    assert_agrees(gpudet.rng.standard_normal(length, dtype))


@every_dtype
@pytest.mark.parametrize("shape", [(3, 0), (131, 17), (3, 1061, 2), (5, 33, 67)], ids=str)
def test_every_axis_agrees(gpudet, dtype, shape):
    x = gpudet.rng.standard_normal(shape, dtype)
    for axis in None, *range(x.ndim):
        assert_agrees(x, axis)


@every_dtype
def test_special_values_agree_down_columns_and_along_rows(dtype):
    x = special_columns(dtype, 1100)
    assert_agrees(x, 0)
    assert_agrees(x, 1, lambda array: array.T)


def test_any_layout_agrees(gpudet):
    x = gpudet.rng.standard_normal((9, 77), "float32")
    for view in lambda a: a[::-1, ::2], lambda a: a[1:], lambda a: a[0, 0, ...]:
        assert_agrees(x, None, view)


@pytest.mark.parametrize("blocks", [1, 3])
def test_the_size_of_the_grid_does_not_matter(gpudet, monkeypatch, blocks):
    monkeypatch.setattr(launch, "_MAX_BLOCKS", blocks)
    x = gpudet.rng.standard_normal((301, 99), "float32")
    for axis in None, 0, 1:
        assert_agrees(x, axis)


def test_only_the_first_and_the_last_launch_read_the_input(monkeypatch):
    x, sizes, launch_one = cupy.ones(40_000, "float32"), [], cumsum._sum_groups

    def watched(source, *others):
        sizes.append(source.size)
        launch_one(source, *others)

    monkeypatch.setattr(cumsum, "_sum_groups", watched)
    assert_same_bits(gpuops.cumsum(x), np.arange(1, 40_001, dtype="float32"))
    assert sizes == [40_000, 1249, 39, 1, 40_000]


@deterministic(devices=2, repeats=1)
def test_an_array_on_another_device_is_summed_there(gpudet):
    x = gpudet.rng.standard_normal(99)
    with gpudet.devices[1]:
        on_gpu = cupy.asarray(x)
    y = gpuops.cumsum(on_gpu)
    assert y.device == on_gpu.device != cupy.cuda.Device()
    assert_same_bits(y, gpuops.cumsum(x))
