"""Our own kernels beside a test's: one that holds a stream back, and one that keeps a GPU busy."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.cuda.stalls import Stalls
from pytest_gpudet._libraries.torch.calls import gpus_of, tensors
from pytest_gpudet._libraries.torch.modes import SKIPS_FOR_GOOD, Mode, uncompiled
from pytest_gpudet._patching.wall_clock import real_time_ns

_WIDTH, _MOST_ROWS = 2**21, 1000  # so wide a sum takes no scratch memory from the test's pool
_BUSY_NANOSECONDS = 4_000_000


class Stalling(Mode):
    def __init__(self, stalls: Stalls) -> None:
        super().__init__()
        self._stalls = stalls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would run eagerly, and give other bits

    @classmethod
    def is_infra_mode(cls) -> bool:
        return SKIPS_FOR_GOOD  # those versions compile under no other kind of mode

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        for gpu in () if getattr(op, "is_view", False) else gpus_of(tensors(args), kwargs):
            is_copy = op is torch.ops.aten.copy_.default
            if kwargs.get("non_blocking") or (is_copy and any(args[2:])):
                self._stalls.note_overlap()
            stream = torch.cuda.current_stream(gpu)
            self._stalls.before_work(gpu, stream.cuda_stream, functools.partial(_spin, gpu))
        return op(*args, **kwargs)


def _spin(gpu: int, cycles: int) -> Callable[[], bool]:
    with torch.cuda.device(gpu):
        torch.cuda._sleep(cycles)
        end: Any = torch.cuda.current_stream().record_event()
    return lambda: bool(end.query())


@functools.cache
def _own_stream(gpu: int) -> Any:
    """`Stream()` hands out the same 32 in turn, so the test would come to share ours."""
    return torch.cuda.ExternalStream(driver.create_stream(gpu), gpu)


def busywork(gpu: int) -> Callable[[], object]:
    """A sum over many copies of one row, with as many as make it take a few milliseconds."""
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
