"""Dropout, forward and backward."""

import math
from collections.abc import Callable, Sequence

from gpuops import _checks
from gpuops._arrays import Array, device_of, float_dtype, require
from gpuops._backend import Mask, refuse_draw_in_capture
from gpuops._dispatch import backend_for
from gpuops._generator import Draw, Generator, draws_from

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
    shape, dtype = x.shape, float_dtype("x", x, _DTYPES)
    p = _checks.probability("p", p) * _checks.flag("training", training)
    masker = Masker(p, mask_shape(shape, axes), dtype, device, draws_from(generator, device))

    def backward(dy: Array) -> Array:
        require("dy", dy, shape, dtype, device)
        return masker(dy)

    return masker(x), backward


class Masker:
    """Applies one dropout mask to an array, and later to its gradients. The first call draws it."""

    def __init__(
        self, p: float, shape: tuple[int, ...], dtype: str, device: str, draw: Callable[[], Draw]
    ) -> None:
        self._p, self._shape, self._dtype, self._device, self._draw = p, shape, dtype, device, draw
        self._mask: Mask | None = None

    def __call__(self, x: Array) -> Array:
        p, backend = self._p, backend_for(self._device)
        with backend.using(self._device):
            if p == 0:
                return backend.copy(x)
            if p == 1:
                return backend.zeros(x.shape, self._dtype)
            if self._mask is None:
                refuse_draw_in_capture(backend, "dropout in training")
            y = backend.empty(x.shape, self._dtype)  # first, so that a failure draws nothing
            if self._mask is None:
                self._mask = Mask(self._draw(), math.floor(p * 2**32), 1 / (1 - p), self._shape)
            if y.size:
                backend.apply_mask(x, y, self._mask)
            return y


def mask_shape(shape: tuple[int, ...], axes: int | Sequence[int]) -> tuple[int, ...]:
    """Check `axes`, and return `shape` with 1 along each of them."""
    shared: set[int] = set()
    for given in axes if isinstance(axes, (tuple, list, range)) else (axes,):
        axis = _checks.integer("an axis in axes", given)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"axes has axis {_checks.shown(axis)}, but x has {len(shape)} dimensions"
            )
        if axis % len(shape) in shared:
            raise ValueError(f"axes names axis {axis % len(shape)} twice: {axes!r}")
        shared.add(axis % len(shape))
    if not shared:
        return shape
    return tuple(1 if axis in shared else size for axis, size in enumerate(shape))
