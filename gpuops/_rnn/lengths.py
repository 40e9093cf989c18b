"""Sequence lengths: checking them, and putting sequences in a direction's order of time."""

import numpy as np

from gpuops import _checks
from gpuops._arrays import Array, device_of, name_of
from gpuops._backend import Backend


def checked(backend: Backend, lengths: Array, steps: int, batch: int, device: str) -> Array:
    """Return the caller's lengths as a new NumPy array of int64."""
    listed = isinstance(lengths, (list, tuple, range))
    shape = (len(lengths),) if listed else _array_shape(lengths, device)
    if shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), one for each sequence, got {shape}")
    if hasattr(lengths, "get"):
        if backend.is_capturing():
            raise RuntimeError("lengths must be on the host during a CUDA graph capture")
        lengths = lengths.get()
    given = lengths.tolist() if isinstance(lengths, np.ndarray) else lengths
    values = [_checks.integer("a length", each) for each in given]
    for value in values:
        if not 0 <= value <= steps:
            raise ValueError(
                f"a length must be from 0 to the {steps} steps of x, got {_checks.shown(value)}"
            )
    return np.array(values, np.int64)


def _array_shape(lengths: Array, device: str) -> tuple[int, ...]:
    try:
        found = device_of("lengths", lengths)
    except TypeError:
        kind = type(lengths).__name__
        raise TypeError(f"lengths must be a list or an array of integers, got {kind}") from None
    if found not in ("cpu", device):
        raise ValueError(f"lengths must be on the host or with x on {device}, got {found}")
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"lengths must have an integer dtype, got {lengths.dtype}")
    return tuple(lengths.shape)


def write_in_order(
    backend: Backend, target: Array, source: Array, lengths: Array | None, reverse: bool
) -> None:
    """Copy sequences, reversing each within its length if asked, with +0 past its end."""
    if not source.size:
        return
    if lengths is None:
        backend.assign(target, source[::-1] if reverse else source)
    else:
        backend.copy_sequences(target, source, lengths, reverse)


def in_order(backend: Backend, source: Array, lengths: Array | None, reverse: bool) -> Array:
    """Return what `write_in_order` would write, C-contiguous. It may be `source` itself."""
    if lengths is None and not reverse:
        return backend.plain(source)
    target = backend.empty(source.shape, name_of(source.dtype))
    write_in_order(backend, target, source, lengths, reverse)
    return target
