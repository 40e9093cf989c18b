"""Histograms, scans and order statistics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import has_dim


def has_weights(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> bool:
    return weights is not None and x.dim() == 1 and weights.shape == x.shape


def bincount(x: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    is_valid = x.numel() and minlength >= 0 and not x.is_floating_point() and x.dtype != torch.bool
    low, high = (each.item() for each in x.aminmax()) if is_valid else (-1, -1)
    if low < 0:
        return torch.bincount(x, None, minlength)  # which raises, or has nothing to count
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(max(high + 1, minlength)).scatter_add_(0, x.long(), weights)


def can_histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> bool:
    return bins > 0 and (x.is_floating_point() or (x.is_cuda and not x.is_complex()))


def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """Count in integers, whose sum has no order."""
    if low == high and x.numel():
        low, high = (each.item() for each in x.aminmax())
    if low == high:
        low, high = low - 1, high + 1
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    values = x.reshape(-1) if x.is_floating_point() else x.reshape(-1).long()
    if x.dtype == torch.float16 and (high - low) * bins > torch.finfo(x.dtype).max:
        values = values.float()  # the product below would overflow
    # The width is rounded as PyTorch rounds it. CUDA would multiply by a number's reciprocal.
    width = values.new_full((), high) - values.new_full((), low)
    rounding = None if x.is_floating_point() else "floor"
    places = (values - low).mul_(bins).div_(width, rounding_mode=rounding)
    places = places.nan_to_num_(bins // 2).clamp_(0, bins).int().clamp_(max=bins - 1)
    places.masked_fill_(values.clamp(low, high) != values, bins)  # a further bin, which is dropped
    return torch.bincount(places, None, bins + 1)[:bins].to(x.dtype)


def is_flat_scan(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    """Return True if one row holds every element, the only case in which CUDA's scan varies."""
    rounds = (dtype or x.dtype).is_floating_point or (dtype or x.dtype).is_complex
    return rounds and x.numel() > 2 and has_dim(x, dim) and x.shape[dim] == x.numel()


def scan(function: Callable[..., Tensor], x: Tensor, dim: int, **options: Any) -> Tensor:
    """Scan two copies of the row, since the kernel for several rows has a fixed order."""
    return function(x.reshape(1, -1).expand(2, -1), 1, **options)[0].view(x.shape).clone()


def can_take_median(x: Tensor, dim: int, keepdim: bool = False) -> bool:
    is_ordered = not x.is_complex() and x.dtype != torch.bool
    return bool(is_ordered and has_dim(x, dim) and (x.shape or [1])[dim])


def has_kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> bool:
    return can_take_median(x, dim) and 1 <= k <= (x.shape or [1])[dim]


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rows = _rows(x, dim)
    index = _index_or_nan(rows, _smallest(rows, k), k)
    return _result(x, dim, keepdim, rows, index)


def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rows = _rows(x, dim)
    k = (rows.shape[-1] + 1) // 2
    # Any NaN is among the largest, and is then the result.
    value = rows.topk(rows.shape[-1] - k + 1, sorted=False).values.amin(-1, keepdim=True)
    return _result(x, dim, keepdim, rows, _index_or_nan(rows, value, k))


def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.is_floating_point():
        return median(x, dim, keepdim)
    rows = _rows(x, dim)
    is_nan, length = rows.isnan(), rows.shape[-1]
    # Count every other NaN as smallest, which brings the median of each row to the middle. Only
    # the last bit of the count matters, so it may overflow.
    flags = is_nan.view(torch.uint8)
    counts = flags.cumsum(-1, dtype=torch.uint8)
    is_low = (counts if length % 2 else counts.bitwise_not_()).bitwise_and_(flags).view(torch.bool)
    middle = (length + 1) // 2
    value = _smallest(rows.masked_fill(is_low, -math.inf), middle)
    index = _index(rows, value, middle, is_low.bitwise_or_(rows < value))
    return _result(x, dim, keepdim, rows, index)


def _rows(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, -1).contiguous() if x.dim() else x.view(1)


def _smallest(rows: Tensor, k: int) -> Tensor:
    return rows.topk(k, largest=False, sorted=False).values.amax(-1, keepdim=True)


def _index(rows: Tensor, value: Tensor, k: int, is_smaller: Tensor) -> Tensor:
    """Return the index of the element that a stable sort puts kth, given its value."""
    rank_among_ties = k - is_smaller.sum(-1, keepdim=True, dtype=torch.int32)
    ties = rows.clone().eq_(value)  # which is vectorized, unlike a comparison that gives bools
    return torch.searchsorted(ties.cumsum(-1, dtype=torch.int32), rank_among_ties)


def _index_or_nan(rows: Tensor, value: Tensor, k: int) -> Tensor:
    """Where the value is NaN, return the index of the first NaN, as `argmax` does."""
    index = _index(rows, value, k, rows < value)
    return rows.argmax(-1, keepdim=True).where(value.isnan(), index)


def _result(
    x: Tensor, dim: int, keepdim: bool, rows: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    if shape and keepdim:
        shape[dim] = 1
    elif shape:
        del shape[dim]
    return rows.gather(-1, index).view(shape), index.view(shape)
