"""See each draw from PyTorch's default generators, in this thread and in those that it starts."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpudet._libraries.adapter import AroundDraw
from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.functions import patch


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    around: AroundDraw | None = None  # None in a thread that has outlived the guard

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports Dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if self.around is None or not draws or kwargs.get("generator") is not None:
            return op(*args, **kwargs)
        with self.around(sys._getframe(1)):
            return op(*args, **kwargs)


def guard_draws(around: AroundDraw) -> Undo:
    mode = _Mode()

    def start(frame: FrameType, real: Callable[..., None], thread: threading.Thread) -> None:
        def run(run: Callable[[], None] = thread.run) -> None:
            # Not with `with`, which also sets flags that all threads share.
            torch._C._push_on_torch_dispatch_stack(mode)
            try:
                run()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        thread.run = run  # type: ignore[method-assign]
        real(thread)

    guarding, starting = replace(mode, "around", around), patch(threading.Thread, "start", start)
    mode.__enter__()
    return together(lambda: mode.__exit__(None, None, None), starting, guarding)
