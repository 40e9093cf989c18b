"""Models, tables, sparse arrays, sets and other libraries' arrays, as values."""

import numpy as np
import pytest

from pytest_gpudet import assert_same_bits

torch = pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")
sparse = pytest.importorskip("scipy.sparse")


class Foreign:
    def __init__(self, x):
        self._array = np.array([1.0, x])

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def model(weight=1.0, gradient=1.0, mean=0.0):
    layer = torch.nn.BatchNorm1d(1)
    layer.weight.data[0], layer.running_mean[0] = weight, mean
    layer.weight.grad = torch.tensor([gradient])
    return torch.nn.Sequential(layer)


def wrapped(x):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.ones(1), torch.tensor([x]))


KINDS = {
    ".0.weight": lambda x: model(weight=x),
    ".0.weight.grad": lambda x: model(gradient=x),
    ".0.running_mean": lambda x: model(mean=x),
    ".b": wrapped,
    ".data": lambda x: sparse.csr_array([[0, x]]),
    ".indices[1]": lambda x: sparse.coo_array(([1.0], ([0], [int(x)])), (3, 3)),
    "['b']": lambda x: pandas.DataFrame({"a": ["text", None], "b": [np.nan, x]}),
    ".index": lambda x: pandas.Series([1.0], pandas.to_datetime([x], unit="D")),
    ".isna": lambda x: pandas.array([0, None] if x > 1 else [None, 0], "Int64"),
    ".members": lambda x: {0.5, x},
    "": Foreign,
}


@pytest.mark.parametrize("part", KINDS)
def test_the_part_that_differs_is_named(part):
    make = KINDS[part]
    assert_same_bits(make(1.0), make(1.0))
    with pytest.raises(AssertionError) as failure:
        assert_same_bits({"v": make(1.0)}, {"v": make(2.0)})
    assert f"['v']{part} " in str(failure.value)


def test_the_order_of_storage_is_no_difference():
    entries = np.array([1.0, 2.0]), np.array([0, 1]), np.array([1, 0])
    a, b = (
        sparse.coo_array((x[::step], (i[::step], j[::step])))
        for x, i, j in [entries]
        for step in (1, -1)
    )
    assert_same_bits(a, b.tocsc())
    assert_same_bits(set([0, 8]), set([8, 0]))  # noqa: C405 (these collide, and so keep that order)
    assert b.row.tolist() == [1, 0]  # it was left as it was
