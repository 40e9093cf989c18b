"""Exact sums of floats, rounded once.

A finite float is a whole multiple of the smallest subnormal. A sum is kept as that multiple, a long
integer in base 2**32, whose digits are int64 so that many terms fit before a carry. Integer
addition gives the same result in any order.
"""

import itertools

import numpy as np

from gpuops._arrays import Array

_DIGIT = 2**32 - 1
_PLUS_INFINITY, _MINUS_INFINITY, _NAN = 1, 2, 3  # both infinities together make NaN
_HEADROOM = 4  # digits from a term's lowest: three for the term, and one for carries and the sign


class ExactSums:
    """`count` sums, each of no terms at first."""

    def __init__(self, count: int, dtype: np.dtype[np.floating]) -> None:
        limits = np.finfo(dtype)
        self._dtype, self._fraction = dtype, int(limits.nmant)
        self._infinity = (2 * int(limits.maxexp) - 1) << self._fraction  # its bits
        self._digits = np.zeros((2 * limits.maxexp // 32 + _HEADROOM, count), np.int64)
        self._low, self._high = len(self._digits), 0  # the range of digits in use
        self._special = np.zeros(count, np.uint8)
        self._all_minus_zero = np.ones(count, bool)

    def add(self, sums: Array, terms: Array) -> None:
        """Add each of up to 2**30 terms to the sum with that number."""
        negative = np.signbit(terms)
        magnitude = np.abs(terms).view(f"i{terms.itemsize}").astype(np.int64)
        self._all_minus_zero[sums[~negative | (magnitude != 0)]] = False
        if (special := magnitude >= self._infinity).any():
            signs = np.where(negative[special], _MINUS_INFINITY, _PLUS_INFINITY)
            kinds = np.where(magnitude[special] > self._infinity, _NAN, signs)
            np.bitwise_or.at(self._special, sums[special], kinds.astype(np.uint8))
            magnitude[special] = 0
        if not (counted := magnitude != 0).any():
            return

        # A term is `value << shift`, in units of the smallest subnormal.
        shift = np.maximum((magnitude >> self._fraction) - 1, 0)
        value = (magnitude - (shift << self._fraction)) * np.where(negative, -1, 1)
        place, offset = shift >> 5, shift & 31
        above = value >> (32 - offset)
        pieces = [above] if terms.itemsize == 4 else [above & _DIGIT, above >> 32]
        at = place * self._digits.shape[1] + sums
        for digit, piece in enumerate([value << offset & _DIGIT, *pieces]):
            np.add.at(self._digits[digit:].reshape(-1), at, piece)
        self._low = min(self._low, place[counted].min())
        self._high = max(self._high, place.max() + _HEADROOM)
        _carry(self._digits[self._low : self._high])

    def rounded(self) -> Array:
        """Return the float nearest to each sum, with ties to even."""
        digits = self._digits[self._low : self._high]
        result = np.zeros(len(self._special), self._dtype)
        if len(digits):
            negative = digits[-1] < 0
            digits = digits * np.where(negative, -1, 1)
            _carry(digits)
            result = self._bits(digits).astype(f"u{result.itemsize}").view(self._dtype)
            np.negative(result, out=result, where=negative)
        result[self._all_minus_zero] = -0.0
        for kind, value in (_PLUS_INFINITY, np.inf), (_MINUS_INFINITY, -np.inf), (_NAN, np.nan):
            result[self._special == kind] = value
        return result

    def _bits(self, digits: Array) -> Array:
        """Return the bits of the floats nearest to carried sums that are not negative."""
        padded = np.pad(digits, [(2, 0), (0, 0)]).view(np.uint64)
        highest = len(digits) - 1 - np.argmax(digits[::-1] != 0, axis=0)
        leading = np.take_along_axis(padded, highest + np.arange(3)[:, None], axis=0)
        third, second, first = leading

        # `head` has the 64 leading bits, and `inexact` tells whether any later one is set.
        size = np.frexp(first)[1].astype(np.int64)
        spare = (32 - size).view(np.uint64)
        head = (first << 32 | second) << spare | third << spare >> 32
        inexact = third << spare & _DIGIT != 0
        inexact |= np.count_nonzero(digits, axis=0) > np.count_nonzero(leading, axis=0)

        length = np.where(size, 32 * (self._low + highest) + size, 1)
        shift = np.maximum(length - self._fraction - 1, 0)
        kept = (length - shift).view(np.uint64)
        whole = head >> (64 - kept)
        up = (head << kept | inexact | whole & 1) > np.uint64(2**63)
        # The leading one, and a carry from rounding up, both add to the exponent.
        bits = (shift.view(np.uint64) << self._fraction) + whole + up
        return np.minimum(bits, np.uint64(self._infinity))


def _carry(digits: Array) -> None:
    """Bring all digits but the highest into [0, 2**32). The highest keeps the sum's sign."""
    for lower, higher in itertools.pairwise(digits):
        higher += lower >> 32
        lower &= _DIGIT
