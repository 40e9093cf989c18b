"""The backward pass of resizing and average pooling.

Along each axis, an output is a weighted sum of a window of inputs. PyTorch's kernels add each
output's gradient to its window with atomics. Here each input gathers from its outputs instead.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gpuops._arrays import Array
from gpuops.torch._enforce.tensors import constants, finished, memory_format, weighted_sums, widened

Taps: TypeAlias = tuple[Array, Array, Array]
"""For each term along one axis: the output, the input that it reads, and the weight."""


def adaptive_avg_pool2d(grad: Tensor, x: Tensor) -> Tensor:
    return _backward(grad, x.shape, _adaptive, [()] * 2, memory_format(x, 2))


def adaptive_avg_pool3d(grad: Tensor, x: Tensor) -> Tensor:
    return _backward(grad, x.shape, _adaptive, [()] * 3)


def avg_pool3d(
    grad: Tensor,
    x: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    sizes = (each * (3 // len(each)) for each in (kernel, stride or kernel, padding))
    divisors = [None] * 3 if divisor is None else [divisor, 1, 1]
    axes = list(zip(*sizes, [counts_padding] * 3, divisors, strict=True))
    return _backward(grad, x.shape, _average, axes)


def linear(grad: Tensor, sizes: list[int], shape: list[int], corners: bool, *scales: Any) -> Tensor:
    # An axis that keeps its size is copied, whatever its scale. CUDA does so only if all are.
    kept = [old == new for old, new in zip(shape[2:], sizes, strict=True)]
    if grad.is_cpu or all(kept):
        scales = tuple(None if is_kept else x for x, is_kept in zip(scales, kept, strict=False))
    layout = memory_format(grad, len(sizes))
    return _backward(grad, shape, _linear, _axes(sizes, scales, corners), layout)


def bicubic(
    grad: Tensor, sizes: list[int], shape: list[int], corners: bool, *scales: Any
) -> Tensor:
    scales = () if shape[2:] == sizes else scales
    return _backward(grad, shape, _cubic, _axes(sizes, scales, corners))


def antialiased(
    radius: int, grad: Tensor, sizes: list[int], shape: list[int], corners: bool, *scales: Any
) -> Tensor:
    layout = memory_format(grad, 2) if radius == 1 else torch.contiguous_format
    return _backward(grad, shape, _antialiased, _axes(sizes, scales, corners, radius), layout)


def _axes(sizes: list[int], scales: Sequence[Any], *shared: Hashable) -> list[tuple[Any, ...]]:
    """Return each axis's arguments. The dispatcher leaves out trailing scales that are None."""
    return [(scales[n] if n < len(scales) else None, *shared) for n in range(len(sizes))]


def _backward(
    grad: Tensor,
    shape: Sequence[int],
    taps: Callable[..., Taps],
    axes: Sequence[tuple[Any, ...]],
    layout: Any = torch.contiguous_format,
) -> Tensor:
    """Return the gradient of an input of this shape. `axes` has the arguments of `taps`."""
    if not grad.numel() or not math.prod(shape):
        return grad.new_zeros(shape)
    result = widened(grad)
    dtype = np.float32 if result.dtype == torch.float32 else np.float64
    for axis in range(-1, -len(axes) - 1, -1):
        # The last axis moves to the front, where whole rows can be added.
        old, new = shape[axis], grad.shape[axis]
        matrix = constants(_transposed, grad.device, taps, old, new, dtype, axes[axis])
        result = weighted_sums(result.reshape(-1, new).t().contiguous(), *matrix)
    result = result.view(math.prod(shape[-len(axes) :]), -1).t().contiguous()
    return finished(result.view(shape), grad.dtype, layout)


def _transposed(taps: Callable[..., Taps], old: int, new: int, dtype: Any, options: Any) -> Any:
    """Return a CSR matrix that has, for each input, the outputs that read it and their weights."""
    outputs, inputs, weights = map(np.ravel, np.broadcast_arrays(*taps(old, new, dtype, *options)))
    order = np.argsort(inputs, kind="stable")
    starts = np.searchsorted(inputs[order], np.arange(old + 1))
    return outputs[order].astype(np.int64), starts.astype(np.int64), weights[order].astype(dtype)


def _ranges(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the output and the input of each term, where each output reads a range of inputs."""
    lengths = np.maximum(ends - starts, 0)
    outputs = np.repeat(np.arange(len(starts)), lengths)
    return outputs, np.arange(len(outputs)) + (starts + lengths - lengths.cumsum())[outputs]


def _adaptive(old: int, new: int, dtype: Any) -> Taps:
    starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
    outputs, inputs = _ranges(starts, ends)
    return outputs, inputs, 1 / (ends - starts)[outputs]


def _average(
    old: int,
    new: int,
    dtype: Any,
    kernel: int,
    stride: int,
    padding: int,
    counts_padding: bool,
    divisor: int | None,
) -> Taps:
    starts = np.arange(new) * stride - padding
    ends = np.minimum(starts + kernel, old + padding)
    inside = np.maximum(starts, 0), np.minimum(ends, old)
    outputs, inputs = _ranges(*inside)
    counts = ends - starts if counts_padding else inside[1] - inside[0]
    return outputs, inputs, 1 / (divisor or counts[outputs])


def _step(old: int, new: int, dtype: Any, scale: float | None, corners: bool) -> Any:
    """Return the distance between two outputs, rounded as the forward pass rounds it."""
    if corners:
        return dtype(old - 1) / dtype(new - 1) if new > 1 else dtype(0)
    return dtype(1 / scale) if scale and scale > 0 else dtype(old) / dtype(new)


def _positions(old: int, new: int, dtype: Any, scale: float | None, corners: bool) -> Array:
    """Return where each output lies among the inputs, as a column."""
    step, outputs = float(_step(old, new, dtype, scale, corners)), np.arange(new)[:, None]
    return (step * outputs if corners else step * (outputs + 0.5) - 0.5).astype(dtype)


def _linear(old: int, new: int, dtype: Any, scale: float | None, corners: bool) -> Taps:
    positions = np.maximum(_positions(old, new, dtype, scale, corners), 0)
    inputs = np.floor(positions) + np.arange(2)
    return np.arange(new)[:, None], np.minimum(inputs, old - 1), 1 - abs(inputs - positions)


def _cubic(old: int, new: int, dtype: Any, scale: float | None, corners: bool) -> Taps:
    positions = _positions(old, new, dtype, scale, corners)
    inputs = np.floor(positions) + np.arange(-1, 3)
    weights = _cubic_filter(abs(inputs - positions), -0.75)
    return np.arange(new)[:, None], np.clip(inputs, 0, old - 1), weights


def _cubic_filter(x: Array, a: float) -> Array:
    """Return Keys's cubic convolution kernel at these distances."""
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.select([x < 1, x < 2], [near, far])


def _antialiased(
    old: int, new: int, dtype: Any, scale: float | None, corners: bool, radius: int
) -> Taps:
    step = float(_step(old, new, dtype, scale, corners))
    centers, stretch = (step * (np.arange(new) + 0.5)).astype(dtype), max(step, 1)
    starts, ends = ((centers + x * radius * stretch + 0.5).astype(np.int64) for x in (-1, 1))
    outputs, inputs = _ranges(np.maximum(starts, 0), np.minimum(ends, old))
    distances = abs(inputs - centers[outputs] + 0.5) / stretch
    weights = np.maximum(1 - distances, 0) if radius == 1 else _cubic_filter(distances, -0.5)
    totals = np.bincount(outputs, weights, new)
    return outputs, inputs, weights / np.where(totals, totals, 1)[outputs]
