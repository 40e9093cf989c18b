import json
from fractions import Fraction

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_same_bits
from pytest_gpudet.selfcheck import _references, _support
from tests.benchmarks.gpuops_cpu import dropout_scratch
from tests.gpuops import scalar

DTYPES = ("float16", "float32", "float64")
STATE = (0xFEDCBA9876543210, 2**40 + 3)


def at(state):
    generator = gpuops.Generator(0)
    generator.state = state
    return generator


def normal(shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [1e-12, 0.1, 0.5, 0.99])
@pytest.mark.parametrize("axes", [(), (0,), (-1,), (0, 2), (0, 1, 2)])
def test_dropout_follows_the_documented_mask(dtype, p, axes):
    x = normal((3, 5, 7), dtype)
    y = gpuops.dropout(x, p, axes=axes, generator=at(STATE))
    assert_same_bits(y, scalar.dropout(x, p, STATE, axes))


@pytest.mark.parametrize("case", [case for case in _references.CASES if "dropout" in case])
def test_the_stored_digests_are_those_of_the_documented_mask(case):
    stored = json.loads(_support.DIGESTS.read_text())[case]
    dtype, axes = _references.CASES[case].args
    assert stored == {
        name: _support.digest(scalar.dropout(array, 0.3, _references.STATE, axes))
        for name, array in zip(["y", "dx"], _references.dropout_inputs(dtype), strict=True)
    }


def test_an_element_is_kept_when_its_word_equals_the_threshold():
    word, one = scalar.word(*STATE, 0), np.ones(1)
    assert gpuops.dropout(one, (word + 0.5) / 2**32, generator=at(STATE))[0] > 1
    assert gpuops.dropout(one, (word + 1) / 2**32, generator=at(STATE))[0] == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dropped_element_is_plus_zero_whatever_it_was(dtype):
    x = np.array([np.nan, np.inf, -np.inf, -1, -0.0] * 20, dtype)
    dropped = gpuops.dropout(np.ones_like(x), generator=at(STATE)) == 0
    y = gpuops.dropout(x, generator=at(STATE))
    assert_same_bits(y[dropped], np.zeros(dropped.sum(), dtype))
    np.testing.assert_array_equal(y[~dropped], 2 * x[~dropped])


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::2],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x[:0],
        lambda x: x[0, 0, ...],
    ],
    ids=["fortran", "strided", "broadcast", "byte-swapped", "empty", "no-dimensions"],
)
def test_layout_does_not_change_the_result(view):
    x = view(normal((6, 9)))
    y = gpuops.dropout(x, 0.25, generator=at(STATE))
    assert y.flags.c_contiguous
    assert_same_bits(y, scalar.dropout(x.astype("float32"), 0.25, STATE))


def test_backward_applies_the_same_mask_and_draws_nothing():
    generator, (x, dy) = at(STATE), normal((2, 6, 9))
    _, backward = gpuops.dropout_vjp(x, 0.4, axes=1, generator=generator)
    generator.state = (1, 2)
    for _ in range(2):
        assert_same_bits(backward(dy), scalar.dropout(dy, 0.4, STATE, (1,)))
    assert generator.state == (1, 2)


@pytest.mark.parametrize(
    ("p", "training", "kept"),
    [(0, True, True), (1, True, False), (0.5, False, True), (1, False, True)],
)
def test_a_call_that_needs_no_mask_draws_nothing(p, training, kept):
    generator, x = at(STATE), normal(9)
    y, backward = gpuops.dropout_vjp(x, p, training=training, generator=generator)
    assert_same_bits([y, backward(x)], [x if kept else np.zeros_like(x)] * 2)
    assert not np.shares_memory(x, y)
    assert generator.state == STATE


def test_an_empty_array_needs_no_mask_however_large_and_still_counts_as_a_draw():
    generator, x = at((1, 2)), np.empty((0, 2**50), "float32")
    y, backward = gpuops.dropout_vjp(x, axes=0, generator=generator)
    assert (y.shape, backward(x).shape, generator.state) == (x.shape, x.shape, (1, 3))


def test_scratch_memory_does_not_grow_with_the_array():
    assert dropout_scratch(2**22) < 1.1 * dropout_scratch(2**18)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"p": -0.1}, ValueError, "p must be from 0 to 1, got -0.1"),
        ({"p": 1.5}, ValueError, "p must be from 0 to 1, got 1.5"),
        ({"p": float("nan")}, ValueError, "p must be from 0 to 1, got nan"),
        ({"p": 10**400}, ValueError, "p must be from 0 to 1, got 1000"),
        (
            {"p": -(10**5000)},
            ValueError,
            "p must be from 0 to 1, got (a number too long|<int instance with roughly 5001 digits)",
        ),
        ({"p": Fraction(10**400, 3)}, ValueError, "p must be from 0 to 1, got Fraction"),
        ({"x": np.broadcast_to(np.float16(1), 2**61)}, MemoryError, "Unable to allocate"),
        ({"p": "0.5"}, TypeError, "p must be a number from 0 to 1, got '0.5'"),
        ({"x": np.ones(3, "int32")}, TypeError, "float32 or float64, got int32"),
        ({"x": [1.0]}, TypeError, "x must be a NumPy or CuPy array, got list"),
        ({"x": np.ma.ones(3)}, TypeError, "got MaskedArray"),
        ({"axes": (2,)}, ValueError, "axes has axis 2, but x has 2 dimensions"),
        ({"axes": (1, -1)}, ValueError, "axes names axis 1 twice"),
        ({"axes": (0.0,)}, TypeError, "must be an integer, got 0.0"),
        ({"training": "no"}, TypeError, "training must be True or False, got 'no'"),
        ({"generator": 7}, TypeError, "generator must be a gpuops.Generator or None, got 7"),
    ],
)
def test_bad_input_is_refused_and_draws_nothing(wrong, error, message):
    gpuops.seed(5)
    with pytest.raises(error, match=message):
        gpuops.dropout(**{"x": normal((2, 3)), **wrong})
    assert gpuops.default_generator("cpu").state == (5, 0)


def test_backward_refuses_a_gradient_unlike_the_output():
    _, backward = gpuops.dropout_vjp(normal((2, 3)))
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 3\), got \(3,\)"):
        backward(normal(3))
    with pytest.raises(TypeError, match="dy must have dtype float32, got float64"):
        backward(normal((2, 3), "float64"))
