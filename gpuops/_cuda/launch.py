"""Compile and launch our kernels. CuPy's raw launches check nothing, so all go through here."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import cupy
import numpy as np

OPTIONS = ("--std=c++17", "--fmad=false")


def source(file: str) -> str:
    """Return a file's text with its headers pasted in, so that CuPy's cache sees them change."""
    seen: set[str] = set()

    def read(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = resources.files(__package__).joinpath(name).read_text("utf-8")
        return re.sub(r'^#include "(.+)"$', lambda match: read(match[1]), text, flags=re.M)

    return read(file)


@functools.cache
def _module(file: str) -> Any:
    return cupy.RawModule(code=source(file), options=OPTIONS)


@functools.cache
def _function(file: str, name: str, device: int) -> Any:
    """Load a kernel on the current device, whose number is only the cache's key."""
    return _module(file).get_function(name)


@dataclass(frozen=True)
class Pointer:
    """A parameter that takes a C-contiguous array of this dtype on the current device, or None."""

    dtype: str


@dataclass(frozen=True)
class Kernel:
    """An `extern "C"` kernel. A parameter is a `Pointer`, or the NumPy dtype of a value."""

    file: str
    name: str
    parameters: Sequence[Any]

    def __call__(self, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
        """Launch on the current device and stream."""
        if 0 in grid:  # CuPy would launch one block
            return
        device = cupy.cuda.runtime.getDevice()
        packed = self._pack_all(self.parameters, arguments, device)
        _function(self.file, self.name, device)(grid, block, packed)

    def bind(
        self, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any
    ) -> Callable[[int], None]:
        """A launch that lacks only its last argument, for a loop that cannot afford the checks."""
        if 0 in grid:
            return lambda last: None
        device = cupy.cuda.runtime.getDevice()
        packed = self._pack_all(self.parameters[:-1], arguments, device)
        function, scalar = _function(self.file, self.name, device), np.dtype(self.parameters[-1])
        return lambda last: function(grid, block, (*packed, scalar.type(last)))

    def _pack_all(
        self, parameters: Sequence[Any], arguments: Sequence[Any], device: int
    ) -> tuple[Any, ...]:
        return tuple(self._pack(*pair, device) for pair in zip(parameters, arguments, strict=True))

    def _pack(self, parameter: Any, argument: Any, device: int) -> Any:
        if not isinstance(parameter, Pointer):
            value = np.array(argument, parameter)
            return value if value.dtype.names else value[()]
        if argument is None:  # for which CuPy 13 would pass a wild pointer (cupy/cupy#9046)
            return np.uintp(0)
        if (
            argument.dtype != parameter.dtype
            or not argument.flags.c_contiguous
            or (argument.size and argument.device.id != device)
        ):
            raise TypeError(
                f"{self.name} takes a C-contiguous {parameter.dtype} array on cuda:{device}, got "
                f"{argument.dtype} with strides {argument.strides} on cuda:{argument.device.id}"
            )
        return argument
