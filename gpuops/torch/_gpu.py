"""Run CuPy code on PyTorch's stream and in PyTorch's memory.

With one stream, no work needs a wait or an event. With one allocator, a result is an ordinary
tensor: its lifetime, `record_stream` and graph capture follow PyTorch's rules, and CuPy's pool
keeps no memory from PyTorch.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy
import torch
from torch.utils.dlpack import to_dlpack

from gpuops._arrays import Array, name_of

_LEGACY_STREAM = 1  # PyTorch's default stream is 0, which CuPy can be set to read as another


class _Memory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Memory from PyTorch's allocator, which gets it back when no array or tensor uses it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        super().__init__(self.storage.data_ptr(), size, None, cupy.cuda.runtime.getDevice())


@contextlib.contextmanager
def sharing(device: torch.device) -> Iterator[None]:
    """Make CuPy, whose current device this must be, use PyTorch's current stream and allocator."""

    def allocate(size: int) -> Any:
        return cupy.cuda.MemoryPointer(_Memory(size, device), 0)

    previous = cupy.cuda.get_current_stream()
    # Not `with stream`, whose exit forgets a stream that the caller chose with `use`.
    _stream(torch.cuda.current_stream(device).cuda_stream or _LEGACY_STREAM).use()
    try:
        with cupy.cuda.using_allocator(allocate):
            yield
    finally:
        previous.use()


def to_array(tensor: torch.Tensor) -> Array:
    return cupy.from_dlpack(to_dlpack(tensor))  # a capsule, which asks for no synchronization


def to_tensor(array: Array) -> torch.Tensor:
    """Return the tensor of a C-contiguous array that was allocated within `sharing`."""
    memory = array.data.mem
    tensor = torch.empty(
        0, dtype=getattr(torch, name_of(array.dtype)), device=memory.storage.device
    )
    offset = (array.data.ptr - memory.ptr) // array.itemsize if array.size else 0
    return tensor.set_(memory.storage, offset, array.shape)


@functools.lru_cache
def _stream(handle: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)  # CuPy 13
