"""The backward pass of padding: the gradient of each border is folded onto the interior."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import memory_format, widened


def reflection(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    def fold(border: Tensor, interior: Tensor, dim: int, is_first: bool) -> None:
        width = border.shape[dim]
        interior.narrow(dim, 1 if is_first else -1 - width, width).add_(border.flip(dim))

    return _backward(grad, x, padding, fold)


def replication(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    def fold(border: Tensor, interior: Tensor, dim: int, is_first: bool) -> None:
        interior.select(dim, 0 if is_first else -1).add_(border.sum(dim))

    return _backward(grad, x, padding, fold)


def _backward(
    grad: Tensor, x: Tensor, padding: list[int], fold: Callable[[Tensor, Tensor, int, bool], None]
) -> Tensor:
    # Negative padding crops, so its gradient is zeros. This also makes the copy that is written.
    result = torch.constant_pad_nd(widened(grad), [max(-each, 0) for each in padding])
    for axis in reversed(range(len(padding) // 2)):
        dim, widths = -1 - axis, [max(each, 0) for each in padding[2 * axis : 2 * axis + 2]]
        first, result, last = result.split_with_sizes([widths[0], x.shape[dim], widths[1]], dim)
        if widths[0]:
            fold(first, result, dim, True)
        if widths[1]:
            fold(last, result, dim, False)
    return result.to(x.dtype, memory_format=memory_format(x, len(padding) // 2), copy=True)
