"""Measure each kind of check by the formula and the defaults of its own function."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from pytest_gpudet._margins.numbers import Numbers, read
from pytest_gpudet._margins.readings import Form, Reading, Tolerance, of_closeness, of_order

Formula = Callable[[Any, Any, Mapping[str, Any]], Iterator[Reading | None]]
"""Takes a check's two sides and all its arguments, and yields a reading for each pair of arrays."""

DIGITS = {"decimal": 1.5, "places": 0.5, "significant": 10.0}
"""Parameters that count digits. With n of them, the tolerance is this much times 10**-n."""
_NUMPY = Form("rtol", "atol", adds=True)
_PANDAS = Form("rtol", "atol", symmetric=True)
_MATH = Form("rel_tol", "abs_tol", symmetric=True)
_APPROX = Form("rel", "abs")
_SCALARS = (int, float, complex, np.number)
_Readings = Iterator[Reading | None]


def _close(a: Any, b: Any, form: Form, relative: Any, absolute: Any) -> Reading | None:
    actual, expected = read(a), read(b)
    relative, absolute = read(relative).data, read(absolute).data
    if type(relative) is float and type(absolute) is float:
        is_valid = 0 <= relative < math.inf and 0 <= absolute < math.inf
        tolerance = Tolerance(form, relative, absolute)
        return of_closeness(actual, expected, tolerance) if is_valid else None
    with np.errstate(all="ignore"):  # NumPy takes a tolerance for each element, too
        errors = np.abs(actual.data - expected.data)
        return of_order(read(errors), read(absolute + relative * np.abs(expected.data)))


def _within(a: Any, b: Any, name: str, given: Any) -> Reading | None:
    return _close(
        a, b, Form(None, name), 0, DIGITS[name] * 10.0**-given if name in DIGITS else given
    )


def _allclose(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    yield _close(a, b, _NUMPY, given["rtol"], given["atol"])


def _math(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    yield _close(a, b, _MATH, given["rel_tol"], given["abs_tol"])


def _decimal(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    yield _within(a, b, "decimal", given["decimal"])


def _unittest(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    if given["delta"] is not None:
        yield _within(a, b, "delta", given["delta"])
    else:
        yield _within(a, b, "places", 7 if given["places"] is None else given["places"])


def _significant(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    x, y = read(a).data, read(b).data
    mean = (abs(x) + abs(y)) / 2
    unit = 10.0 ** math.floor(math.log10(mean)) if 0 < mean < math.inf else 1.0
    yield _within(x / unit, y / unit, "significant", given["significant"])


def _nulp(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    x, y = _in_own_type(a), _in_own_type(b)
    with np.errstate(all="ignore"):
        units = np.abs(x - y) / np.spacing(np.maximum(np.abs(x), np.abs(y)))
    yield _in_units(units, "nulp", given["nulp"])


def _max_ulp(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    x, y = _in_own_type(a), _in_own_type(b)
    dtype = np.dtype(given["dtype"] or np.common_type(x, y))

    def rank(side: Any) -> Any:
        bits = np.atleast_1d(np.abs(side).astype(dtype)).view(f"i{dtype.itemsize}")
        return np.where(side < 0, -bits, bits).astype(np.int64)

    with np.errstate(all="ignore"):
        units = np.where(np.isfinite(x - y), np.abs(rank(x) - rank(y)), np.nan)
    yield _in_units(units, "maxulp", given["maxulp"])


def _in_own_type(value: Any) -> Any:
    numbers = read(value)
    return np.asarray(numbers.data, numbers.dtype)


def _in_units(units: Any, name: str, most: Any) -> Reading | None:
    """Measure errors that are counted in units of the last place, of which one is rounding."""
    tolerance = Tolerance(Form(None, name), 0.0, read(most).data)
    reading = of_closeness(read(units), Numbers(0.0, 0.0), tolerance)
    return reading and reading._replace(size=2.0**23, epsilon=2.0**-23)


def _approx(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    relative, absolute = given["rel"], given["abs"]
    if relative is None:
        relative = 1e-6 if absolute is None else 0
    if isinstance(b, Mapping):
        a, b = [a[key] for key in b if type(a) is dict], list(b.values())
    if type(b) is list and type(a) is list:  # it compares what is no number for equality
        pairs = [pair for pair in zip(a, b, strict=True) if type(pair[1]) not in (str, type(None))]
        a, b = [x for x, _ in pairs], [y for _, y in pairs]
    yield _close(a, b, _APPROX, relative, 1e-12 if absolute is None else absolute)


def _assert_close(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = list(dict.values(a)), [dict.get(b, key) for key in dict.keys(a)]
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        for x, y in zip(a, b, strict=False):
            yield from _assert_close(x, y, given)
    elif given["rtol"] is not None and given["atol"] is not None:
        yield from _allclose(a, b, given)
    elif a is not None:
        if isinstance(a, _SCALARS) and isinstance(b, _SCALARS):
            # PyTorch compares two scalars as Python numbers, whatever their NumPy dtypes.
            a, b = (each.item() if isinstance(each, np.number) else each for each in (a, b))
        (rtol_a, atol_a), (rtol_b, atol_b) = _torch_defaults(a), _torch_defaults(b)
        yield _close(a, b, _NUMPY, max(rtol_a, rtol_b), max(atol_a, atol_b))


def _torch_defaults(value: Any) -> tuple[float, float]:
    torch = sys.modules["torch"]
    builtin = {int: "int64", bool: "bool", float: "float64", complex: "complex128"}.get(type(value))
    dtype = getattr(torch, builtin or str(value.dtype).removeprefix("torch."))
    defaults: tuple[float, float] = torch.testing._comparison.default_tolerances(dtype)
    return defaults


def _pandas(a: Any, b: Any, given: Mapping[str, Any]) -> _Readings:
    if given["check_exact"] is True:
        return
    relative, absolute = (
        given[name] if isinstance(given[name], int | float) else default
        for name, default in (("rtol", 1e-5), ("atol", 1e-8))
    )
    if given.get("check_like") and a.ndim == 2:
        a = a.reindex_like(b)
    elif given.get("check_like"):
        a = a.reindex(b.index)
    # Unless one of these arguments is given, pandas compares complex numbers exactly.
    is_given = any(isinstance(given[x], int | float) for x in ("check_exact", "rtol", "atol"))
    inexact = "fc" if is_given else "f"
    for x, y in zip(_columns(a), _columns(b), strict=True):
        if x.dtype.kind in inexact and y.dtype.kind in inexact:
            yield _close(_filled(x), _filled(y), _PANDAS, relative, absolute)


def _columns(value: Any) -> list[Any]:
    return [column for _, column in value.items()] if value.ndim == 2 else [value]


def _filled(column: Any) -> Any:
    return column.to_numpy(dtype=getattr(column.dtype, "numpy_dtype", None), na_value=np.nan)


def _order(a: Any, b: Any, given: Mapping[str, Any], *, descending: bool = False) -> _Readings:
    try:
        small, large = (read(b), read(a)) if descending else (read(a), read(b))
    except TypeError:  # versions, names and dates have an order too
        return
    yield of_order(small, large)


FORMULAS: dict[str, Formula] = {
    **{
        f"{library}.{name}": _allclose
        for library in ("numpy", "cupy", "torch", "jax.numpy")
        for name in ("allclose", "isclose")
    },
    "numpy.testing.assert_allclose": _allclose,
    "numpy.testing.assert_almost_equal": _decimal,
    "numpy.testing.assert_array_almost_equal": _decimal,
    "numpy.testing.assert_approx_equal": _significant,
    "numpy.testing.assert_array_almost_equal_nulp": _nulp,
    "numpy.testing.assert_array_max_ulp": _max_ulp,
    "numpy.testing.assert_array_less": _order,
    "torch.testing.assert_close": _assert_close,
    **{
        f"pandas.testing.assert_{kind}_equal": _pandas
        for kind in ("frame", "series", "index", "extension_array")
    },
    "pytest.approx": _approx,
    "math.isclose": _math,
    "cmath.isclose": _math,
    "unittest.assertAlmostEqual": _unittest,
    "unittest.assertLess": _order,
    "unittest.assertLessEqual": _order,
    "unittest.assertGreater": partial(_order, descending=True),
    "unittest.assertGreaterEqual": partial(_order, descending=True),
    "assert": _order,
}
