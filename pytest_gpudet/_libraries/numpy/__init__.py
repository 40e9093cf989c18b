"""NumPy's arrays and assertions."""

import functools
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from pytest_gpudet._libraries.adapter import Byte, Library, Parts, Raw, Unreadable
from pytest_gpudet._libraries.training import Saver
from pytest_gpudet._patching.attributes import Undo, replace, together

_WARN_ON_WRITE = 1 << 31  # the flag of what `broadcast_arrays` gives, which warns if it is written
_X87_BITS, _X87_BYTES = 63, 10  # an x87 long double is stored with padding after it


def unpack_array(array: Any, *, borrowed: bool, from_gpu: bool = False) -> Raw | Parts:
    """Read a plain ndarray, which is what the other libraries convert their arrays to."""
    import numpy as np

    if array.dtype.names:
        return Parts((f".{name}", array[name]) for name in array.dtype.names)
    if array.dtype.kind in "OT":
        items = ((str(list(index)), array[index]) for index in np.ndindex(array.shape))
        return Parts([(".shape", array.shape), *items])
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    is_padded = dtype.char in "gG" and np.finfo(dtype).nmant == _X87_BITS
    if not array.flags.c_contiguous and dtype == array.dtype and not is_padded:
        from pytest_gpudet._libraries.numpy import views

        if views.is_spread(array.nbytes, array.shape, array.strides, array.itemsize):
            return Raw(_name(dtype), array.shape, array, borrowed, from_gpu, views.spread_digest)
    dense = np.asarray(array, dtype, order="C")
    if not dense.nbytes:
        return Raw(_name(dtype), array.shape, b"")
    data = dense.reshape(-1).view(np.uint8)
    if is_padded:
        data = data.copy()
        data.reshape(-1, np.dtype("g").itemsize)[:, _X87_BYTES:] = 0
    return Raw(_name(dtype), array.shape, data, borrowed and dense is array, from_gpu)


@functools.lru_cache(maxsize=128)
def _name(dtype: object) -> str:
    return str(dtype)  # slow enough to show


def without_repeats(strides: Iterable[int]) -> tuple[Any, ...]:
    """Return an index that leaves one element along each axis that an array is broadcast over."""
    return (*(slice(None if step else 1) for step in strides), ...)


def _require_memory(array: Any) -> None:
    if not array.flags.owndata:
        from pytest_gpudet._libraries.numpy.views import require_memory

        require_memory(array)


def _has_memory(array: Any) -> bool:
    try:
        _require_memory(array)
    except Unreadable:
        return False
    return True


class NumPy(Library):
    needs = ("ndarray", "ufunc")
    _pause: Callable[[], Undo | None] | None = None  # while new arrays are filled

    def unpack(self, value: Any) -> Raw | Parts | None:
        np = self.module
        if not isinstance(value, np.ndarray | np.generic):
            return None
        _require_memory(value)
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            # What lies under the mask is no part of the value.
            blank = np.zeros((), value.dtype)[()]
            return Parts([(".data", value.filled(blank)), (".mask", np.ma.getmaskarray(value))])
        return unpack_array(np.asarray(value), borrowed=True)

    def keep(self, value: Any) -> Undo | None:
        np = self.module
        if not isinstance(value, np.ndarray) or isinstance(value, np.memmap):
            return None
        if value.flags.num & _WARN_ON_WRITE or not (value.flags.writeable and _has_memory(value)):
            return None
        shape, size, distinct = value.shape, value.size, without_repeats(value.strides)
        copy, mask = np.array(np.asarray(value)[distinct]), deepcopy(getattr(value, "_mask", None))

        def restore() -> None:
            if not value.flags.writeable or value.size != size or not _has_memory(value):
                return
            if value.shape != shape:
                value.shape = shape
            np.copyto(np.asarray(value)[distinct], copy)
            if mask is not None:
                value._mask = deepcopy(mask)

        return restore

    def checks(self) -> Iterable[Callable[..., object]]:
        np = self.module
        return [np.allclose, np.isclose, np.array_equal, np.array_equiv]

    def savers(self) -> Iterable[Saver]:
        np = self.module

        def as_saved(value: Any) -> object:
            is_texts = type(value) in (list, tuple) and set(map(type, value)) == {str}
            return np.array(value) if is_texts else value

        return [
            Saver(np.save, "file", ("arr",), as_saved),
            Saver(np.savetxt, "fname", ("X",), as_saved),
            *(
                Saver(x, "file", ("args", "kwds"), as_saved)
                for x in (np.savez, np.savez_compressed)
            ),
        ]

    def fill_host_memory(self, byte: Byte) -> Undo:
        from pytest_gpudet._libraries.numpy import memory

        return together(memory.fill_new_arrays(byte), replace(self, "_pause", memory.pause))

    def pause_host_fill(self) -> Undo | None:
        return self._pause() if self._pause else None

    def settings(self) -> dict[str, str]:
        return {f"numpy.seterr({kind})": action for kind, action in self.module.geterr().items()}


class NumPyTesting(Library):
    """`cupy.testing` forwards to these assertions, so it needs no adapter."""

    needs = ("assert_allclose", "assert_array_max_ulp")

    def assertions(self) -> Iterable[Callable[..., object]]:
        names = ["allclose", "almost_equal", "approx_equal", "equal", "string_equal"]
        of_arrays = ("almost_equal", "almost_equal_nulp", "equal", "less", "max_ulp")
        names += (f"array_{each}" for each in of_arrays)
        return [getattr(self.module, f"assert_{name}") for name in names]
