import numpy as np
import pytest

from gpuops import _numpy
from pytest_gpudet import assert_same_bits
from tests.gpuops import scalar
from tests.gpuops.networks import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [(1, 1, 1), (2, 0, 3), (1, 300, 1), (3, 64, 2), (2, 65, 3), (150, 130, 140), (2, 70, 17_000)],
)
def test_a_product_sums_in_the_documented_order(rows, terms, columns, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((rows, terms), dtype), rng.standard_normal((terms, columns), dtype)
    plus = rng.standard_normal(columns, dtype)
    found = _numpy.product(a, b, plus)
    for i in {0, rows // 2, rows - 1}:
        for j in {0, columns // 2, columns - 1}:
            assert_same_bits(found[i, j], scalar.dot(a[i], b[:, j]) + plus[j])
    np.testing.assert_allclose(found, a @ b + plus, atol=1e-4)


def test_a_sum_is_never_minus_zero():
    assert_same_bits(_numpy.product(np.zeros((1, 3)), -np.ones((3, 1))), np.zeros((1, 1)))


def test_a_long_float32_sum_stays_accurate():
    terms = np.random.default_rng(0).uniform(0, 1, (100_000, 4)).astype("float32")
    np.testing.assert_allclose(_numpy.column_sums(terms), terms.sum(0, "float64"), rtol=2e-6)


def test_numpy_settings_are_left_as_they_were():
    before = np.getbufsize()
    _numpy.product(np.ones((2, 2)), np.ones((2, 2)))
    assert np.getbufsize() == before
