import decimal

import numpy as np
import pytest

from gpuops._numpy import activations
from pytest_gpudet import assert_same_bits
from tests.gpuops.networks import DTYPES, activation_inputs

pytestmark = pytest.mark.parametrize("dtype", DTYPES)

# For NumPy's float64 and for Decimal alike.
EXACT = {
    "exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": lambda x: x if abs(x) < 1e-20 else 1 - 2 / (1 + np.exp(2 * x)),
}


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"), decimal.localcontext(prec=50):
        yield


def errors_in_ulps(name, x):
    """At each input whose exact result is a normal number."""
    found, limits = getattr(activations, name)(x), np.finfo(x.dtype)
    assert found.dtype == x.dtype
    if x.dtype == np.float32:
        exact = (np.tanh if name == "tanh" else EXACT[name])(x.astype("float64"))
    else:
        exact = np.array([EXACT[name](decimal.Decimal(each)) for each in x.clip(-999, 999)])
        found = np.array([decimal.Decimal(each) for each in found])
    size = abs(exact.astype("float64"))
    normal = (limits.smallest_normal <= size) & (size <= limits.max)
    ulp = np.ldexp(float(limits.eps), np.frexp(size[normal])[1] - 1)
    return abs(found[normal] - exact[normal]).astype("float64") / ulp


@pytest.mark.parametrize("name", EXACT)
def test_the_error_stays_within_four_ulps(name, dtype):
    x = activation_inputs(dtype, 200_000 if dtype == "float32" else 2_000)
    errors = errors_in_ulps(name, x)
    assert len(errors) > len(x) / 2
    assert errors.max() <= 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [0, 0, 1, 1, np.inf, np.inf]),
        ("sigmoid", [0, 0, 0.5, 0.5, 1, 1]),
        ("tanh", [-1, -1, -0.0, 0, 1, 1]),
        ("relu", [0, 0, 0, 0, 1e30, np.inf]),
    ],
)
def test_limits_and_zeros_are_exact_and_nan_stays_nan(name, expected, dtype):
    y = getattr(activations, name)(np.array([-np.inf, -1e30, -0.0, 0, 1e30, np.inf, np.nan], dtype))
    assert_same_bits(y[:-1], np.array(expected, dtype))
    assert np.isnan(y[-1])


def test_subnormals_go_in_and_come_out(dtype):
    tiny = np.finfo(dtype).smallest_subnormal * np.array([1, 3, 1000], dtype)
    assert_same_bits(activations.tanh(tiny), tiny)
    assert_same_bits(activations.exp(np.log(tiny)), tiny)
    assert_same_bits(activations.sigmoid(np.log(tiny)), tiny)
