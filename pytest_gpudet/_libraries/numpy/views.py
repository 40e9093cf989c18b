"""Arrays that are views: whether their memory is still there, and digests that do not copy it."""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from pytest_gpudet._libraries.adapter import Unreadable
from pytest_gpudet._libraries.numpy import without_repeats

_GONE = "the owner of its memory has closed or freed it"
_SMALL = 2**22  # bytes, below which a dense copy costs nothing to speak of
_LARGEST = 2**32  # bytes of a broadcast view that are hashed as if it were dense
_digests: dict[object, str] = {}


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return the offsets from an array's first element at which its memory begins and ends."""
    steps = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return sum(x for x in steps if x < 0), sum(x for x in steps if x > 0) + itemsize


def _bounds(array: Any) -> tuple[int, int]:
    address = array.__array_interface__["data"][0]
    low, high = reach(array.shape, array.strides, array.itemsize)
    return address + low, address + high


def _owner(array: Any) -> Any:
    """Return the last of a view's bases."""
    while issubclass(type(array), np.ndarray) and array.base is not None:
        array = array.base
    return array


def require_memory(array: Any) -> None:
    """Raise `Unreadable` if reading the array could crash, as after its base was closed."""
    if array.flags.owndata or not array.size:
        return
    (low, high), owner = _bounds(array), _owner(array)
    try:
        whole = owner if issubclass(type(owner), np.ndarray) else np.frombuffer(owner, np.uint8)
    except ValueError:  # a closed mmap, or a released memoryview
        raise Unreadable(_GONE) from None
    except (TypeError, BufferError):  # it is no buffer, as a tensor or a capsule is not
        whole = array
    start, end = _bounds(whole)
    if low < start or high > end:
        raise Unreadable(_GONE)
    if not whole.flags.owndata:
        require_mapped(low, high)


def require_mapped(low: int, high: int) -> None:
    """Have the kernel read both ends of a range, since it returns an error where we would crash."""
    if sys.platform == "win32":
        return
    reader, writer = os.pipe()
    try:
        for address in (low, high - 1):
            os.write(writer, (ctypes.c_char * 1).from_address(address))
    except OSError as error:
        if error.errno == errno.EFAULT:
            raise Unreadable(_GONE) from None
    finally:
        os.close(reader)
        os.close(writer)


def is_of_raw_pointer(array: Any) -> bool:
    """Whether nothing that the array refers to keeps its memory alive."""
    base = _owner(array)
    owner: Any = base.obj if type(base) is memoryview else base
    if issubclass(type(owner), np.ndarray):
        return not owner.flags.owndata
    if not issubclass(type(owner), ctypes.Array):
        return False
    kept = owner._objects.values() if type(owner._objects) is dict else [owner._objects]
    return not (owner._b_needsfree_ or any(type(each) is memoryview for each in kept))


def is_spread(nbytes: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether a view repeats its memory many times, as a broadcast or a sliding window does."""
    if nbytes <= _SMALL:
        return False
    low, high = reach(shape, strides, itemsize)
    return nbytes > 4 * (high - low)


def spread_digest(view: Any) -> str:
    """Return the digest of its dense copy, computed in chunks and cached across runs."""
    low, high = _bounds(view)
    memory = (ctypes.c_char * (high - low)).from_address(low)
    key = view.dtype, view.shape, view.strides, xxhash.xxh3_128_digest(memory)
    if key not in _digests:
        if view.nbytes > _LARGEST:
            view = view[without_repeats(view.strides)]
        digest = xxhash.xxh3_128()
        flags: Any = [["readonly", "contig"]]
        for piece in np.nditer(view, ["external_loop", "buffered"], flags, order="C"):
            digest.update(piece.view(np.uint8))  # type: ignore[attr-defined]
        _digests[key] = digest.hexdigest()
    return _digests[key]
