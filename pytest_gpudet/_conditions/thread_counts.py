"""Track the thread counts that a suite sets itself, which the `threads` shake must respect."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import threadpoolctl

from pytest_gpudet._conditions.threads import native_pools
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.ownership import Owner


class ThreadCounts:
    """Watches the conftests and test modules from its creation, and then each shared fixture."""

    def __init__(self) -> None:
        self._fixed: dict[object, int] = {}
        self._collection = ExitStack()
        self._collection.enter_context(self.watching(None))

    def collected(self) -> None:
        self._collection.close()

    def fixed_for(self, scopes: Iterable[object]) -> int | None:
        """Return the thread count of the first scope that has one, or else the whole suite's."""
        return next((self._fixed[each] for each in (*scopes, None) if each in self._fixed), None)

    @contextmanager
    def watching(self, scope: object) -> Iterator[None]:
        """Watch the calls that set a pool's size too, since one may not change it."""
        chosen: dict[object, int] = {}
        pools = {each: each.num_threads for each in native_pools().lib_controllers}

        def watch(library: Library) -> Undo | None:
            if (before := library.thread_count()) is None:
                return None

            def note() -> None:
                if (now := library.thread_count()) and (now != before or library in chosen):
                    chosen[library] = now

            def set_count(frame: FrameType, real: Callable[..., Any], *args: Any, **kw: Any) -> Any:
                if frame_owner(frame) is Owner.USER:
                    chosen[library] = 0
                return real(*args, **kw)

            return together(note, *(patch(*each, set_count) for each in library.thread_setters()))

        with ExitStack() as stack:
            stack.callback(_watch_threadpoolctl(chosen))
            stack.enter_context(registry.overlay("watch the threads of", watch))
            yield
        resized = (each.num_threads for each, size in pools.items() if each.num_threads != size)
        if count := next(filter(None, [*chosen.values(), *resized]), None):
            self._fixed[scope] = count


def _watch_threadpoolctl(chosen: dict[object, int]) -> Undo:
    def limit(
        frame: FrameType, real: Any, limiter: object, limits: Any = None, *a: Any, **k: Any
    ) -> None:
        real(limiter, limits, *a, **k)
        if isinstance(limits, int) and frame_owner(frame) is Owner.USER:
            chosen[limiter] = limits

    def restore(frame: FrameType, real: Any, limiter: object) -> None:
        real(limiter)
        chosen.pop(limiter, None)

    kind = threadpoolctl.threadpool_limits
    return together(patch(kind, "__init__", limit), patch(kind, "restore_original_limits", restore))
