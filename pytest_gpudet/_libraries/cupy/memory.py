"""Fill the device memory that CuPy hands out, whoever allocates it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Fill:
    """In force from its creation until `stop`."""

    def __init__(self, cuda: Any, byte: int) -> None:
        self.gpus: set[int] = set()  # those on which it has filled memory
        self._cuda = cuda
        self._byte: int | None = byte
        self._allocator = _Filling(cuda.get_allocator(), self._fill)
        self._undo = ExitStack()
        self._wrap_allocator()
        self._watch_pools()

    def stop(self) -> None:
        self._byte = None  # the user may have kept our allocator, to call it or to put it back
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

    def _watch_pools(self) -> None:
        """A fixture or the test may yet replace our allocator, most likely with another pool's."""

        def allocated(*, mem_ptr: int, size: int, **details: object) -> None:
            if mem_ptr and self._cuda.get_allocator() is not self._allocator:
                self._fill(mem_ptr, size)

        hook = self._cuda.MemoryHook()
        hook.malloc_postprocess = allocated
        hooks = self._cuda.memory_hook.get_memory_hooks()  # this thread's
        hooks[name := f"gpudet-{id(self)}"] = hook
        self._undo.callback(hooks.pop, name, None)

    def _fill(self, address: int, size: int) -> None:
        if self._byte is None or not size:
            return
        runtime, stream = self._cuda.runtime, self._cuda.get_current_stream()
        if stream.is_capturing():
            return
        self.gpus.add(runtime.getDevice())
        # On an idle stream, the user may rightly write the memory from another one, so the fill
        # must end first. On a busy stream, a wait could hide a race.
        idle = stream.done
        runtime.memsetAsync(address, self._byte, size, stream.ptr)
        if idle:
            stream.synchronize()


class _Filling:
    """An allocator that passes for the one it wraps: code finds the pool as its `__self__`."""

    def __init__(self, wrapped: Callable[[int], Any], fill: Callable[[int, int], None]) -> None:
        self.wrapped = wrapped
        self._fill = fill

    def __call__(self, size: int) -> Any:
        memory = self.wrapped(size)
        self._fill(memory.ptr, size)
        return memory

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or self.wrapped == other

    def __hash__(self) -> int:
        return hash(self.wrapped)
