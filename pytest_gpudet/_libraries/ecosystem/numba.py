"""Numba's compiled functions, and the threads of `prange`."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._patching.attributes import Undo


class Numba(Library):
    needs = ("njit", "prange", "set_num_threads")

    def kernel_name(self, value: Any) -> str | None:
        is_compiled = type(value).__module__.startswith("numba") and hasattr(value, "py_func")
        return f"numba.jit({value.py_func.__name__})" if is_compiled else None

    def allow_identity(self, function: Callable[[Any, str], Any]) -> None:
        self.module.extending.overload(function)(lambda value, role: lambda value, role: value)

    def thread_count(self) -> int:
        return int(self.module.get_num_threads() if _has_threads() else self._most())

    def thread_setters(self) -> Iterable[tuple[object, str]]:
        return [(self.module, "set_num_threads")]

    def limit_threads(self, count: int) -> Undo | None:
        if not _has_threads():
            return None
        previous = self.module.get_num_threads()
        self.module.set_num_threads(min(count, self._most()))
        return lambda: self.module.set_num_threads(previous)

    def _most(self) -> Any:
        return self.module.config.NUMBA_NUM_THREADS


def _has_threads() -> bool:
    """Whether Numba has started its threads. Asking for their number would start them."""
    return bool(getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False))
