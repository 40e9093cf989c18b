"""Observe `torch.equal` and `torch.allclose`, which are built in and have no code to swap.

A wrapper would break code that recognizes them by identity, as `__torch_function__` does. So each
gets a kernel in PyTorch's dispatcher, at a key that every call passes and that they do not use.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.torch.values import as_tensor
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import nearest
from pytest_gpudet._patching.ownership import Owner

_Handler = Callable[[str, dict[str, object], FrameType], object]
_handlers: list[_Handler] = []


def watch(handler: _Handler) -> Undo:
    """Until undone, `handler` gets each call's name, its arguments, and the frame that made it."""
    library = None
    if not _handlers:
        library = torch.library.Library("aten", "IMPL")
        for name in ("allclose", "equal"):
            library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    _handlers.append(handler)
    return together(library and library._destroy, _handlers.pop)


@contextmanager
def unheard() -> Iterator[None]:
    """No handler gets the calls within the block, which are our own."""
    _handlers.append(lambda *_: None)
    try:
        yield
    finally:
        _handlers.pop()


def _kernel(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.aten, name).default
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    defaults = {"input": None} | {x.name: x.default_value for x in op._schema.arguments[1:]}

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not all(isinstance(each, torch.Tensor) for each in args[:2]):
            return op.redispatch(keys & later, *map(as_tensor, args[:2]), *args[2:], **kwargs)
        # The frames of dispatch modes, ours among them, may lie below the user's.
        if _handlers and (frame := nearest(sys._getframe().f_back, Owner.USER)) is not None:
            with problems.contained(f"take the operands of torch.{name}"):
                arguments = defaults | dict(zip(defaults, args, strict=False))
                _handlers[-1](f"torch.{name}", arguments, frame)
        return op.redispatch(keys & later, *args, **kwargs)

    return kernel
