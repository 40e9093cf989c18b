"""Device memory is host memory, with a record of who may touch it."""

import ctypes
from typing import NamedTuple

from .errors import Status, cuda_error

HOST = -1  # the owner of pinned memory, which every device may touch
CAPACITY = 4 * 2**30
_ALIGNMENT = 512

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


class Allocation(NamedTuple):
    start: int
    end: int
    owner: int


class Memory:
    def __init__(self) -> None:
        self._allocations: dict[int, Allocation] = {}

    def allocate(self, size: int, owner: int) -> int:
        if size > self.available(owner):
            raise cuda_error(Status.OUT_OF_MEMORY)
        # Always with a gap after it, so that an overrun never lands in a neighbour.
        start: int = _libc.aligned_alloc(_ALIGNMENT, (size // _ALIGNMENT + 1) * _ALIGNMENT)
        ctypes.memset(start, 0xFF, size)
        self._allocations[start] = Allocation(start, start + size, owner)
        return start

    def free(self, start: int) -> None:
        if self._allocations.pop(start, None):
            _libc.free(start)

    def available(self, owner: int) -> int:
        return CAPACITY - sum(each.end - each.start for each in self._all() if each.owner == owner)

    def find(self, address: int) -> Allocation | None:
        """None for pageable host memory."""
        return next((each for each in self._all() if each.start <= address < each.end), None)

    def check(self, address: int, size: int) -> Allocation | None:
        """As `find`, for a copy that must not overrun its allocation."""
        found = self.find(address)
        if found and address + size > found.end:
            raise cuda_error(Status.INVALID_VALUE, f"{size} bytes at {address:#x} overrun")
        return found

    def reachable_from(self, device: int) -> list[Allocation]:
        return sorted(each for each in self._all() if each.owner in (device, HOST))

    def _all(self) -> list[Allocation]:
        """A copy, since the garbage collector may free memory at any moment."""
        return list(self._allocations.values())
