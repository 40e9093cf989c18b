"""The documented numbers, one element at a time, sharing no code with gpuops."""

import itertools
import math
from fractions import Fraction

import numpy as np


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [c0, c1, c2, c3]


def word(seed, calls, i):
    counter = (i // 4 % 2**32, i // 4 >> 32, calls % 2**32, calls >> 32)
    return philox(counter, (seed % 2**32, seed >> 32))[i % 4]


def dropout(x, p, state, axes=()):
    own_axes = [axis for axis in range(x.ndim) if axis not in axes and axis - x.ndim not in axes]
    wide = np.float64 if x.dtype == np.float64 else np.float32
    y = np.zeros(x.shape, x.dtype)
    for index in itertools.product(*map(range, x.shape)):
        i = 0
        for axis in own_axes:
            i = i * x.shape[axis] + index[axis]
        if word(*state, i) >= math.floor(p * 2**32):
            with np.errstate(all="ignore"):
                y[index] = wide(x[index]) * wide(1 / (1 - p))
    return y


def dot(row, column):
    total = zero = row.dtype.type(0)
    for first in range(0, len(row), 64):
        run = zero
        for a, b in zip(row[first : first + 64], column[first : first + 64], strict=True):
            run = run + a * b
        total = total + run
    return total


def exact_sum(terms):
    """The float nearest to the sum of an array, by Python's fractions."""
    real, limits = terms.dtype.type, np.finfo(terms.dtype)
    if special := [float(term) for term in terms if not np.isfinite(term)]:
        return real(np.nan if math.isnan(sum(special)) else special[0])
    total = sum(Fraction(float(term)) for term in terms)
    if total == 0:
        return real(-0.0 if np.signbit(terms).all() else 0.0)
    exponent = total.numerator.bit_length() - total.denominator.bit_length()
    spacing = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    nearest = round(total / spacing) * spacing  # Python rounds ties to even
    if abs(nearest) >= 2**limits.maxexp:
        return real(np.inf if total > 0 else -np.inf)
    return real(nearest)


def index_add(x, index, values):
    y = x.copy()
    for row, *rest in np.ndindex(x.shape):
        pairs = [i for i, given in enumerate(index.tolist()) if given in (row, row - len(x))]
        if pairs:
            y[row, *rest] = exact_sum(np.append(values[pairs, *rest], x[row, *rest]))
    return y


def cumsum(x):
    y, size = x.copy(), 1
    with np.errstate(all="ignore"):
        while size < len(y):
            for start in range(size, len(y), size):
                if start % (32 * size):
                    y[start : start + size] += y[start - 1]
            size *= 32
    return y
