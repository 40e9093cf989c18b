"""Measure one call of a check: the largest ratio of error to tolerance in any element."""

import math
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._margins.margin import BEYOND
from pytest_gpudet._margins.numbers import Numbers

NOTABLE = 1 / 16
"""An element that uses less of its tolerance than this does not affect the suggestion."""
_CHUNK = 2**15  # elements, so that the temporary arrays stay in the cache


class Form(NamedTuple):
    """How a function computes its tolerance from its arguments."""

    relative: str | None  # the parameter's name, if it has one
    absolute: str
    adds: bool = False  # it adds the two parts. Otherwise it takes the larger
    symmetric: bool = False  # the relative part scales with the larger side, not the second


class Tolerance(NamedTuple):
    form: Form
    relative: float
    absolute: float

    def at(self, size: Any) -> Any:
        """Return the error that is allowed in a number, or an array of numbers, of this size."""
        if not self.relative:
            return self.absolute
        if self.form.adds or not self.absolute:
            return self.relative * size + self.absolute
        larger = max if type(size) is float else np.maximum
        return larger(self.relative * size, self.absolute)


class Reading(NamedTuple):
    margin: float
    tolerance: Tolerance | None = None  # None for a bare comparison
    error: float = 0.0  # the largest of any element
    size: float = 0.0  # of the largest element
    epsilon: float = 0.0  # of the coarser side's type
    notable_error: float = 0.0  # the largest among the notable elements
    notable_ratio: float = 0.0  # and the largest of their errors, each divided by its size
    sides: tuple[float, float] | None = None  # of a bare comparison, the smaller first

    def joined(self, other: "Reading") -> "Reading":
        """Return one reading for two calls, with the worst of each."""
        worse = self if self.margin >= other.margin else other
        if self.tolerance is None or self.tolerance != other.tolerance:
            return worse
        a, b, c, d, e = map(max, self[2:7], other[2:7])
        return Reading(worse.margin, self.tolerance, a, b, c, d, e)


def of_closeness(actual: Numbers, expected: Numbers, tolerance: Tolerance) -> Reading | None:
    """Measure two sides against a tolerance. None if they have no pair of finite elements."""
    a, b, epsilon = actual.data, expected.data, max(actual.epsilon, expected.epsilon)
    if type(a) is float and type(b) is float:
        return _of_floats(a, b, tolerance, epsilon)
    a, b = _paired(a, b)
    found = None
    with np.errstate(all="ignore"):
        for start in range(0, len(a), _CHUNK):
            part = slice(start, start + _CHUNK)
            if reading := _of_arrays(a[part], b[part], tolerance, epsilon):
                found = found.joined(reading) if found else reading
    return found


def _of_floats(a: float, b: float, tolerance: Tolerance, epsilon: float) -> Reading | None:
    if not math.isfinite(error := abs(a - b)):
        return None
    size = max(abs(a), abs(b)) if tolerance.form.symmetric else abs(b)
    margin = _share(error, tolerance.at(size))
    if margin < NOTABLE:
        return Reading(margin, tolerance, error, size, epsilon)
    return Reading(margin, tolerance, error, size, epsilon, error, _share(error, size))


def _of_arrays(a: Any, b: Any, tolerance: Tolerance, epsilon: float) -> Reading | None:
    errors = np.abs(a - b)
    if not math.isfinite(error := float(errors.max())):
        # No tolerance decides whether a NaN or an infinity passes.
        finite = np.isfinite(errors)
        return _of_arrays(a[finite], b[finite], tolerance, epsilon) if finite.any() else None
    sizes = np.maximum(np.abs(a), np.abs(b)) if tolerance.form.symmetric else np.abs(b)
    size = float(sizes.max())
    if not error:
        return Reading(0.0, tolerance, 0.0, size, epsilon)
    shares = errors / tolerance.at(sizes)
    margin = min(float(np.fmax.reduce(shares)), BEYOND)  # `fmax` passes over 0 / 0
    if margin < NOTABLE:
        return Reading(margin, tolerance, error, size, epsilon)
    notable = np.flatnonzero(shares >= min(NOTABLE, margin / 2))
    errors = errors[notable]
    ratio = min(float((errors / sizes[notable]).max()), BEYOND)
    return Reading(margin, tolerance, error, size, epsilon, float(errors.max()), ratio)


def of_order(small: Numbers, large: Numbers) -> Reading | None:
    """Measure `small < large` by the ratio of its sides. None if it only asks for a sign."""
    a, b = small.data, large.data
    if type(a) is not float or type(b) is not float:
        a, b = _paired(a, b)
        if not len(a) or np.iscomplexobj(a) or np.iscomplexobj(b):
            return None
        with np.errstate(all="ignore"):
            shares = np.where(b > 0, a / b, np.where(a < 0, b / a, np.where(a > b, np.inf, 0)))
            worst = np.where(np.isfinite(a) & np.isfinite(b), shares, -np.inf).argmax()
        a, b = float(a[worst]), float(b[worst])
    if not (math.isfinite(a) and math.isfinite(b) and b):
        return None
    margin = _share(max(a, 0.0), b) if b > 0 else _share(-b, max(-a, 0.0))
    return Reading(margin, epsilon=max(small.epsilon, large.epsilon), sides=(a, b))


def _paired(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the two sides as flat arrays of one length."""
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape:
        most = max(a.size, b.size)
        a, b = np.broadcast_arrays(a, b)
        if a.size > most:  # a check that refuses these shapes would never make so large an array
            raise ValueError(a.shape)
    return a.reshape(-1), b.reshape(-1)


def _share(used: float, allowed: float) -> float:
    if not used:
        return 0.0
    return min(used / allowed, BEYOND) if allowed > 0 else BEYOND
