"""Tensors in simulated memory, and CPU tensors over the same bytes."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..memory import HOST
from . import memory

_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _bytes_at(address: int, size: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * max(size, 16)).from_address(address or 16))


def new(shape: Sequence[int], strides: Sequence[int], dtype: Any, device: int) -> Any:
    """An unwritten tensor on a GPU, or pinned if `device` is HOST."""
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    size = max(span if all(shape) else 0, 1) * dtype.itemsize
    block = memory.allocate(size, device)
    owner = _bytes_at(block.address, size)
    weakref.finalize(owner, block.release).atexit = False
    capsule = owner[:size].__dlpack__()
    if device != HOST:  # DLPack takes our word for where the memory is
        place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
        place[:] = _DLPACK_CUDA, device
    flat = torch._C._from_dlpack(capsule).view(dtype)
    return as_metadata(torch.ops.aten.as_strided.default, flat, shape, strides).detach()


def as_metadata(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op that touches no element, and so needs no kernel of the device's."""
    return op.redispatch(_CPU, *args, **kwargs)


def on_host(tensor: Any) -> Any:
    """It does not keep the memory: queued work may outlive a tensor, as on a GPU."""
    if not (tensor.is_cuda or is_pinned(tensor)):
        return tensor.clone()  # ordinary host memory is read as the work is queued
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(view, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_pinned(tensor: Any, device: object = None) -> bool:
    block = None if tensor.is_cuda else memory.block_at(tensor.data_ptr())
    return block is not None and block.device == HOST
