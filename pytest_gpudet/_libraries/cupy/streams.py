"""The kernels that run beside a test's: one that delays a stream, and one that loads a GPU."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import cupy

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.cuda.stalls import DEFAULT_HANDLES, Stalls, cycles
from pytest_gpudet._patching.attributes import Undo, replace
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.extension_types import patch_method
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
_MOST_STREAMS = 4  # the latest, which are stalled again after a wait for the device
_WORDS = 2**22
_THREADS = 256  # on each multiprocessor, which leaves the test's blocks room beside them
_BUSY_NANOSECONDS = 2_000_000


@functools.cache
def _kernel(name: str) -> Any:
    return cupy.RawKernel(_SOURCE, name)


def stall(stalls: Stalls, *, at_once: bool) -> Undo:
    """Delay streams at allocations, stream changes and waits, since launches cannot be hooked."""
    cuda, ends = cupy.cuda, dict[int, Any]()
    made: deque[weakref.ref[Any]] = deque(maxlen=_MOST_STREAMS)

    def spin(stream: Any, count: int) -> Callable[[], bool]:
        _kernel("gpudet_spin")((1,), (1,), (cupy.int64(count),), stream=stream)
        ends[stream.ptr] = end = stream.record(cuda.Event(disable_timing=True))
        return lambda: bool(end.done)

    def consider(*others: Any, **details: object) -> None:
        """Offer the current stream, and the others on the current device, to be stalled."""
        gpu = cuda.runtime.getDevice()
        here = [each for each in others if each is not None and each.device_id == gpu]
        for stream in {each.ptr: each for each in (cuda.get_current_stream(), *here)}.values():
            stalls.before_work(gpu, stream.ptr, functools.partial(spin, stream))

    def after(frame: object, real: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        consider()
        return result

    def pinning(frame: object, real: Any, *args: Any, **kwargs: Any) -> Any:
        stalls.note_overlap()
        return after(frame, real, *args, **kwargs)

    def making(frame: FrameType, real: Any, stream: Any, *args: Any, **kwargs: Any) -> None:
        """Track a new stream, which may only ever be passed as `stream=`."""
        real(stream, *args, **kwargs)
        if frame_owner(frame) is not Owner.RUNNER and stream.ptr not in DEFAULT_HANDLES:
            made.append(weakref.ref(stream))
            consider(stream)

    def waiting(frame: FrameType, real: Any, *args: Any, **kwargs: Any) -> None:
        """Stall again after a wait, since the work that follows may not allocate."""
        real(*args, **kwargs)
        if frame_owner(frame) is not Owner.RUNNER:
            if args and isinstance(args[0], cuda.Stream | cuda.ExternalStream):
                consider(args[0])
            else:
                consider(*(each() for each in made.copy()))

    def outlast(frame: FrameType, handle: int) -> None:
        """Wait out our stall, so that a stream with no other work looks idle to the test."""
        for other, end in list(ends.items()) if frame_owner(frame) is not Owner.RUNNER else ():
            if other == handle or handle in DEFAULT_HANDLES:  # which waits for the others too
                end.synchronize()

    def is_done(real: Any, stream: Any) -> bool:
        outlast(sys._getframe(1), stream.ptr)
        return bool(real.__get__(stream))

    def querying(frame: FrameType, real: Any, stream: int) -> Any:
        outlast(frame, stream)
        return real(stream)

    def finish() -> None:
        """Wait for all stalls, so that none delays the next run."""
        with suppress(cuda.runtime.CUDARuntimeError):  # the test caused it, and has seen it
            while ends and not registry.capturing():
                ends.popitem()[1].synchronize()

    with ExitStack() as stack:
        for kind in (cuda.Stream, cuda.ExternalStream):
            for name in ("__enter__", "__exit__", "use"):
                stack.callback(patch(kind, name, after))
            stack.callback(replace(kind, "done", property(functools.partial(is_done, kind.done))))
        for kind in (cuda.Stream, cuda.ExternalStream, cuda.Event):
            stack.callback(patch(kind, "synchronize", waiting))
        stack.callback(patch_method(cuda.Device, "synchronize", waiting))
        stack.callback(patch(cuda.runtime, "deviceSynchronize", waiting))
        stack.callback(patch(cuda.runtime, "streamQuery", querying))
        stack.callback(patch(cuda.Stream, "__init__", making))
        stack.callback(patch(cuda, "alloc_pinned_memory", pinning))
        hook = cuda.MemoryHook()
        hook.malloc_postprocess = consider
        hooks = cuda.memory_hook.get_memory_hooks()
        hooks[name := f"gpudet-{id(stalls)}"] = hook
        stack.callback(hooks.pop, name, None)
        stack.callback(finish)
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
