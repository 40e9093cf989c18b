"""What the replacements share: precision, memory formats and constants."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_HALVES = torch.float16, torch.bfloat16
_in_graphs: dict[int, object] = {}  # a CUDA graph may read these constants at any later time


def widened(tensor: Tensor) -> Tensor:
    """Return half precision as float32, so that a sum is rounded only once."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def memory_format(tensor: Tensor, dims: int) -> Any:
    """Return the format of a batch with `dims` spatial dimensions, which PyTorch's kernels keep."""
    if tensor.dim() != dims + 2 or dims == 1:
        return torch.contiguous_format
    strides, least = tensor.stride(), 1
    for dim in 1, *range(dims + 1, 1, -1), 0:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return torch.contiguous_format
        least = strides[dim] * tensor.shape[dim]
    return torch.channels_last if dims == 2 else torch.channels_last_3d


def finished(result: Tensor, dtype: torch.dtype, layout: Any = torch.contiguous_format) -> Tensor:
    """Return a result in this dtype and memory format, with at most one copy."""
    if result.dtype != dtype:
        return result.to(dtype, memory_format=layout)
    return result.contiguous(memory_format=layout)


def has_dim(tensor: Tensor, dim: int) -> bool:
    dims = max(tensor.dim(), 1)
    return bool(-dims <= dim < dims)


def constants(make: Callable[..., Any], device: torch.device, *arguments: Hashable) -> Any:
    """Return the arrays of `make(*arguments)` as tensors on a device. Recent ones are kept."""
    tensors = _uploaded(make, device, arguments)
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            _in_graphs[id(tensors)] = tensors
        else:
            for each in tensors:
                each.record_stream(torch.cuda.current_stream(device))
    return tensors


@functools.lru_cache(maxsize=32)
def _uploaded(make: Callable[..., Any], device: torch.device, arguments: Any) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(each).to(device) for each in make(*arguments))


def weighted_sums(rows: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Multiply a CSR matrix by `rows`. Each element of the result adds its terms in their order."""
    return torch.embedding_bag(rows, indices, starts, False, 0, False, weights, True)[0]
