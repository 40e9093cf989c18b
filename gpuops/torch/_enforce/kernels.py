"""Register the replacements with PyTorch's dispatcher.

They sit below autograd, autocast, vmap and tensor subclasses, so all of those work as before, in
every thread. No other op passes through Python.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from gpuops.torch._enforce import table
from gpuops.torch._enforce.table import Replacement

_KEY = torch._C.DispatchKey
_DEVICES = _KEY.CPU, _KEY.CUDA
# Before PyTorch 2.9, an overridden kernel cannot be called, so the CPU's are not replaced.
_KEEPS_ORIGINALS = hasattr(torch.library, "get_kernel")
_SPARSE_KEYS = ["SparseCUDA", "SparseCsrCUDA", *["SparseCPU", "SparseCsrCPU"] * _KEEPS_ORIGINALS]

registered: dict[Any, "Kernel"] = {}
"""The kernels in force, by each overload's function in C. The `atomics` shake reads this."""


class Kernel:
    """A replacement, adapted to one overload: the functional, the in-place or the `out=` one."""

    def __init__(self, op: Any, replacement: Replacement) -> None:
        self.op, self.replacement = op, replacement
        arguments = op._schema.arguments
        self._outs = [each.name for each in arguments if each.is_out]
        self._is_in_place = op._schema.name.endswith("_")
        self._takes_dtype = any(each.name == "dtype" for each in arguments)

    def applies(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return False for a call that is left to PyTorch, as deterministic or as invalid."""
        return bool(self.replacement.applies(*args, **self._split(args, kwargs)[1]))

    def run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        outs, options = self._split(args, kwargs)
        function = self.replacement.function
        with torch._C._DisableAutocast():
            if (copy_format := self.replacement.copy_format) is not None:
                if self._is_in_place:
                    return function(*args, **options)
                args = args[0].clone(memory_format=copy_format), *args[1:]
            result = function(*args, **options)
            if not outs:
                return result
            if len(outs) == 1:
                return _write(outs[0], result)
            return tuple(map(_write, outs, result))

    def _split(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the tensors that the overload writes, and its other keyword arguments."""
        if not (self._outs or self._is_in_place):
            return [], kwargs
        options = dict(kwargs)
        outs = [args[0]] if self._is_in_place else [options.pop(name) for name in self._outs]
        if self._takes_dtype and options.get("dtype") is None:
            options["dtype"] = outs[0].dtype
        return outs, options


def _write(out: torch.Tensor, result: torch.Tensor | None) -> torch.Tensor:
    if result is None:
        return out
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"Expected out tensor to have dtype {result.dtype} and device {result.device}, "
            f"but got {out.dtype} and {out.device} instead"
        )
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def register(stack: ExitStack) -> None:
    """Replace the ops until `stack` closes."""
    library = torch.library.Library("aten", "IMPL")
    stack.callback(library._destroy)
    stack.callback(registered.clear)
    for kernel in _kernels(table.DENSE):
        # This key comes just before the device's, so the device's own kernel can still be called.
        library.impl(kernel.op, _dense(kernel), "BackendSelect", with_keyset=True)
        registered[kernel.op.op] = kernel
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for kernel in _kernels(table.SPARSE):
            # These take the place of the sparse kernels, so that dense products pay nothing.
            for key in _SPARSE_KEYS:
                if kernel.op.has_kernel_for_dispatch_key(getattr(_KEY, key)):
                    library.impl(kernel.op, _sparse(kernel, key), key, with_keyset=True)
            registered[kernel.op.op] = kernel
        for key, names in table.REFUSED.items():
            for name in names:
                library.impl(name, functools.partial(_refuse, name, "sparse CUDA tensors"), key)


@functools.cache
def _kernels(replacements: tuple[Replacement, ...]) -> list[Kernel]:
    return [
        Kernel(op, replacement)
        for replacement in replacements
        for name in replacement.ops.split()
        for op in _overloads_like(name)
    ]


def _overloads_like(name: str) -> Iterator[Any]:
    """Yield an overload such as "median.dim", and its in-place and `out=` forms."""

    def inputs(op: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in op._schema.arguments if not x.is_out]

    base, _, overload = name.partition(".")
    wanted = inputs(getattr(getattr(torch.ops.aten, base), overload or "default"))
    for packet in filter(None, (getattr(torch.ops.aten, x, None) for x in (base, f"{base}_"))):
        ops = (getattr(packet, each) for each in packet.overloads())
        yield from (op for op in ops if inputs(op) == wanted)


def _dense(kernel: Kernel) -> Callable[..., Any]:
    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(_KEY.BackendSelect)
        with torch._C.DisableTorchFunction():
            if keys.highestPriorityTypeId() in _DEVICES and kernel.applies(args, kwargs):
                return kernel.run(args, kwargs)
            return kernel.op.redispatch(keys, *args, **kwargs)

    return _not_compiled(call)


def _sparse(kernel: Kernel, key: str) -> Callable[..., Any]:
    original = torch.library.get_kernel(kernel.op, key) if _KEEPS_ORIGINALS else None

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if kernel.applies(args, kwargs):
                return kernel.run(args, kwargs)
            if original is None:
                _refuse(str(kernel.op), "these sparse CUDA tensors before PyTorch 2.9")
            return original.call_boxed(keys, *args, **kwargs)

    return _not_compiled(call)


def _refuse(name: str, what: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        f"{name} does not have a deterministic implementation for {what}, and "
        "gpuops.torch.enforce() has no replacement for it."
    )


def _not_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a kernel, which it would trace where compiled code runs an op eagerly."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):  # before PyTorch 2.7
        disabled: Callable[..., Any] = torch._disable_dynamo(function)
        return disabled
    # `torch.compiler.disable` would import Dynamo, which takes seconds.
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
