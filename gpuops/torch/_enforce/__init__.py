"""Make PyTorch deterministic, including the ops that its deterministic mode refuses or misses."""

import threading
from contextlib import AbstractContextManager, ExitStack

from gpuops.torch._enforce import kernels, settings

_lock = threading.Lock()
_holders: set[object] = set()  # the calls of `enforce` that have not ended
_in_force = ExitStack()


def enforce() -> AbstractContextManager[None]:
    """Turn on PyTorch's strict deterministic mode, and replace the ops that it refuses or misses.

    A bare call lasts for the rest of the process, and a `with` block restores everything at its
    end. It applies to all threads. While it is active, attempts to weaken the mode or to turn on
    cuDNN's benchmarking have no effect. An op with no deterministic implementation raises
    `RuntimeError`.
    """
    enforcement = _Enforcement()
    enforcement.__enter__()
    return enforcement


class _Enforcement(AbstractContextManager[None]):
    def __enter__(self) -> None:
        with _lock:
            if not _holders:
                with ExitStack() as stack:
                    settings.hold(stack)
                    kernels.register(stack)
                    _in_force.push(stack.pop_all())
            _holders.add(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _holders.discard(self)
            if not _holders:
                _in_force.close()
