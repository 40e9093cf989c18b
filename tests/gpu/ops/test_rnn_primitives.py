"""The products and activations under the recurrent networks give NumPy's bits."""

import functools

import cupy
import numpy as np
import pytest

from gpuops import _cuda, _numpy
from gpuops._cuda import launch
from gpuops._numpy import activations
from pytest_gpudet import assert_same_bits, deterministic
from tests.gpuops.networks import DTYPES, activation_inputs

pytestmark = [deterministic(repeats=1), pytest.mark.parametrize("dtype", DTYPES)]

FUNCTIONS = ("exp", "sigmoid", "tanh", "relu")
ACTIVATE = """
extern "C" __global__ void activate(const R* x, R* y) {
  const int i = blockIdx.x, n = gridDim.x;
  y[i] = exp(x[i]), y[n + i] = sigmoid(x[i]), y[2 * n + i] = tanh(x[i]), y[3 * n + i] = relu(x[i]);
}
"""


def test_the_activations_agree_at_every_magnitude(dtype):
    x = np.append(activation_inputs(dtype, 20_000), np.array(np.nan, dtype))
    y = cupy.empty((len(FUNCTIONS), x.size), dtype)
    source = f"{launch.source('activations.cuh')}using R = Real{8 * x.itemsize};{ACTIVATE}"
    cupy.RawKernel(source, "activate", launch.OPTIONS)((x.size,), (1,), (cupy.asarray(x), y))
    for name, found in zip(FUNCTIONS, y.get(), strict=True):
        with np.errstate(all="ignore"):
            assert_same_bits({name: found[:-1]}, {name: getattr(activations, name)(x[:-1])})
        assert np.isnan(found[-1])


def upload(array, transposed=False, offset=0):
    """Between NaNs, which would spoil any sum that read beyond the array."""
    stored = array.T if transposed else array
    padded = np.pad(stored.ravel(), (offset, 4), constant_values=np.nan)
    on_gpu = cupy.asarray(padded)[offset:-4].reshape(stored.shape)
    return on_gpu.T if transposed else on_gpu


@pytest.mark.parametrize("layout", ["nn", "nt", "tn"])
@pytest.mark.parametrize(
    ("rows", "terms", "columns", "offset"),
    [(1, 1, 1, 0), (3, 0, 2, 0), (131, 67, 69, 0), (132, 200, 68, 0), (8, 64, 12, 1)],
)
def test_a_product_agrees(gpudet, dtype, layout, rows, terms, columns, offset):
    normal = functools.partial(gpudet.rng.standard_normal, dtype=dtype)
    a, b = normal((rows, terms)), normal((terms, columns))
    on_gpu = upload(a, layout[0] == "t", offset), upload(b, layout[1] == "t", offset)
    assert_same_bits(_cuda.product(*on_gpu), _numpy.product(a, b))
    for plus in normal(columns), normal((rows, columns)):
        assert_same_bits(_cuda.product(*on_gpu, upload(plus)), _numpy.product(a, b, plus))


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (65, 33), (1100, 5)], ids=str)
def test_column_sums_agree(gpudet, dtype, shape):
    a = gpudet.rng.standard_normal(shape, dtype)
    assert_same_bits(_cuda.column_sums(upload(a)), _numpy.column_sums(a))
