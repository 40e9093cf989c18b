"""The backward pass of `grid_sample`, in two and three dimensions.

Each sample reads a few pixels along each axis, its taps. Tensors here have the shape (axes, taps,
samples), with the axes in the grid's order (x, y, z) and the samples of the whole batch in a row.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import constants, finished, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: [0, 1], _NEAREST: [0], _CUBIC: [-1, 0, 1, 2]}
# The taps' weights, as polynomials in the distance from the pixel before: a row for each power.
_POLYNOMIALS: dict[int, Any] = {
    _LINEAR: [[1, 0], [-1, 1]],
    _NEAREST: [[1]],
    _CUBIC: [
        [0, 1, 0, 0],
        [-0.75, 0, 0.75, 0],
        [1.5, -2.25, 1.5, -0.75],
        [-0.75, 1.25, -1.25, 0.75],
    ],
}
_TERMS = 2**18  # so many are always taken at once


class _Sampler(NamedTuple):
    """The options of a call, and the constants that follow from the size of its images."""

    mode: int
    padding: int
    scale: Tensor  # pixels for each unit of the grid
    edge: Tensor  # the position of -1 in the grid, about which reflection mirrors
    period: Tensor  # of reflection
    size: Tensor
    last: Tensor  # the last pixel
    taps: Tensor
    strides: Tensor  # of an image with its frame
    polynomials: Tensor


def _arrays(sizes: tuple[int, ...], mode: int, corners: bool, dtype: Any) -> list[Any]:
    size = np.reshape(sizes[::-1], (-1, 1, 1))
    span, edge = (size - 1, 0.0) if corners else (size, -0.5)
    floats = span / 2, edge, 2 * np.maximum(span, 1), size, size - 1, np.vstack(_TAPS[mode])
    strides = np.reshape(_framed_strides(sizes)[:0:-1], (-1, 1, 1)).astype(np.int64)
    polynomials = np.array(_POLYNOMIALS[mode], dtype)[..., None]
    return [*(np.array(each, dtype) for each in floats), strides, polynomials]


def _framed_strides(sizes: Any) -> list[int]:
    """Return the strides of images that each have a frame of one pixel, the batch's first."""
    return [math.prod(size + 2 for size in sizes[axis:]) for axis in range(len(sizes) + 1)]


def cudnn_grid_sample(x: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    return grid_sample(grad, x, grid, _LINEAR, _ZEROS, True, [True, True])


def grid_sample(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, needs: list[bool]
) -> tuple[Tensor | None, Tensor]:
    if not grad.numel():
        return x.new_zeros(x.shape) if needs[0] else None, grid.new_zeros(grid.shape)
    batch, channels, *sizes = x.shape
    points = widened(grid).reshape(-1, 1, len(sizes)).transpose(0, 2)
    grads = widened(grad).transpose(0, 1).contiguous().view(channels, 1, -1)
    samples, dtype = points.shape[2], np.float32 if points.dtype == torch.float32 else np.float64
    arrays = constants(_arrays, x.device, tuple(sizes), mode, corners, dtype)
    sampler = _Sampler(mode, padding, *arrays)

    # Each image gets a frame of zeros, which takes the taps that fall outside it.
    pixels, *strides = _framed_strides(sizes)
    layout = x.shape, [pixels, batch * pixels, *strides], sum(strides)
    origins = torch.arange(sum(strides), batch * pixels, pixels, device=x.device)
    origins = origins.view(-1, 1).expand(batch, samples // batch).reshape(-1)
    x_grad = grads.new_zeros(channels, batch * pixels) if needs[0] else None
    values = None
    if needs[1] and mode != _NEAREST:
        values = grads.new_zeros(channels, batch * pixels)
        values.as_strided(*layout).copy_(x)

    # In parts, so that the terms of all the taps take less memory than `grad` does.
    taps = len(_TAPS[mode]) ** len(sizes)
    step = max(_TERMS // (taps * channels), samples // (4 * taps), 1)
    parts: Any = [(points, grads, origins)]
    if step < samples:
        parts = zip(*(each.split(step, -1) for each in parts[0]), strict=True)
    grid_grads = [_backward(sampler, x_grad, values, *part) for part in parts]

    if x_grad is not None:
        inside = x_grad.as_strided(*layout)
        x_grad = inside.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
    if values is None:
        return x_grad, grid.new_zeros(grid.shape)
    return x_grad, finished(torch.cat(grid_grads).view(grid.shape), grid.dtype)


def _backward(
    sampler: _Sampler,
    x_grad: Tensor | None,
    values: Tensor | None,
    points: Tensor,
    grads: Tensor,
    origins: Tensor,
) -> Any:
    """Add some samples' terms to `x_grad`. Given the `values`, return the gradient of `points`."""
    channels, _, count = grads.shape
    positions, rates = _positions(sampler, points)
    before = positions.round() if sampler.mode == _NEAREST else positions.floor()
    indices = _indices(sampler, before, origins)
    if sampler.mode == _NEAREST:
        if x_grad is not None:
            x_grad.index_add_(1, indices, grads.squeeze(1))
        return None

    weights, slopes = _weights(sampler, positions.sub_(before))
    if x_grad is not None:
        products = weights[0]
        for along in weights[1:]:
            products = along.view(-1, *[1] * (products.dim() - 1), count) * products
        terms = grads * products.view(-1, count)
        x_grad.index_add_(1, indices, terms.view(channels, -1))
    if values is None:
        return None

    dots = values.index_select(1, indices).view(channels, -1, count).mul_(grads).sum(0)
    dots = dots.view(*[len(_TAPS[sampler.mode])] * len(weights), -1)
    # Sum over the taps of one axis after another: with its slopes for its own derivative, and
    # with its weights for the others.
    derivatives: list[Tensor] = []
    for along, slope in zip(weights, slopes, strict=True):
        derivatives = [_dot(each, along) for each in derivatives] + [_dot(dots, slope)]
        dots = _dot(dots, along) if len(derivatives) < len(weights) else dots
    return torch.stack(derivatives).mul_(rates.squeeze(1)).t()


def _dot(terms: Tensor, factors: Tensor) -> Tensor:
    return (terms * factors).sum(-2)


def _positions(sampler: _Sampler, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the samples lie among the pixels, and the derivative of that."""
    rates = sampler.scale
    positions = torch.addcmul(sampler.edge, points.contiguous() + 1, rates)
    if sampler.padding == _ZEROS or sampler.mode == _CUBIC:  # which pads each tap instead
        return positions, rates
    if sampler.padding == _REFLECTION:
        offsets = _from_mirror(sampler, positions)
        rates, positions = rates * offsets.sign(), offsets.abs_().add_(sampler.edge)
    positions = positions.nan_to_num_(0).relu_().minimum(sampler.last)
    # The derivative is 0 on a border and beyond it.
    return positions, (sampler.last - positions).mul_(positions).sign_().mul_(rates)


def _from_mirror(sampler: _Sampler, positions: Tensor) -> Tensor:
    """Return each position's signed distance from the nearest reflection of the first edge."""
    offsets = positions - sampler.edge
    return offsets.addcmul_((offsets / sampler.period).round_(), sampler.period, value=-1)


def _indices(sampler: _Sampler, before: Tensor, origins: Tensor) -> Tensor:
    """Return the index among the framed images of each combination of taps, for each sample."""
    places, low, high = before + sampler.taps, -1, sampler.size
    if sampler.padding != _ZEROS and sampler.mode == _CUBIC:
        low, high = 0, sampler.last
        if sampler.padding == _REFLECTION:
            places = _from_mirror(sampler, places).abs_().add_(sampler.edge)
    places = places.nan_to_num_(low).clamp_min_(low).clamp_max_(high).long()
    indices, count = origins, origins.shape[0]
    for along in places.mul_(sampler.strides).unbind():
        indices = along.view(-1, *[1] * (indices.dim() - 1), count) + indices
    return indices.view(-1)


def _weights(sampler: _Sampler, distances: Tensor) -> tuple[Any, Any]:
    """Return the weights of each axis's taps and their derivatives, by Horner's rule."""
    *lower, slopes = sampler.polynomials.unbind()
    weights = torch.addcmul(lower.pop(), slopes, distances)
    while lower:
        slopes = torch.addcmul(weights, slopes, distances)
        weights = torch.addcmul(lower.pop(), weights, distances)
    return weights.unbind(), slopes.unbind() if slopes.dim() == 3 else [slopes] * len(weights)
