"""What counts as the same bits, and how a difference is told."""

import collections
import dataclasses
import decimal
import fractions
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_gpudet import assert_same_bits
from pytest_gpudet._libraries import registry
from pytest_gpudet._values.difference import differences
from pytest_gpudet._values.recorder import Recorder


@dataclasses.dataclass
class Point:
    x: object


def snapshot(value, reference=None):
    recorder = Recorder(reference)
    recorder.add("v", value, registry.loaded())
    return recorder.values


def difference(a, b):
    return next(differences(snapshot(a), snapshot(b)))


def padded(dtype, byte, value):
    array = np.full(np.dtype(dtype).itemsize * 2, byte, np.uint8).view(dtype)
    if array.dtype.names:
        array["a"], array["b"] = value
    else:
        np.add(np.ones(2, dtype), value, out=array)
    return array


GRID = np.arange(6.0).reshape(2, 3)
ALIGNED = np.dtype([("a", "i1"), ("b", "f8")], align=True)
SAME = [
    (float("nan"), float("nan")),
    (GRID, np.asfortranarray(GRID)),
    (GRID[::-1, ::2], GRID[::-1, ::2].copy()),
    (GRID, GRID.astype(">f8")),
    (np.broadcast_to(1.0, (2, 2)), np.ones((2, 2))),
    (padded(ALIGNED, 0, (1, 2)), padded(ALIGNED, 255, (1, 2))),
    (padded("g", 0, 1), padded("g", 255, 1)),
    (padded("G", 0, 1), padded("G", 255, 1)),
    ({"a": 1, 2: [3]}, collections.OrderedDict([(2, (3,)), ("a", 1)])),
    (np.array([[1.5], "a" * 2], object), np.array([[1.5], "aa"], object)),
    ([1.5, 2.5, True], (np.float64(1.5), np.array(2.5), np.True_)),
    (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 9], mask=[0, 1])),
    (Point([2**80, None, b"x"]), Point((2**80, None, bytearray(b"x")))),
    (np.array(["2020-01-01", "NaT"], "M8[s]"), np.array(["2020-01-01", "NaT"], "M8[s]")),
]
DIFFERENT = [
    (0.0, -0.0),
    (np.uint32(0x7FC00000).view("f4"), np.uint32(0x7FC00001).view("f4")),
    (1, 1.0),
    (1, True),
    ("a", b"a"),
    ([], {}),
    ([], None),
    ([1], {0: 1}),
    ([1, 2], np.array([1, 2])),
    ([[1], [2]], [[1, 2]]),
    ({"x": 1}, Point(1)),
    ({"a": 1}, {"a": 1, "b": []}),
    (GRID, GRID.reshape(3, 2)),
    (np.zeros((0, 2)), np.zeros((2, 0))),
    (np.zeros(2, "f4"), np.zeros(2, "i4")),
    (np.array([1], object), np.array([[1]], object)),
    (np.array(["ab", "cde"]), np.array(["ab", "cdf"])),
    (np.longdouble(1), np.nextafter(np.longdouble(1), 2)),
    (np.ma.array([0, 0], mask=[0, 1]), np.ma.array([0, 0], mask=[1, 0])),
    (fractions.Fraction(1, 3), fractions.Fraction(1, 4)),
    (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    (2**80, 2**80 + 1),
]


@pytest.mark.parametrize(("a", "b"), SAME)
def test_these_are_the_same(a, b):
    assert_same_bits(a, b)


@pytest.mark.parametrize(("a", "b"), DIFFERENT)
def test_these_differ(a, b):
    with pytest.raises(AssertionError, match="The values differ"):
        assert_same_bits(a, b)


@given(
    arrays.arrays(
        arrays.scalar_dtypes().filter(lambda dtype: dtype.isnative), arrays.array_shapes()
    ),
    st.data(),
)
def test_one_flipped_bit_is_found_where_it_is(array, data):
    index = data.draw(st.tuples(*(st.integers(0, size - 1) for size in array.shape)))
    other = array.copy()
    other.reshape(-1).view("u1")[np.ravel_multi_index(index, array.shape) * array.itemsize] ^= 1
    assert_same_bits(array, np.asfortranarray(array))
    found = difference(array, other)
    assert (found.count, found.first_index) == (1, index)


@given(st.sampled_from([16, 32, 64]), st.integers(1, 9), st.data())
def test_ulps_count_the_steps_between_two_floats(width, steps, data):
    kind = np.dtype(f"f{width // 8}").type
    a = b = kind(data.draw(st.floats(-1024, 1024, width=width)))
    for _ in range(steps):
        b = np.nextafter(b, kind("inf"))
    assert difference(a, b).max_ulps == difference(b, a).max_ulps == steps


def test_ulps_at_the_edges():
    assert difference(0.0, -0.0).max_ulps == 0
    assert difference(-np.inf, np.inf).max_ulps == 2 * 0x7FF << 52
    assert difference(1.0, np.nan).max_ulps is None
    assert difference(1j, 1j + 2**-52 * 1j).max_ulps == 1


def test_rounding_is_judged_against_the_largest_element():
    assert difference(np.float32([5, 1e-8]), np.float32([5, -1e-7])).rounding
    assert difference(float(np.float32(0.1)), float(np.float32(0.10000001))).rounding
    assert not difference(np.float32([5, 1]), np.float32([5, 1.1])).rounding
    assert not difference(1_000_000.0, 999_999.0).rounding


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_large_element_does_not_excuse_a_small_one_but_a_real_sum_is_rounding(dtype):
    a, b = np.array([[100, 1.5], [100, 1.5 - 100 * np.finfo(dtype).eps ** 0.5 / 2]], dtype)
    assert not difference(a, b).rounding
    terms = np.random.default_rng(0).standard_normal((1000, 200)).astype(dtype)
    assert difference(terms.cumsum(0)[-1], terms[::-1].cumsum(0)[-1]).rounding


def test_only_the_first_runs_copy_is_kept():
    first = snapshot(GRID)
    [leaf], [again] = first.values(), snapshot(GRID, first).values()
    assert again is leaf
    assert not np.shares_memory(leaf.data, GRID)


def test_what_is_no_value_is_refused_with_its_place():
    with pytest.raises(TypeError, match=r"value\['a'\]\[1\].x, which is of type object"):
        assert_same_bits({"a": [1, Point(object())]}, 1)
    with pytest.raises(TypeError, match="key of type object"):
        assert_same_bits({object(): 1}, 1)


def test_cycles_and_deep_nests_are_refused():
    cycle, nest = [], []
    cycle += [cycle, cycle]
    for _ in range(5000):
        nest = [nest]
    with pytest.raises(ValueError, match="contains itself"):
        assert_same_bits(cycle, cycle)
    with pytest.raises(ValueError, match="more than 100 deep"):
        assert_same_bits(nest, nest)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int8"])
def test_describing_a_large_difference_takes_less_memory_than_the_array(dtype):
    x = np.ones(40 * 2**20 // np.dtype(dtype).itemsize, dtype)
    a, b = snapshot(x), snapshot(x * 2)
    tracemalloc.start()
    found = next(differences(a, b))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.count, found.max_abs, found.max_rel) == (x.size, 1, 0.5)
    assert peak < x.nbytes


def test_names_that_spell_one_path_take_a_number_of_steps_that_grows_linearly():
    class Counting(dict):
        lookups = 0

        def __contains__(self, key):
            self.lookups += 1
            return super().__contains__(key)

    recorder = Recorder()
    recorder.values = Counting()
    for step in range(1000):
        recorder.add("y", [step, "a"], [])
        recorder.add("y[0]", step, [])
    assert [key.occurrence for key in recorder.values if key.name == "y[0]"] == [*range(1, 2001)]
    assert recorder.values.lookups < 20_000
