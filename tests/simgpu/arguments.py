"""Check the arguments of raw kernels. CUDA sees only addresses, and reads what it expects."""

import ctypes
import gc
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .kernels import Kernel
from .machine import machine

_POINTER = 8


def check_launches(raw: Any) -> None:
    """Make `RawKernel.kernel`, through which every raw launch goes, return a checking function."""
    plain, base = raw.RawKernel.kernel, sys.modules["cupy.cuda.function"].Function

    class Checked(base):  # type: ignore[misc, valid-type]
        def __call__(self, grid: Any, block: Any, args: Any, *rest: Any, **options: Any) -> None:
            _check(machine.get(self.ptr, Kernel), args)
            super().__call__(grid, block, args, *rest, **options)

    def kernel(self: Any) -> Any:
        function, checked = plain.__get__(self), Checked.__new__(Checked)
        checked.module, checked.ptr = function.module, function.ptr
        return checked

    [members] = gc.get_referents(vars(raw.RawKernel))  # the only way to alter a Cython class
    members["kernel"] = property(kernel)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(raw.RawKernel))


def _check(kernel: Kernel, arguments: Sequence[object]) -> None:
    if "_tensordot_core_int" in kernel.name:  # CuPy's own, to whose `int`s it passes 64 bits
        return
    if len(arguments) != len(kernel.sizes):
        raise TypeError(f"{kernel.name} takes {len(kernel.sizes)} arguments, got {len(arguments)}")
    for number, (argument, size) in enumerate(zip(arguments, kernel.sizes, strict=True), 1):
        if argument is None:
            raise TypeError(f"argument {number} of {kernel.name} is None: not null in CuPy 13")
        if (given := _size(argument, size)) != size:
            raise TypeError(
                f"argument {number} of {kernel.name} takes {size} bytes, "
                f"got {type(argument).__name__} of {given}"
            )


def _size(argument: object, expected: int) -> int:
    if isinstance(argument, np.ndarray | np.generic | int | float | complex):
        return np.asarray(argument).nbytes
    # A CuPy array goes as a pointer followed by its shape, and a kernel may take either.
    return max(_POINTER, expected) if hasattr(argument, "strides") else _POINTER
