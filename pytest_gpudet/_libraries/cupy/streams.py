"""Our own kernels beside a test's: one that holds a stream back, and one that keeps a GPU busy."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cupy

from pytest_gpudet._libraries.cuda.stalls import Stalls, cycles
from pytest_gpudet._patching.attributes import Undo, replace
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.ownership import Owner

_SOURCE = r"""
extern "C" __global__ void gpudet_spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}

extern "C" __global__ void gpudet_churn(volatile unsigned* words, unsigned mask, long long cycles) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  for (const long long start = clock64(); clock64() - start < cycles; i += gridDim.x * blockDim.x)
    words[i & mask] += 1;
}
"""
_WORDS = 2**22
_THREADS = 256  # on each multiprocessor, which leaves the test's blocks room beside them
_BUSY_NANOSECONDS = 2_000_000


@functools.cache
def _kernel(name: str) -> Any:
    return cupy.RawKernel(_SOURCE, name)


def stall(stalls: Stalls, *, at_once: bool) -> Undo:
    """CuPy's launches cannot be hooked. Most follow an allocation or a change of stream."""
    cuda, ends = cupy.cuda, dict[int, Any]()

    def spin(count: int) -> Callable[[], bool]:
        _kernel("gpudet_spin")((1,), (1,), (cupy.int64(count),))
        stream = cuda.get_current_stream()
        ends[stream.ptr] = end = stream.record(cuda.Event(disable_timing=True))
        return lambda: bool(end.done)

    def consider(**details: object) -> None:
        stalls.before_work(cuda.runtime.getDevice(), cuda.get_current_stream().ptr, spin)

    def after(frame: object, real: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        consider()
        return result

    def pinning(frame: object, real: Any, *args: Any, **kwargs: Any) -> Any:
        stalls.note_overlap()
        return after(frame, real, *args, **kwargs)

    def is_done(real: Any, stream: Any) -> bool:
        """A stream that holds nothing but our stall is idle, for all that the test can know."""
        if frame_owner(sys._getframe(1)) is not Owner.RUNNER and (end := ends.get(stream.ptr)):
            end.synchronize()
        return bool(real.__get__(stream))

    with ExitStack() as stack:
        for kind in (cuda.Stream, cuda.ExternalStream):
            for name in ("__enter__", "__exit__", "use"):
                stack.callback(patch(kind, name, after))
            stack.callback(replace(kind, "done", property(functools.partial(is_done, kind.done))))
        stack.callback(patch(cuda, "alloc_pinned_memory", pinning))
        hook = cuda.MemoryHook()
        hook.malloc_postprocess = consider
        hooks = cuda.memory_hook.get_memory_hooks()
        hooks[name := f"gpudet-{id(stalls)}"] = hook
        stack.callback(hooks.pop, name, None)
        stack.callback(ends.clear)
        if at_once:
            consider()
        return stack.pop_all().close


def busywork(gpu: int) -> Callable[[], object]:
    with cupy.cuda.Device(gpu) as device:
        stream, kernel = cupy.cuda.Stream(non_blocking=True), _kernel("gpudet_churn")
        memory = cupy.cuda.Memory(4 * _WORDS)  # not from the user's pool
        blocks = cupy.cuda.runtime.deviceGetAttribute(16, device.id)  # its multiprocessors
        kernel.compile()
    count = cupy.int64(cycles(gpu, _BUSY_NANOSECONDS))

    def work() -> None:
        arguments = cupy.uint64(memory.ptr), cupy.uint32(_WORDS - 1), count
        with cupy.cuda.Device(gpu):
            for _ in range(2):
                kernel((blocks,), (_THREADS,), arguments, stream=stream)
            stream.synchronize()

    return work
