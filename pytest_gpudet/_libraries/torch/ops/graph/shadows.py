"""Keep the exact contents of a storage in float64, in the same layout, so that views need no work.

Memory that no op has rounded has no shadow: its real elements are its exact ones. Integers and
booleans have one only while rounding has made the real run choose otherwise.
"""

import copy
import functools
from typing import Any

import torch

from pytest_gpudet._libraries.torch.layouts import Layout

_WIDE = (torch.float64, torch.complex128)


@functools.cache
def is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


@functools.cache
def rounds(dtype: Any) -> bool:
    return is_float(dtype) and dtype not in _WIDE


@functools.cache
def widened(dtype: Any, to: Any = torch.float64) -> Any:
    if dtype.is_complex:
        return to.to_complex()
    return to if dtype.is_floating_point else dtype


def whole_storage(tensor: Any, dtype: Any) -> Any:
    """Return all of a tensor's storage as one flat tensor."""
    storage = tensor.untyped_storage()
    count = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage, 0, (count,), (1,))


def spans_storage(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def viewed_like(contents: Any, tensor: Any) -> Any:
    """View another storage, whose elements may be wider, as a tensor views its own."""
    if tensor.is_complex() != contents.is_complex():
        dtype = contents.dtype
        contents = whole_storage(
            contents, dtype.to_real() if dtype.is_complex else dtype.to_complex()
        )
    view = contents.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


class Shadow:
    """The exact contents of one storage."""

    __slots__ = ("contents", "dtype", "is_borrowed", "is_cured", "layout", "size")

    def __init__(self, contents: Any, dtype: Any, size: int, layout: Layout | None = None) -> None:
        """`dtype` is that of the storage's real numbers, and `size` is its length in bytes."""
        self.contents, self.dtype, self.size = contents, dtype, size
        self.layout = layout  # that of `contents`, if known. A tensor that has it needs no view
        self.is_borrowed = False
        self.is_cured = False  # see `Plan.widened`

    @classmethod
    def of(cls, tensor: Any, contents: Any) -> "Shadow":
        return cls(contents, tensor.dtype.to_real(), tensor.untyped_storage().nbytes())

    @classmethod
    def of_real(cls, tensor: Any) -> "Shadow":
        flat = whole_storage(tensor, tensor.dtype)
        return cls.of(tensor, flat.to(widened(tensor.dtype), copy=True))

    @classmethod
    def borrowed(cls, tensor: Any, contents: Any) -> "Shadow":
        """The contents are the other run's more precise input, and must not be written."""
        found = cls.of(tensor, contents)
        found.is_borrowed = True
        return found

    def copy(self) -> "Shadow":
        found = copy.copy(self)
        if not self.is_borrowed:
            found.contents = whole_storage(self.contents, self.contents.dtype).clone()
            found.layout = None
        return found

    def serves(self, tensor: Any) -> bool:
        """Whether it still applies: not if the memory is read as another dtype, or was resized."""
        is_alike = tensor.dtype is self.dtype or tensor.dtype.to_real() is self.dtype
        return is_alike and tensor.untyped_storage().nbytes() == self.size

    def view(self, tensor: Any) -> Any:
        view = viewed_like(self.contents, tensor)
        return view.to(widened(view.dtype)) if self.is_borrowed else view

    def in_layout(self, layout: Layout) -> Any:
        """Do what `view` does for a real tensor. The next op often reads the same view."""
        if layout != self.layout:
            offset, shape, strides = layout
            contents = self.contents
            if contents.is_complex():
                contents = whole_storage(contents, contents.dtype.to_real())
            self.contents, self.layout = contents.as_strided(shape, strides, offset), layout
        return self.contents.double() if self.is_borrowed else self.contents

    def make_writable(self) -> None:
        if self.is_borrowed:
            flat = whole_storage(self.contents, self.contents.dtype)
            self.contents, self.is_borrowed = flat.to(widened(flat.dtype), copy=True), False
            self.layout = None
