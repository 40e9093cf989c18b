"""Dropout, forward and backward."""

import math
from collections.abc import Callable, Sequence

from gpuops import _checks
from gpuops._arrays import Array, device_of, require
from gpuops._backend import Mask
from gpuops._dispatch import backend_for
from gpuops._generator import Generator, next_draw, resolve

_DTYPES = ("float16", "float32", "float64")


def dropout(
    x: Array,
    p: float = 0.5,
    *,
    training: bool = True,
    axes: int | Sequence[int] = (),
    generator: Generator | None = None,
) -> Array:
    """Zero each element of `x` with probability `p`, and scale the others by `1 / (1 - p)`.

    The mask is shared along `axes`. Only a training call with 0 < p < 1 draws from the generator.
    The result is always a new C-contiguous array.
    """
    return dropout_vjp(x, p, training=training, axes=axes, generator=generator)[0]


def dropout_vjp(
    x: Array,
    p: float = 0.5,
    *,
    training: bool = True,
    axes: int | Sequence[int] = (),
    generator: Generator | None = None,
) -> tuple[Array, Callable[[Array], Array]]:
    """Return `dropout(x, ...)` and `backward(dy)`, which recomputes the mask and draws nothing."""
    device = device_of("x", x)
    shape, dtype = x.shape, x.dtype.name
    if dtype not in _DTYPES:
        raise TypeError(f"x must have dtype float16, float32 or float64, got {dtype}")
    p = _checks.probability("p", p)
    training = _checks.flag("training", training)
    mask_shape = _mask_shape(shape, axes)
    generator = resolve(generator, device)
    backend = backend_for(device)

    mask = None
    if training and 0 < p < 1:
        mask = Mask(next_draw(generator), math.floor(p * 2**32), 1 / (1 - p), mask_shape)

    def apply(array: Array) -> Array:
        if mask is not None:
            return backend.apply_mask(array, mask)
        return backend.zeros_like(array) if training and p == 1 else backend.copy(array)

    def backward(dy: Array) -> Array:
        require("dy", dy, shape, dtype, device)
        return apply(dy)

    return apply(x), backward


def _mask_shape(shape: tuple[int, ...], axes: int | Sequence[int]) -> tuple[int, ...]:
    shared: set[int] = set()
    for given in axes if isinstance(axes, tuple | list | range) else (axes,):
        axis = _checks.integer("an axis in axes", given)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axes has axis {axis}, but x has {len(shape)} dimensions")
        if axis % len(shape) in shared:
            raise ValueError(f"axes names axis {axis % len(shape)} twice: {axes!r}")
        shared.add(axis % len(shape))
    return tuple(1 if axis in shared else size for axis, size in enumerate(shape))
