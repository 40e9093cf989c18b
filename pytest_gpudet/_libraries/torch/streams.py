"""Keep a GPU busy beside a test, on a stream of our own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._patching.wall_clock import real_time_ns

_WIDTH, _MOST_ROWS = 2**21, 1000  # so wide a sum takes no scratch memory from the test's pool
_BUSY_NANOSECONDS = 4_000_000


@functools.cache
def _own_stream(gpu: int) -> Any:
    """Create a stream outside PyTorch's pool of 32, so that the test cannot share it."""
    return torch.cuda.ExternalStream(driver.create_stream(gpu), gpu)


def busywork(gpu: int) -> Callable[[], object]:
    """Return a function that keeps the GPU busy for a few milliseconds."""
    stream, rows = _own_stream(gpu), 1
    with torch.cuda.stream(stream):
        row, total = torch.zeros(2, _WIDTH, dtype=torch.float32, device=f"cuda:{gpu}")

    def work() -> None:
        nonlocal rows
        started = real_time_ns()
        with torch.cuda.stream(stream):
            torch.sum(row.expand(rows, _WIDTH), 0, out=total)
        stream.synchronize()
        fitting = rows * _BUSY_NANOSECONDS // max(real_time_ns() - started, 1)
        rows = max(1, min(fitting, 8 * rows, _MOST_ROWS))

    return work
