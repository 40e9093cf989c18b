"""A dispatch mode under which `torch.compile` and higher-order ops work, on every version."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.functions import patch

SKIPS_FOR_GOOD = not hasattr(TorchDispatchMode, "ignore_compile_internals")
"""Before 2.9, Dynamo skips a frame that it meets under a mode, and never looks at it again."""


class Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def start(self) -> Undo:
        with ExitStack() as stack:
            if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
                stack.callback(patch(torch._ops.HigherOrderOperator, "dispatch", self._with_rule))
            stack.enter_context(self)
            return stack.pop_all().close

    def _with_rule(self, frame: object, real: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An op such as `flex_attention` raises under a mode for which it has no rule."""
        __tracebackhide__ = True

        def rule(mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
            return mode.__torch_dispatch__(op, (), args, kwargs)

        op.python_key_table.setdefault(type(self), rule)
        return real(op, *args, **kwargs)


def uncompiled(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a mode's handler. Newer versions do that by themselves."""
    if hasattr(TorchDispatchMode, "_should_skip_dynamo"):
        return handler
    wrapped: Callable[..., Any] = torch._disable_dynamo(handler)
    return wrapped
