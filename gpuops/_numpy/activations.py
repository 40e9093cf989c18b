"""exp, sigmoid and tanh from exactly rounded operations. activations.cuh has the same.

NumPy's own results vary with the CPU. Callers silence floating-point warnings.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuops._arrays import Array


class _Constants(NamedTuple):
    limit: float  # beyond plus or minus this, exp is infinity or zero
    degree: int  # of the Taylor polynomial: the first whose remainder is under half an ULP
    ln2_high: float  # ln 2 cut short, so that its product with any exponent is exact
    ln2_low: float  # the rest of ln 2


_CONSTANTS = {
    4: _Constants(105, 7, float.fromhex("0x1.62e4p-1"), float.fromhex("0x1.7f7d1cp-20")),
    8: _Constants(
        746, 13, float.fromhex("0x1.62e42fefa2p-1"), float.fromhex("0x1.9ef35793c7673p-41")
    ),
}
_LOG2_E = float.fromhex("0x1.71547652b82fep+0")


def exp(x: Array) -> Array:
    fraction, first, second = _reduce(x)
    return (fraction + 1) * first * second


def sigmoid(x: Array) -> Array:
    small = exp(-np.abs(x))
    return np.where(x <= 0, small, 1) / (small + 1)


def tanh(x: Array) -> Array:
    fraction, first, second = _reduce(np.abs(x) * -2)
    scale = first * second
    expm1 = scale * fraction + (scale - 1)  # exp(...) - 1 would cancel near zero
    return np.copysign(expm1 / (expm1 + 2), x)


def relu(x: Array) -> Array:
    return np.where(x <= 0, 0, x)


def _reduce(x: Array) -> tuple[Array, Array, Array]:
    """Write exp(x) as (fraction + 1) * first * second, the last two being powers of two.

    One power alone would overflow or underflow before the result does.
    """
    real, integer = x.dtype.type, f"i{x.itemsize}"
    limit, degree, ln2_high, ln2_low = _CONSTANTS[x.itemsize]
    x = np.minimum(np.maximum(x, real(-limit)), real(limit))
    # Adding this rounds to a whole number, and leaves that number in the low bits.
    shift = real(1.5 * 2 ** np.finfo(real).nmant)
    shifted = x * real(_LOG2_E) + shift
    whole = shifted - shift
    rest = x - whole * real(ln2_high) - whole * real(ln2_low)
    series = real(1 / math.factorial(degree))
    for power in range(degree - 1, 1, -1):
        series = series * rest + real(1 / math.factorial(power))
    exponent = shifted.view(integer) - shift.view(integer)
    half = exponent >> 1
    return series * rest * rest + rest, _power_of_two(half), _power_of_two(exponent - half)


def _power_of_two(exponent: Array) -> Array:
    limits = np.finfo(f"f{exponent.itemsize}")
    return ((exponent + (limits.maxexp - 1)) << limits.nmant).view(limits.dtype)
