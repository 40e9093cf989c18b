"""Compare two results element by element, where both are at hand."""

import math
from typing import Any

import numpy as np

from pytest_gpudet._libraries.sketches import largest
from pytest_gpudet._recording.outputs import mask_of
from pytest_gpudet._values.limits import MARGIN


def _finite(elements: Any, dtype: str) -> tuple[Any, Any]:
    """Returns the ordinary numbers in float64, and a code for each infinity and NaN."""
    with np.errstate(all="ignore"):
        numbers = elements.astype(np.float64)
    if (is_ordinary := np.abs(numbers) < largest(dtype)).all():
        return numbers, 0
    codes = np.where(is_ordinary, 0, np.nan_to_num(np.sign(numbers), nan=2))
    return np.where(is_ordinary, numbers, 0), codes


def comparable(one: Any, dtype: str, other: Any, other_dtype: str) -> tuple[Any, Any] | None:
    """Returns two arrays without the masks that they share. None if their infinities differ."""
    (x, codes), (y, other_codes) = _finite(one, dtype), _finite(other, other_dtype)
    if x.shape != y.shape or np.any(codes != other_codes):
        return None
    mask, other_mask = mask_of(x), mask_of(y)
    if mask is None or other_mask is None:
        return x, y
    # What is left of a mask is compared on the scale of the other elements.
    scale = np.abs(x[~mask]).max() / np.abs(x).max() / math.sqrt(mask.sum())
    return np.where(mask, x * scale, x), np.where(other_mask, y * scale, y)


def norm(elements: Any) -> float:
    return math.sqrt(float(np.einsum("i,i", elements, elements)))


def gap_and_norm(one: Any, dtype: str, other: Any, other_dtype: str) -> tuple[float, float]:
    """Returns the norm of two arrays' difference, and the larger of their own norms."""
    if (arrays := comparable(one, dtype, other, other_dtype)) is None:
        return math.inf, 1.0
    return norm(arrays[0] - arrays[1]), max(map(norm, arrays))


def differing_rows(x: Any, y: Any, count: int, limit: float) -> Any:
    """Returns a flag for each of so many rows, set if it is further off than a relative limit."""
    x, y = x.reshape(count, -1), y.reshape(count, -1)
    sizes = np.linalg.norm(x, axis=1)
    return np.linalg.norm(x - y, axis=1) > limit * np.maximum(sizes, np.median(sizes))


def outlier(
    x: Any, y: Any, shape: tuple[int, ...], limit: float, noise: float
) -> tuple[int, ...] | None:
    """Returns the index of a row or an element that is far further off than rounding explains.

    `limit` is relative, and `noise` is the absolute distance that any element may have.
    """
    if len(x) < 2:
        return None
    width = shape[-1] if len(shape) > 1 else 1
    gaps, sizes = (
        np.abs(x - y).reshape(-1, width),
        np.maximum(np.abs(x), np.abs(y)).reshape(-1, width),
    )
    # An element's rounding comes from the terms that made it, which its row and column show.
    of_rows, of_columns = (np.sqrt(np.square(sizes).mean(axis, keepdims=True)) for axis in (1, 0))
    usual = float(np.median(of_rows)) if width > 1 else float(of_columns[0, 0])
    row_gaps = np.sqrt(np.square(gaps).mean(1, keepdims=True))
    is_off = gaps > MARGIN**2 * (limit * np.maximum(np.maximum(sizes, of_rows), of_columns) + noise)
    if width >= MARGIN**2:
        is_off |= row_gaps > MARGIN * (limit * np.maximum(of_rows, usual) + noise)
    if not is_off.any() or len(x) != math.prod(shape):
        return (0,) * len(shape) if is_off.any() else None
    return tuple(map(int, np.unravel_index(np.argmax(gaps * is_off), shape)))
