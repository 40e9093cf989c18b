"""index_add gives NumPy's bits."""

import cupy
import numpy as np
import pytest

import gpuops
from gpuops._cuda import launch
from pytest_gpudet import assert_same_bits, deterministic
from tests.gpuops.networks import DTYPES
from tests.gpuops.sums import as_rows, hard_sums, scattered

every_dtype = pytest.mark.parametrize("dtype", DTYPES)
pytestmark = deterministic(repeats=2)


@pytest.fixture(autouse=True)
def no_pool():
    """Each array is then an allocation of its own, past whose end the simulator sees a write."""
    with cupy.cuda.using_allocator(None):
        yield


def assert_agrees(*given, upload=cupy.asarray):
    uploaded = [upload(each) for each in given]
    assert_same_bits(gpuops.index_add(*uploaded), gpuops.index_add(*given))
    assert_same_bits(uploaded, list(given))


@every_dtype
@pytest.mark.parametrize("spread", [0, 120])
@pytest.mark.parametrize(
    ("shape", "pairs"),
    [
        ((1,), 1),
        ((3, 2), 0),
        ((0, 2), 0),
        ((3, 0), 3),
        ((1031,), 300),
        ((9, 5, 67), 31),
        ((7, 3), 2041),
        ((2,), 10_007),
    ],
    ids=str,
)
def test_every_size_agrees(dtype, spread, shape, pairs):
    assert_agrees(*scattered(shape, pairs, dtype, spread))


@every_dtype
def test_special_values_ties_and_overflow_agree_in_any_order(gpudet, dtype):
    x, index, values = as_rows(hard_sums(dtype), dtype)
    order = gpudet.rng.permutation(len(index))
    found = gpuops.index_add(*map(cupy.asarray, (x, index[order], values[order])))
    assert_same_bits(found, gpuops.index_add(x, index, values))


@every_dtype
@pytest.mark.parametrize("per_row", [1, 255, 256, 510, 511])
def test_the_indices_that_need_the_most_scratch_memory_agree(dtype, per_row):
    x, _, values = scattered((5, 3), 5 * per_row, dtype)
    assert_agrees(x, np.arange(len(values)) % 5, values)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_negative_indices_agree_and_one_out_of_range_makes_the_whole_result_nan(dtype):
    limits = np.iinfo(dtype)
    index = np.arange(max(-5, limits.min), 5).astype(dtype)
    for floats in DTYPES:
        x, values = np.zeros((5, 3), floats), np.ones((len(index), 3), floats)
        assert_agrees(x, index, values)
        for wrong in 5, limits.max, *((-6, limits.min) if limits.min else ()):
            spoiled = np.append(index[1:], np.array(wrong, dtype))
            found = gpuops.index_add(*map(cupy.asarray, (x, spoiled, values)))
            assert_same_bits(found, np.full_like(x, np.nan))


def test_any_layout_agrees():
    def strided(array):
        return cupy.asarray(np.repeat(array, 2, -1))[..., 1::2]

    assert_agrees(*scattered((5, 2, 3), 30, "float32"), upload=strided)


def test_a_grid_too_small_for_the_work_agrees(monkeypatch):
    monkeypatch.setattr(launch, "_MAX_BLOCKS", 1)
    x, index, values = scattered((300, 130), 1200, "float32")
    index[:900] %= 3
    assert_agrees(x, index, values)


@deterministic(devices=2, repeats=1)
def test_arrays_on_another_device_are_summed_there_and_a_mixture_is_refused(gpudet):
    given = scattered((5, 3), 600, "float32")
    with gpudet.devices[1]:
        x, index, values = map(cupy.asarray, given)
    y = gpuops.index_add(x, index, values)
    assert y.device == x.device != cupy.cuda.Device()
    assert_same_bits(y, gpuops.index_add(*given))
    with pytest.raises(ValueError, match=f"values must be on {gpudet.devices[1]}, got an array on"):
        gpuops.index_add(x, index, cupy.asarray(given[2]))


def test_an_index_on_the_host_is_refused():
    with pytest.raises(ValueError, match=r"index must be on cuda:\d+, got an array on cpu"):
        gpuops.index_add(cupy.ones(3), np.arange(3), cupy.ones(3))
