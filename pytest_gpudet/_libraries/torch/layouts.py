"""Read a tensor's elements in their logical order, and tell how one tensor views another."""

import ctypes
import functools
import zlib
from typing import Any, TypeAlias

import torch

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.digests import digest_of_bytes
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES, is_plain
from pytest_gpudet._libraries.torch.values import has_memory

Layout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""A tensor's offset in its storage, its shape, and its strides."""

_MOST_ELEMENTS = 2**31  # an expanded tensor may stand for more than memory holds


def layout_of(tensor: Any) -> Layout:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def plain(tensor: Any) -> Any:
    """Return the tensor that holds this process's elements, or None if there is no such one."""
    if type(tensor) not in PLAIN_TYPES:
        if hasattr(tensor, "_local_tensor"):
            return plain(tensor._local_tensor)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            return plain(tensor.elem) if tensor.completed else None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensor = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)
    return tensor if is_plain(tensor) else None


def raw_of(tensor: Any) -> Raw | None:
    """Return a plain tensor's bytes on the host, waiting for its device. None if unreadable."""
    if tensor.numel() > _MOST_ELEMENTS or not has_memory(tensor):
        return None
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        if not tensor.is_cpu and registry.capturing():
            return None
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    memory = byte_array(tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return Raw(dtype_name(tensor.dtype), tuple(tensor.shape), memory, borrowed=True)


def storage_digest(tensor: Any, dtype: Any) -> int | None:
    """Digest all of a tensor's storage, if that is PyTorch's own memory on the host."""
    storage = tensor.untyped_storage()
    if not (tensor.is_cpu and storage.resizable()):
        return None
    memory = byte_array(storage.nbytes()).from_address(storage.data_ptr())
    return digest_of_bytes(dtype_name(dtype), memory)


@functools.lru_cache(maxsize=1024)
def byte_array(count: int) -> Any:
    """Return a ctypes type for `count` bytes. Its `owner` keeps their memory alive."""
    return type("Bytes", (ctypes.c_char * count,), {"__slots__": ("owner",)})


@functools.cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def view_digest(base: Layout, view: Layout) -> int:
    """Digest which of the base's elements a view takes, and in which order.

    It is 0 for all of them in order. As far as can be, it is the same in any layout of the base.
    """
    axes = [(size, stride) for size, stride in zip(view[1], view[2], strict=True) if size != 1]
    start = _index(base, view[0])
    steps = [(size, _index(base, view[0] + stride) - start) for size, stride in axes]
    ends = [_index(base, view[0] + (size - 1) * stride) - start for size, stride in axes]
    if any(end != (size - 1) * step for end, (size, step) in zip(ends, steps, strict=True)):
        return zlib.crc32(repr((base[2], view[0] - base[0], _merged(axes))).encode()) | 1
    whole = torch.Size(base[1]).numel()
    if start == 0 and (merged := _merged(steps)) == ([(whole, 1)] if whole > 1 else []):
        return 0
    return zlib.crc32(repr((start, merged if start == 0 else _merged(steps))).encode()) | 1


def _index(base: Layout, address: int) -> int:
    """Return the logical position, in the base, of the element at an offset in the storage."""
    offset, shape, strides = base
    rest, index = address - offset, 0
    for axis in sorted(range(len(shape)), key=strides.__getitem__, reverse=True):
        if shape[axis] > 1 and strides[axis]:
            count, rest = divmod(rest, strides[axis])
            index += count * torch.Size(shape[axis + 1 :]).numel()
    return index


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the axes that a reshape could join, so that no reshape changes the result."""
    found: list[tuple[int, int]] = []
    for size, stride in axes:
        if found and found[-1][1] == size * stride:
            found[-1] = found[-1][0] * size, stride
        else:
            found.append((size, stride))
    return found
