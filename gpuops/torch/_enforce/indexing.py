"""Indexed sums, products and writes, built from ops that the deterministic mode supports."""

import math
from typing import Any

import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import finished, has_dim, memory_format, widened

_INDICES = torch.int32, torch.int64
_MAX = 2  # the mode of `embedding_bag`


def max_pool(dims: int, keeps_format: bool, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Add each output's gradient to its window's maximum. The indices are the last argument."""
    terms = widened(grad).flatten(-dims)
    result = terms.new_zeros(*x.shape[:-dims], math.prod(x.shape[-dims:]))
    result.scatter_add_(-1, rest[-1].flatten(-dims), terms)
    layout = memory_format(x, dims) if keeps_format else torch.contiguous_format
    return finished(result.view(x.shape), x.dtype, layout)


def max_unpool(x: Tensor, indices: Tensor, sizes: list[int], *window: object) -> Tensor:
    """Where an index repeats, its last value wins."""
    if indices.shape != x.shape or indices.dtype != torch.int64:
        raise RuntimeError(
            f"Expected shape of indices to be {list(x.shape)}, with dtype torch.int64, but got "
            f"{list(indices.shape)}, with {indices.dtype}"
        )
    dims, planes = len(sizes), x.shape[: -len(sizes)]
    result = x.new_zeros(*planes, math.prod(sizes))
    result.scatter_(-1, indices.flatten(-dims), x.flatten(-dims))
    return finished(result.view(*planes, *sizes), x.dtype, memory_format(x, 2))


def is_bag_of_maxima(*args: Any) -> bool:
    return bool(args[8] == _MAX and not args[9])  # the mode, and whether the gradient is sparse


def is_dense_bag_of_maxima(*args: Any) -> bool:
    return bool(args[7] == _MAX)


def embedding_bag(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    return dense_embedding_bag(grad, indices, *rest)


def dense_embedding_bag(
    grad: Tensor, indices: Tensor, bags: Tensor, sizes: Tensor, winners: Tensor, rows: int, *_: Any
) -> Tensor:
    terms = widened(grad)
    result = terms.new_zeros(rows, grad.shape[1])
    if rows:
        is_empty = sizes[: len(grad), None] == 0  # such a bag has no winner
        winners = winners[: len(grad)].long().masked_fill(is_empty, 0)
        result.scatter_add_(0, winners, terms.masked_fill(is_empty, 0))
    return finished(result, grad.dtype)


def put_(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Where an index repeats and values are not accumulated, its last value wins."""
    if index.dtype != torch.int64:
        raise RuntimeError(f"put_(): Expected a long tensor for index, but got {index.dtype}")
    if index.numel() != source.numel():
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, but got "
            f"{source.numel()} and {index.numel()}"
        )
    if x.is_contiguous():
        x.view(-1).index_put_((index.reshape(-1),), source.reshape(-1), accumulate)
        return x
    return x.copy_(put_(x.contiguous(), index, source, accumulate))


def can_index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> bool:
    if not (has_dim(x, dim) and index.dim() <= 1 and index.dtype in _INDICES):
        return False
    shape = list(x.shape or [1])
    shape[dim] = index.numel()
    fits = shape == list(source.shape or [1]) and source.dtype == x.dtype
    return fits and reduce in ("prod", "mean", "amax", "amin") and not x.is_complex()


def index_reduce_(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    rows, terms = (each.transpose(dim, 0) if each.dim() else each.view(1) for each in (x, source))
    index = index.reshape(-1, *[1] * (rows.dim() - 1)).long()
    if not terms.numel():
        return x
    if reduce in ("amax", "amin"):  # no order changes these
        rows.scatter_reduce_(0, index.expand(terms.shape), terms, reduce, include_self=include_self)
    elif reduce == "mean":
        _average(rows, index, widened(terms), include_self)
    else:
        _multiply(rows, index, terms, include_self)
    return x


def _sums(length: int, index: Tensor, terms: Tensor) -> Tensor:
    """Return the sum of the terms of each index from 0 to `length`."""
    zeros = terms.new_zeros(length, *terms.shape[1:])
    return zeros.scatter_add_(0, index.expand(terms.shape), terms)


def _average(rows: Tensor, index: Tensor, terms: Tensor, include_self: bool) -> None:
    sums, counts = (_sums(len(rows), index, each) for each in (terms, torch.ones_like(index)))
    if include_self:
        sums, counts = sums.add_(rows), counts.add_(1)
    rounding = None if rows.is_floating_point() else "floor"
    rows.copy_(sums.div_(counts.clamp(min=1), rounding_mode=rounding).where(counts > 0, rows))


def _multiply(rows: Tensor, index: Tensor, terms: Tensor, include_self: bool) -> None:
    if not include_self:
        rows.scatter_(0, index.expand(terms.shape), 1)
    rows.mul_(_products(rows.shape[0], index, widened(terms)))


def _products(length: int, index: Tensor, terms: Tensor) -> Tensor:
    """Return the product of the terms of each index, which is 1 where it has none."""
    if terms.dtype == torch.float32:
        # A sum of logarithms in float64 is precise enough, and needs no sort.
        sizes = _sums(length, index, terms.double().abs_().log_()).exp_()
        negatives = _sums(length, index, terms.signbit().view(torch.uint8))
        # The last bit of the count becomes a sign bit.
        return sizes.copysign_(negatives.view(torch.int8).bitwise_left_shift_(7))
    # Sort the terms, scan those of each index by doubling, and keep the last.
    counts = _sums(length, index, torch.ones_like(index))
    index, order = index.sort(dim=0, stable=True)
    terms = terms.index_select(0, order.view(-1))
    for step in (2**power for power in range((int(counts.max()) - 1).bit_length())):
        is_same = index[step:] == index[:-step]
        terms[step:] = (terms[step:] * terms[:-step]).where(is_same, terms[step:])
    return terms[counts.view(-1).cumsum(0) - 1].masked_fill_(counts == 0, 1)


def is_scatter_product(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> bool:
    if reduce not in ("prod", "multiply") or not has_dim(x, dim) or not index.numel():
        return False
    shapes = [list(each.shape or [1]) for each in (x, index, source)]
    if len(set(map(len, shapes))) > 1 or index.dtype not in _INDICES or source.dtype != x.dtype:
        return False
    shapes[0][dim] = shapes[1][dim]
    return all(used <= min(first, second) for first, used, second in zip(*shapes, strict=True))


def scatter_product_(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    target, index, source = (each if each.dim() else each.view(1) for each in (x, index, source))
    if index.dim() == 1:
        _multiply(target, index.long(), source[: index.shape[0]], include_self)
        return x
    dim, shape = dim % index.dim(), list(index.shape)
    source = source.as_strided(shape, source.stride())  # both may be larger than the index
    shape[dim] = target.shape[dim]
    target = target.as_strided(shape, target.stride())
    if not any(stride for n, stride in enumerate(index.stride()) if n != dim):
        # One index was expanded over whole slices, so there is far less to sort.
        index = index.as_strided([index.shape[dim]], [index.stride(dim)])
        index_reduce_(target, dim, index, source, "prod", include_self)
        return x
    places = torch.arange(target.numel(), device=x.device).view(target.shape).gather(dim, index)
    flat = index_reduce_(target.flatten(), 0, places, source.flatten(), "prod", include_self)
    target.copy_(flat.view(target.shape))  # unless `flat` is a view of it, when this does nothing
    return x
