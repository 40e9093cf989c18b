"""What the PyTorch ops share: checks of their arguments, and tensors as arrays with no copy."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from gpuops._arrays import Array
from gpuops._backend import refuse_draw_in_capture
from gpuops._dispatch import backend_for

FLOATS = (torch.float32, torch.float64)  # what every op but dropout takes
_HALVES = (torch.float16, torch.bfloat16)

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Bridge(NamedTuple):
    """Converts between tensors and the arrays of one device. Both share their memory."""

    device: str
    unchecked_array: Callable[[torch.Tensor], Array]
    tensor: Callable[[Array], torch.Tensor]

    def array(self, name: str, tensor: torch.Tensor) -> Array:
        """Return the array of a tensor that has passed `check`."""
        if (found := device_of(tensor)) != self.device:
            raise ValueError(f"{name} must be on {self.device}, got a tensor on {found}")
        return self.unchecked_array(tensor.detach().resolve_neg())


@contextlib.contextmanager
def bridge_for(tensor: torch.Tensor) -> Iterator[Bridge]:
    """Prepare to compute on this tensor's device. The bridge works only inside the block."""
    device = device_of(tensor)
    if device == "cpu":
        # Not `numpy()`, after which the caller could never resize the tensor.
        yield Bridge(device, np.from_dlpack, torch.from_numpy)
        return
    backend = backend_for(device)  # first, since it explains a missing CuPy
    from gpuops.torch import _gpu

    with backend.using(device), _gpu.sharing(tensor.device):
        yield Bridge(device, _gpu.to_array, _gpu.to_tensor)


def device_of(tensor: torch.Tensor) -> str:
    return "cpu" if tensor.is_cpu else str(tensor.device)


def check(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raise unless `value` is a dense tensor on the CPU or a GPU, with one of these dtypes."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    # A subclass that intercepts PyTorch's ops, as DTensor does, may have no memory of its own.
    intercepts = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if value.layout != torch.strided or value.is_nested or intercepts:
        raise TypeError(f"{name} must be a plain dense tensor, not sparse, nested or a wrapper")
    if not (value.is_cpu or value.is_cuda):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {value.device}")
    if value.dtype not in dtypes:
        choices = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {choices}, got {value.dtype}")


def widened(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Under autocast, upcast a tensor that an earlier op produced in half precision."""
    is_half = isinstance(value, torch.Tensor) and value.dtype in _HALVES
    can_run = is_half and (value.is_cpu or value.is_cuda)
    return value.to(dtype) if can_run and torch.is_autocast_enabled(value.device.type) else value


def refuse_in_capture(tensor: torch.Tensor, what: str) -> None:
    """Raise if PyTorch is capturing a graph on this tensor's device, since `what` would draw."""
    with bridge_for(tensor) as bridge:
        refuse_draw_in_capture(backend_for(bridge.device), what)


def not_compiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep `torch.compile` out: it would turn our NumPy calls into ops that round differently."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # Only when needed, since `disable` imports the compiler, which takes a second or more.
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call
