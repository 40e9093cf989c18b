"""The backward pass of `grid_sample`, in two and three dimensions.

Each sample reads a few pixels along each axis, its taps. Tensors here have the shape (axes, taps,
samples), with the axes in the grid's order (x, y, z) and the samples of the whole batch in a row.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuops.torch._enforce.tensors import constants, finished, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: [0, 1], _NEAREST: [0], _CUBIC: [-1, 0, 1, 2]}
# The cubic taps' weights, as polynomials in the distance from the pixel before: a row per power.
_POLYNOMIALS = [
    [0, 1, 0, 0],
    [-0.75, 0, 0.75, 0],
    [1.5, -2.25, 1.5, -0.75],
    [-0.75, 1.25, -1.25, 0.75],
]
# Terms that are always processed at once. On a GPU, each part costs a sort and many launches.
_TERMS, _TERMS_ON_GPU = 2**18, 2**25


class _Sampler(NamedTuple):
    """The options of a call, and the constants that follow from the size of its images."""

    mode: int
    padding: int
    strides: list[int]  # of an image with its frame, in the grid's order
    one: Tensor  # since a Python number would be converted on each use
    scale: Tensor  # pixels for each unit of the grid
    edge: Tensor  # the position of -1 in the grid, about which reflection mirrors
    period: Tensor  # of reflection
    size: Tensor
    last: Tensor  # the last pixel
    taps: Tensor
    offsets: Tensor  # from the pixel before a sample to each combination of taps
    polynomials: Tensor


def _arrays(sizes: tuple[int, ...], mode: int, corners: bool, dtype: Any) -> list[Any]:
    size = np.reshape(sizes[::-1], (-1, 1, 1))
    span, edge = (size - 1, 0.0) if corners else (size, -0.5)
    floats = 1, span / 2, edge, 2 * np.maximum(span, 1), size, size - 1, np.vstack(_TAPS[mode])
    offsets = np.zeros((1, 1), np.int64)
    for stride in _framed_strides(sizes)[:-1]:
        offsets = np.vstack([offsets + tap * stride for tap in _TAPS[mode]])
    polynomials = np.array(_POLYNOMIALS, dtype)[..., None]
    return [*(np.array(each, dtype) for each in floats), offsets, polynomials]


def _framed_strides(sizes: Any) -> list[int]:
    """Return the strides of images with two spare pixels along each axis, the batch's last."""
    strides = [1]
    for size in reversed(sizes):
        strides.append(strides[-1] * (size + 2))
    return strides


def cudnn_grid_sample(x: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    return grid_sample(grad, x, grid, _LINEAR, _ZEROS, True, [True, True])


def grid_sample(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, needs: list[bool]
) -> tuple[Tensor | None, Tensor]:
    if not grad.numel():
        return x.new_zeros(x.shape) if needs[0] else None, grid.new_zeros(grid.shape)
    batch, channels, *sizes = x.shape
    points = _by_axis(widened(grid))
    grads = widened(grad).transpose(0, 1).contiguous().view(channels, 1, -1)
    samples, dtype = points.shape[2], np.float32 if points.dtype == torch.float32 else np.float64
    arrays = constants(_arrays, x.device, tuple(sizes), mode, corners, dtype)
    *strides, pixels = _framed_strides(sizes)
    sampler = _Sampler(mode, padding, strides, *arrays)

    # Each image gets a frame of zeros, which takes the taps that fall outside it. The frame is two
    # pixels wide, and neighboring rows, planes and images share it.
    start = 2 * sum(strides)
    end = start + batch * pixels
    layout = x.shape, [pixels, end, *reversed(strides)], start
    origins = torch.arange(start, end, pixels, device=x.device).repeat_interleave(samples // batch)
    x_grad = grads.new_zeros(channels, end) if needs[0] else None
    grid_grad = grads.new_zeros(grid.shape)
    values = None
    if needs[1] and mode != _NEAREST:
        values = grads.new_zeros(channels, end)
        values.as_strided(*layout).copy_(x)

    # In parts, so that the terms of all the taps take less memory than `grad` does.
    taps = len(_TAPS[mode]) ** len(sizes)
    terms = _TERMS_ON_GPU if x.is_cuda else _TERMS
    step = max(terms // (taps * channels), samples // (4 * taps), 1)
    parts: Any = [(points, _by_axis(grid_grad), grads, origins)]
    if step < samples:
        parts = zip(*(each.split(step, -1) for each in parts[0]), strict=True)
    for part in parts:
        _backward(sampler, x_grad, values, *part)

    if x_grad is not None:
        inside = x_grad.as_strided(*layout)
        x_grad = inside.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
    return x_grad, finished(grid_grad, grid.dtype)


def _by_axis(grid: Tensor) -> Tensor:
    return grid.reshape(-1, 1, grid.shape[-1]).transpose(0, 2)


def _backward(
    sampler: _Sampler,
    x_grad: Tensor | None,
    values: Tensor | None,
    points: Tensor,
    points_grad: Tensor,
    grads: Tensor,
    origins: Tensor,
) -> None:
    """Add some samples' terms to `x_grad`. Given the `values`, also fill `points_grad`."""
    channels, _, count = grads.shape
    positions, rates = _positions(sampler, points)
    if sampler.mode == _NEAREST:
        if x_grad is not None:
            nearest = _pixels(sampler, positions.round_(), origins)
            x_grad.index_add_(1, nearest.view(-1), grads.squeeze(1))
        return

    before = positions.floor()
    distances = positions.sub_(before)
    if sampler.mode == _LINEAR:
        indices = (_pixels(sampler, before, origins) + sampler.offsets).view(-1)
        weights = torch.cat((sampler.one - distances, distances), 1)
    else:
        indices = _cubic_indices(sampler, before, origins)
        weights, slopes = _cubic_weights(sampler, distances)

    if x_grad is not None:
        products, *others = weights.unbind()
        for along in others:
            products = (along.unsqueeze(1) * products).view(-1, count)
        x_grad.index_add_(1, indices, (grads * products).view(channels, -1))
    if values is not None:
        dots = values.index_select(1, indices).view(channels, -1, count).mul_(grads).sum(0)
        dots = dots.view(*[len(_TAPS[sampler.mode])] * len(sampler.strides), 1, count)
        if sampler.mode == _LINEAR:
            derivatives = _linear_derivatives(dots, distances)
        else:
            derivatives = _cubic_derivatives(dots, weights, slopes)
        torch.mul(torch.stack(derivatives), rates, out=points_grad)


def _positions(sampler: _Sampler, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the samples lie among the pixels, and the derivative of that."""
    rates = sampler.scale
    positions = torch.addcmul(sampler.edge, points.contiguous() + sampler.one, rates)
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


def _pixels(sampler: _Sampler, places: Tensor, origins: Tensor) -> Tensor:
    """Return each place's index. For one far outside, this pixel and the next are in the frame."""
    places = places.nan_to_num_(-2).clamp_min_(-2).clamp_max_(sampler.size).long()
    indices = origins
    for along, stride in zip(places.unbind(), sampler.strides, strict=True):
        indices = indices.add(along, alpha=stride)
    return indices


def _linear_derivatives(dots: Tensor, distances: Tensor) -> list[Tensor]:
    """Subtract each axis's two taps for its own derivative, and interpolate them for the others."""
    derivatives: list[Tensor] = []
    for along in distances.unbind():
        low, high = dots.unbind(-3)
        derivatives = [torch.lerp(*each.unbind(-3), along) for each in derivatives] + [high - low]
        if low.dim() > 2:
            dots = low.lerp(high, along)
    return derivatives


def _cubic_indices(sampler: _Sampler, before: Tensor, origins: Tensor) -> Tensor:
    """Return the index of each combination of taps. Each tap is padded on its own."""
    places = before + sampler.taps
    if sampler.padding == _REFLECTION:
        places = _from_mirror(sampler, places).abs_().add_(sampler.edge)
    low, high = (-1, sampler.size) if sampler.padding == _ZEROS else (0, sampler.last)
    columns, rows = places.nan_to_num_(low).clamp_min_(low).clamp_max_(high).long().unbind()
    return (origins.add(rows, alpha=sampler.strides[1]).unsqueeze(1) + columns).view(-1)


def _cubic_weights(sampler: _Sampler, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of each axis's taps and their derivatives, by Horner's rule."""
    *lower, slopes = sampler.polynomials.unbind()
    weights = torch.addcmul(lower.pop(), slopes, distances)
    while lower:
        slopes = torch.addcmul(weights, slopes, distances)
        weights = torch.addcmul(lower.pop(), weights, distances)
    return weights, slopes


def _cubic_derivatives(dots: Tensor, weights: Tensor, slopes: Tensor) -> list[Tensor]:
    """Sum the taps with one axis's slopes and the other's weights."""
    return [
        ((dots.squeeze(2) * across).sum(1) * down).sum(0, keepdim=True)
        for across, down in ((slopes[0], weights[1]), (weights[0], slopes[1]))
    ]
