"""The primitives that the ops are written against."""

from typing import NamedTuple, Protocol

from gpuops._arrays import Array
from gpuops._generator import Stream


class Mask(NamedTuple):
    """All that it takes to compute a dropout mask, as often as needed."""

    stream: Stream
    threshold: int  # an element is kept if its word is at least this
    scale: float
    shape: tuple[int, ...]  # the array's, with 1 along the axes that share the mask


class Backend(Protocol):
    """Each primitive returns a new C-contiguous array on its argument's device."""

    def copy(self, x: Array) -> Array: ...

    def zeros_like(self, x: Array) -> Array: ...

    def apply_mask(self, x: Array, mask: Mask) -> Array: ...


def backend_for(device: str) -> Backend:
    if device == "cpu":
        from gpuops import _numpy

        return _numpy
    from gpuops import _cuda

    return _cuda
