"""index_add and cumsum of tensors. Their gradients, of any order, are as repeatable as they are."""

from typing import Any

import torch

from gpuops import _sums
from gpuops.torch import _bridge
from gpuops.torch._bridge import FLOATS, not_compiled


@not_compiled
def index_add(x: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `x.index_add(0, index, values)`, computed as `gpuops.index_add` does."""
    _bridge.check("x", x := _bridge.widened(x), FLOATS)
    _bridge.check("index", index, (torch.int32, torch.int64))
    _bridge.check("values", values := _bridge.widened(values, x.dtype), (x.dtype,))
    return _IndexAdd.apply(x, index, values)


@not_compiled
def cumsum(x: torch.Tensor, axis: int | None = None, *, dim: int | None = None) -> torch.Tensor:
    """Return the same running sums as `gpuops.cumsum`. `dim` is PyTorch's name for `axis`."""
    _bridge.check("x", x := _bridge.widened(x), FLOATS)
    if axis is not None and dim is not None:
        raise TypeError("cumsum takes axis or dim, not both")
    return _Cumsum.apply(x, dim if axis is None else axis)


class _IndexAdd(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, index: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(index)
        with _bridge.bridge_for(x) as bridge:
            arrays = map(bridge.array, ("x", "index", "values"), (x, index, values))
            return bridge.tensor(_sums.index_add(*arrays))

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return dy, None, _Rows.apply(dy, *ctx.saved_tensors) if ctx.needs_input_grad[2] else None


class _Rows(torch.autograd.Function):  # type: ignore[misc]
    """`x[index]`, whose gradient in PyTorch would vary.

    An index that is out of range, which only a GPU lets through, gives a row of NaN.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        index = index.long()
        outside = (index < -len(x)) | (index >= len(x))
        rows = x[index.masked_fill(outside, 0)]
        return rows.masked_fill_(outside.view(len(index), *[1] * (x.ndim - 1)), torch.nan)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        [index] = ctx.saved_tensors
        return index_add(dy.new_zeros(ctx.shape), index, dy), None


class _Cumsum(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, axis: int | None) -> torch.Tensor:
        ctx.shape, ctx.axis = x.shape, axis
        with _bridge.bridge_for(x) as bridge:
            return bridge.tensor(_sums.cumsum(bridge.array("x", x), axis))

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        axis = int(ctx.axis or 0)
        return cumsum(dy.flip(axis), axis).flip(axis).reshape(ctx.shape), None
