import json
import math
import re

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_same_bits
from pytest_gpudet.selfcheck import _references, _support
from tests.gpuops import scalar
from tests.gpuops.networks import DTYPES
from tests.gpuops.sums import as_rows, hard_sums, scattered

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@every_dtype
@pytest.mark.parametrize("spread", [0, 30, 120])
@pytest.mark.parametrize(
    ("shape", "pairs"), [((1,), 1), ((7, 3), 40), ((9, 2, 3), 5), ((2,), 700), ((3, 2), 0)], ids=str
)
def test_each_element_is_its_exact_sum_rounded_once(dtype, spread, shape, pairs):
    given = scattered(shape, pairs, dtype, spread)
    assert_same_bits(gpuops.index_add(*given), scalar.index_add(*given))


@every_dtype
def test_special_values_ties_and_overflow_are_exact_together_and_alone(dtype):
    sums = hard_sums(dtype)
    expected = np.array([scalar.exact_sum(np.array(terms, dtype)) for terms in sums])
    assert_same_bits(gpuops.index_add(*as_rows(sums, dtype)), expected)
    alone = [gpuops.index_add(*as_rows([terms], dtype)) for terms in sums]
    assert_same_bits(np.concatenate(alone), expected)


@every_dtype
def test_the_stored_digest_is_that_of_the_exact_sums(dtype):
    exact = scalar.index_add(*_references.index_add_inputs(dtype))
    assert not np.isnan(exact).any()
    stored = json.loads(_support.DIGESTS.read_text())[f"index-add-{dtype}"]
    assert stored == {"y": _support.digest(exact)}


@every_dtype
def test_the_order_of_the_pairs_changes_no_bit(dtype):
    x, index, values = scattered((50, 3), 20_000, dtype, 30)
    expected, rng = gpuops.index_add(x, index, values), np.random.default_rng(0)
    for order in np.argsort(index), *(rng.permutation(len(index)) for _ in range(3)):
        assert_same_bits(gpuops.index_add(x, index[order], values[order]), expected)


@every_dtype
@pytest.mark.parametrize("spread", [0, 30])
def test_no_element_is_less_accurate_than_with_numpy_add_at(dtype, spread):
    x, index, values = scattered((100,), 100_000, dtype, spread)
    index %= len(x)
    theirs = x.copy()
    np.add.at(theirs, index, values)

    def errors(y):
        return np.abs([math.fsum([x[row], *values[index == row], -y[row]]) for row in range(100)])

    assert (errors(gpuops.index_add(x, index, values)) <= errors(theirs)).all()


@pytest.mark.parametrize(("shape", "pairs"), [((20_000,), 50_000), ((3, 20_000), 9)], ids=str)
def test_arrays_larger_than_a_tile_are_summed_whole(shape, pairs):
    x, index, values = (np.rint(each * 8) for each in scattered(shape, pairs, "float32"))
    index = index.astype(int) // 8 % len(x)
    expected = x.copy()
    np.add.at(expected, index, values)  # exact, for small whole numbers
    assert_same_bits(gpuops.index_add(x, index, values), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64", ">i4"])
def test_a_negative_index_counts_from_the_end_and_one_out_of_range_raises(dtype):
    limits, x = np.iinfo(dtype), np.zeros(100)
    index = np.array([i for i in (0, 2, 99, -1, -100) if limits.min <= i], dtype)
    values = 2.0 ** np.arange(len(index))
    assert_same_bits(gpuops.index_add(x, index, values), scalar.index_add(x, index, values))
    for wrong in 100, limits.max, *((-101, limits.min) if limits.min else ()):
        index[1] = wrong
        with pytest.raises(IndexError, match=f"index {wrong} is out of range, since x has 100 r"):
            gpuops.index_add(x, index, values)


def test_a_row_without_pairs_keeps_its_bits():
    x = np.array([0xFFC12345, 0x80000000, 1, 0], "u4").view("f4")
    y = gpuops.index_add(x, np.array([3]), np.ones(1, "f4"))
    assert_same_bits(y[:3], x[:3])


def test_any_layout_will_do_and_nothing_is_written():
    def odd(array):
        array = np.asfortranarray(array.astype(array.dtype.newbyteorder()))
        array.flags.writeable = False
        return array

    given = scattered((5, 2, 3), 30, "float32")
    y = gpuops.index_add(*map(odd, given))
    assert y.flags.c_contiguous
    assert_same_bits(y, gpuops.index_add(*given))


@pytest.mark.parametrize(("shape", "pairs"), [((0, 2), 0), ((2**40, 0), 3)])
def test_an_empty_array_stays_empty(shape, pairs):
    y = gpuops.index_add(np.ones(shape), np.arange(pairs), np.ones((pairs, shape[1])))
    assert y.shape == shape


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a NumPy or CuPy array, got list"),
        ({"x": np.ones((3, 2), "f2")}, TypeError, "dtype float32 or float64, got float16"),
        ({"x": np.ones(())}, ValueError, "x must have at least one dimension"),
        ({"x": np.ones((0, 2))}, IndexError, "every index is out of range, since x has no rows"),
        ({"index": [0, 1]}, TypeError, "index must be a NumPy or CuPy array, got list"),
        ({"index": np.ones(4, bool)}, TypeError, "index must have an integer dtype, got bool"),
        ({"index": np.ones((4, 1), int)}, ValueError, "one dimension, got shape (4, 1)"),
        ({"values": np.ones(4)}, ValueError, "values must have shape (4, 2), got (4,)"),
        ({"values": np.ones((4, 2), "f4")}, TypeError, "must have dtype float64, got float32"),
    ],
)
def test_bad_input_is_refused(wrong, error, message):
    given = {"x": np.ones((3, 2)), "index": np.ones(4, int), "values": np.ones((4, 2))}
    with pytest.raises(error, match=re.escape(message)):
        gpuops.index_add(**given | wrong)
