"""Before a run, fill the free blocks in PyTorch's allocators, which they will hand out next."""

import os
import sys
import threading
from types import FrameType
from typing import Any

import torch

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.torch.support import PINNED_FILL, Support
from pytest_gpudet._patching.callers import frame_owner, walk_stack
from pytest_gpudet._patching.ownership import Owner

_NO_POOL = (0, 0)  # the memory of any other belongs to a graph or to the user, used or not
_LARGEST_PINNED = 2**24
_MONITOR = os.path.join("tqdm", "_monitor.py")  # its thread outlives every progress bar
_CALLERS = ("run", "worker", "mapstar", "starmapstar")  # where threads and pools call their jobs


class Fill:
    def __init__(self, support: Support) -> None:
        self._support = support
        self._statistics: object = None  # of pinned memory, as we left them
        self._seeded = self._largest = 0  # bytes of it

    def __call__(self, byte: int) -> None:
        try:
            if registry.capturing():
                return
            if _another_thread_may_allocate():
                self._support.tell(
                    "gpudet does not fill PyTorch's GPU memory while another thread may be using "
                    "it, so a read of unwritten memory may pass."
                )
            else:
                self._fill(byte)
        except RuntimeError as error:
            if not problems.is_cuda_error(error):  # the test will hit that error by itself
                raise

    def _fill(self, byte: int) -> None:
        if torch.cuda.get_allocator_backend() == "native":
            _fill_free_blocks(byte)
        if self._support.has(PINNED_FILL):
            self._fill_pinned(byte)

    def _fill_pinned(self, byte: int) -> None:
        """Free the cached pinned blocks, which cannot be listed, and leave one of each size."""
        before = torch.cuda.host_memory_stats()
        if before == self._statistics or not _pinned_bytes(before):
            return
        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        freed = _pinned_bytes(before) - _pinned_bytes(torch.cuda.host_memory_stats())
        self._largest = min(max(self._largest, freed - self._seeded), _LARGEST_PINNED)
        sizes = [2**power for power in range(self._largest.bit_length())]
        for size in sizes:
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).fill_(byte)
        self._seeded, self._statistics = sum(sizes), torch.cuda.host_memory_stats()


def _pinned_bytes(statistics: dict[str, Any]) -> int:
    """Return the pinned bytes, used or not. The statistic's name depends on the version."""
    return max(int(statistics.get(f"{x}_bytes.current", 0)) for x in ("reserved", "allocated"))


def _fill_free_blocks(byte: int) -> None:
    """Fill the GPUs' free blocks through the driver, to keep the allocator's statistics."""
    free: dict[int, list[dict[str, Any]]] = {}
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) == _NO_POOL:
            blocks = (each for each in segment["blocks"] if each["state"] == "inactive")
            free.setdefault(segment["device"], []).extend(blocks)
    for gpu, of_gpu in free.items():
        with torch.cuda.device(gpu):
            torch.cuda.synchronize()  # queued work may still be using a free block
            for block in of_gpu:
                driver.fill(block["address"], byte, block["size"])
            torch.cuda.synchronize()


def _another_thread_may_allocate() -> bool:
    """Return True if a thread could allocate and write a block just before we fill it."""
    frames = sys._current_frames()
    return any(_may_allocate(frames[each]) for each in frames.keys() - {threading.get_ident()})


def _may_allocate(innermost: FrameType) -> bool:
    """False for a thread of pytest's or ours, and for one that waits in the standard library."""
    starter = None  # the outermost frame that is not the standard library's
    for frame, owner in walk_stack(innermost):
        if owner is Owner.USER:
            return True
        starter = frame if owner in (Owner.LIBRARY, Owner.RUNNER) else starter
    if starter is None:
        return innermost.f_code.co_name in _CALLERS  # the job is built in, as `torch.matmul` is
    is_monitor = starter.f_code.co_filename.endswith(_MONITOR)
    return frame_owner(starter) is Owner.LIBRARY and not is_monitor
