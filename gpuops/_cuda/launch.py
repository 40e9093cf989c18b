"""Compile and launch our kernels. CuPy's raw launches check nothing, so all go through here."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

OPTIONS = ("--std=c++17", "--fmad=false")
THREADS = 256  # in a block, unless a kernel says otherwise
_MAX_BLOCKS = 2**31 - 1
_NULL = np.uintp(0)


def source(file: str) -> str:
    """Return a file's text with its headers pasted in, so that CuPy's cache sees them change."""
    seen: set[str] = set()

    def read(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        folder = "headers" if name.endswith(".cuh") else "kernels"
        text = (resources.files(__package__) / folder / name).read_text("utf-8")
        return re.sub(r'^#include "(.+)"$', lambda match: read(match[1]), text, flags=re.M)

    return read(file)


@functools.cache
def _module(file: str) -> Any:
    return cupy.RawModule(code=source(file), options=OPTIONS)


@dataclass(frozen=True)
class Pointer:
    """A parameter that takes a C-contiguous array of this dtype on the current device, or None."""

    dtype: DTypeLike


class Kernel:
    """An `extern "C"` kernel. Making one is slow, so callers cache it.

    A parameter is a `Pointer`, or the NumPy dtype of a value. A struct's argument is a tuple of its
    fields, or a 0-d array.
    """

    def __init__(self, file: str, name: str, parameters: Sequence[Any]) -> None:
        self._file, self._name = file, name
        self._packers = [self._packer(parameter) for parameter in parameters]
        self._loaded: dict[int, Any] = {}  # by device

    def __call__(self, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
        """Launch on the current device and stream, with `shared` bytes of dynamic shared memory."""
        if blocks:  # for 0, CuPy would launch one block
            function, packed = self._prepare(self._packers, arguments)
            function((blocks,), (threads,), packed, shared_mem=shared)

    def repeat(self, blocks: int, threads: int, *arguments: Any, last: Iterable[int]) -> None:
        """Launch once for each value of the last argument, and check the others only once."""
        if blocks:
            function, packed = self._prepare(self._packers[:-1], arguments)
            grid, block, pack = (blocks,), (threads,), self._packers[-1]
            for value in last:
                function(grid, block, (*packed, pack(value)))

    def _prepare(
        self, packers: Sequence[Callable[[Any], Any]], arguments: Sequence[Any]
    ) -> tuple[Any, tuple[Any, ...]]:
        device = cupy.cuda.runtime.getDevice()
        for each in arguments:
            if isinstance(each, cupy.ndarray) and each.data.device_id != device and each.size:
                raise TypeError(
                    f"{self._name} runs on cuda:{device}, got an array on {each.device}"
                )
        if device not in self._loaded:
            self._loaded[device] = _module(self._file).get_function(self._name)
        packed = [pack(each) for pack, each in zip(packers, arguments, strict=True)]
        return self._loaded[device], tuple(packed)

    def _packer(self, parameter: Pointer | DTypeLike) -> Callable[[Any], Any]:
        """Return the function that checks an argument and converts it for CuPy."""
        if not isinstance(parameter, Pointer):
            value = np.dtype(parameter)
            return functools.partial(np.asarray, dtype=value) if value.names else value.type
        dtype = np.dtype(parameter.dtype)

        def pack(array: Any) -> Any:
            if array is None:  # for which CuPy 13 would pass a wild pointer (cupy/cupy#9046)
                return _NULL
            if array.dtype != dtype or not array.flags.c_contiguous:
                raise TypeError(
                    f"{self._name} takes a C-contiguous {dtype} array, "
                    f"got {array.dtype} with strides {array.strides}"
                )
            return array

        return pack


def blocks_for(items: int, per_block: int) -> int:
    """Return the grid for a kernel that loops over the items that its grid does not reach."""
    return min(-(-items // per_block), _MAX_BLOCKS)
