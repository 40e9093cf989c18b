"""The 64-bit digests by which a trace tells whether two arrays have the same bits."""

import functools
import zlib
from typing import Any

import xxhash

from pytest_gpudet._libraries.adapter import Raw

_LOW_BITS = 2**64 - 1
_MARK, _UNMARKED = 0xD3F1CE << 40, 2**40 - 1  # the two parts of a digest that a GPU made


@functools.cache
def element_type(dtype: str) -> str:
    """Return the dtype of an array, or that of the numbers in a list."""
    return dtype.rpartition(" ")[2]


def digest_of(raw: Raw) -> int:
    """Digest the dtype and the elements in their logical order, in any shape."""
    return digest_of_bytes(raw.dtype, raw.data)


def digest_of_bytes(dtype: str, data: Any) -> int:
    return (xxhash.xxh3_128_intdigest(data) & _LOW_BITS) ^ _salt(dtype)


def digest_on_device(dtype: str, folded: Any, size: int) -> int:
    """Digest an array from the sums that a GPU made of it. The host would give another digest."""
    return (digest_of_bytes(dtype, folded) ^ size) & _UNMARKED | _MARK


def is_from_device(digest: int) -> bool:
    return digest & ~_UNMARKED == _MARK


def digest_from(dtype: str, value_digest: str) -> int:
    """Return what `digest_of` gives for an array that was taken as a value."""
    return int(value_digest[-16:], 16) ^ _salt(dtype)


@functools.cache
def _salt(dtype: str) -> int:
    return zlib.crc32(element_type(dtype).encode())
