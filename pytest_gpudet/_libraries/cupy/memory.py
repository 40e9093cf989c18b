"""Fill the device memory that CuPy hands out, whoever allocates it."""

import bisect
import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.adapter import Byte
from pytest_gpudet._patching.attributes import replace


class Fill:
    """Fills CuPy's new memory, from its creation until `stop`."""

    def __init__(self, cuda: Any, byte: Byte, streams: dict[int, Any]) -> None:
        """`streams` keeps a stream of our own for each GPU, from one run to the next."""
        self.gpus: set[int] = set()  # those on which it has filled memory
        self._cuda = cuda
        self._byte: Byte | None = byte
        self._streams = streams
        self._used = _Ranges()  # memory on which this run may have queued work
        self._allocator = _Filling(cuda.get_allocator(), self._fill)
        self._undo = ExitStack()
        self._wrap_allocator()
        self._watch_pools()
        self._wrap_pinned()

    def stop(self) -> None:
        self._byte = None  # the user may still call our allocator, or reinstall it
        self.gpus.clear()
        self._undo.close()

    def _wrap_allocator(self) -> None:
        try:
            self._cuda.set_allocator(self._allocator)
        except ValueError:  # within the user's `using_allocator`, which only another can override
            self._undo.enter_context(self._cuda.using_allocator(self._allocator))
        else:
            self._undo.callback(self._unwrap_allocator)

    def _unwrap_allocator(self) -> None:
        if self._cuda.get_allocator() is self._allocator:  # else the user's newer one stands
            self._cuda.set_allocator(self._allocator.wrapped)

    def _wrap_pinned(self) -> None:
        real = self._cuda.alloc_pinned_memory

        def allocate(size: int) -> Any:
            memory = real(size)
            if (byte := self._byte) is not None:
                ctypes.memset(memory.ptr, byte() if callable(byte) else byte, size)
            return memory

        self._undo.callback(replace(self._cuda, "alloc_pinned_memory", allocate))

    def _watch_pools(self) -> None:
        """A fixture or the test may yet replace our allocator, most likely with another pool's."""

        def allocated(*, mem_ptr: int, size: int, **details: object) -> None:
            if mem_ptr and self._cuda.get_allocator() is not self._allocator:
                self._fill(mem_ptr, size, True)

        def freed(*, mem_ptr: int, mem_size: int, **details: object) -> None:
            self._used.add(mem_ptr, mem_size)

        hook = self._cuda.MemoryHook()
        hook.malloc_postprocess, hook.free_postprocess = allocated, freed
        hooks = self._cuda.memory_hook.get_memory_hooks()  # this thread's
        hooks[name := f"gpudet-{id(self)}"] = hook
        self._undo.callback(hooks.pop, name, None)

    def _fill(self, address: int, size: int, ready: bool) -> None:
        """Fill a block, and finish before the user gets it, since they may use any stream.

        Waiting for the user's stream would hide races. So while that stream is busy, memory that
        queued work may still use, or that is not yet `ready`, is not filled.
        """
        if self._byte is None or not size:
            return
        try:
            if registry.capturing():
                return
            if (ready and not self._used.overlaps(address, size)) or self._stream_is_idle():
                runtime = self._cuda.runtime
                self.gpus.add(gpu := runtime.getDevice())
                if gpu not in self._streams:
                    self._streams[gpu] = self._cuda.Stream(non_blocking=True)
                byte = self._byte() if callable(self._byte) else self._byte
                runtime.memsetAsync(address, byte, size, self._streams[gpu].ptr)
                self._streams[gpu].synchronize()
        except Exception as error:
            self._byte = None
            if not problems.is_cuda_error(error):  # the test will hit that error by itself
                problems.note("fill CuPy's memory", error)
        finally:
            self._used.add(address, size)

    def _stream_is_idle(self) -> bool:
        return bool(self._cuda.get_current_stream().done)


class _Filling:
    """An allocator that imitates the one it wraps, since code finds the pool as its `__self__`."""

    def __init__(
        self, wrapped: Callable[[int], Any], fill: Callable[[int, int, bool], None]
    ) -> None:
        self.wrapped = wrapped
        self._fill = fill

    def __call__(self, size: int) -> Any:
        memory = self.wrapped(size)
        # The library's own pool and plain cudaMalloc give memory that any stream may use at once.
        ready = type(memory.mem).__name__ in ("PooledMemory", "Memory")
        self._fill(memory.ptr, size, ready)
        return memory

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.wrapped == other

    def __hash__(self) -> int:
        return hash(self.wrapped)


class _Ranges:
    """A set of addresses, kept as the sorted starts and ends of its runs."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, size: int) -> None:
        low = bisect.bisect_left(self._edges, start)
        high = bisect.bisect_right(self._edges, start + size)
        self._edges[low:high] = [start] * (low % 2 == 0) + [start + size] * (high % 2 == 0)

    def overlaps(self, start: int, size: int) -> bool:
        low = bisect.bisect_right(self._edges, start)
        return low % 2 == 1 or low != bisect.bisect_left(self._edges, start + size)
