"""Summarize a tensor where it lives, so that a GPU sends the host only a few kilobytes of it."""

import functools
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries import registry, sketches
from pytest_gpudet._libraries.ops import resolved
from pytest_gpudet._libraries.sketches import NO_ROWS, SAMPLES, WIDTH, Summary
from pytest_gpudet._libraries.torch import digests
from pytest_gpudet._libraries.torch.layouts import dtype_name, raw_of
from pytest_gpudet._libraries.torch.values import has_memory

_LARGEST_COPY = 2**16  # bytes. A smaller tensor is quicker to copy to the host


def is_readable(tensor: Any) -> bool:
    """Reading a GPU's tensor means waiting for it, which would break a graph capture."""
    return (tensor.is_cpu or not registry.capturing()) and has_memory(tensor)


def stays_on_device(tensor: Any) -> bool:
    return not (tensor.is_cpu or tensor.is_mps) and tensor.nbytes > _LARGEST_COPY


def digest_of(tensor: Any) -> int | None:
    if stays_on_device(tensor):
        return _digest_on_device(tensor) if is_readable(tensor) else None
    raw = raw_of(tensor)
    return raw and sketches.digest_of(raw)


def summary_of(tensor: Any, exact: Any, *, is_wide: bool, on_host: bool = False) -> Summary | None:
    """Summarize a tensor. `exact` is its exact value, or None if that is the real one."""
    if not on_host and stays_on_device(tensor):
        return _on_device(tensor, exact, is_wide) if is_readable(tensor) else None
    raw = raw_of(tensor)
    return sketches.summarize(raw, None if exact is None else to_numpy(exact), is_wide=is_wide)


def to_numpy(exact: Any) -> Any:
    """Return a flat float64 array, which may share the tensor's memory."""
    if not exact.is_complex() and exact.dtype != torch.float64:
        exact = exact.double()
    raw = raw_of(exact)
    return np.zeros(0) if raw is None else np.frombuffer(raw.data, np.float64)


def _digest_on_device(tensor: Any) -> int:
    return sketches.digest_from(dtype_name(tensor.dtype), _hex(digests.digest(tensor.flatten())))


def _hex(digest: object) -> str:
    return f"{int(str(resolved(digest)).rpartition(' ')[2]) % 2**64:016x}"


def _on_device(tensor: Any, exact: Any, is_wide: bool) -> Summary:
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    elements, largest = _flat(tensor), sketches.largest(dtype)
    real = wide = _sketch(elements, largest)
    error, rows = 0.0, NO_ROWS
    if exact is not None:
        step, real_elements, elements = len(elements) // SAMPLES | 1, elements, _flat(exact)
        samples = (to_numpy(each[::step]) for each in (real_elements, elements))
        with np.errstate(all="ignore"):
            error, wide = float(sketches.mean_error(*samples)), _sketch(elements, largest)
    if is_wide and sketches.significand_bits(dtype):
        weights = torch.from_numpy(sketches.row_weights(shape[-1])).to(tensor.device)
        rows = sketches.row_keys(to_numpy(elements.double().view(-1, shape[-1]) @ weights))
    return Summary(dtype, shape, _digest_on_device(tensor), real, wide, error, rows)


def _flat(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1)


def _sketch(elements: Any, largest: float) -> Any:
    """Give what `sketches.sketch` does on the host, from a block of float64 at a time."""
    weights = _weights(elements.device)
    sums = torch.zeros(3 + WIDTH, dtype=torch.float64, device=elements.device)
    block = len(weights) // 32 * WIDTH  # the weights repeat after a whole number of blocks
    for start in range(0, len(elements), block):
        numbers = elements[start : start + block].double()
        is_odd = ~(numbers.abs() < largest)
        positions = torch.arange(start, start + len(numbers), device=numbers.device)
        kinds = torch.where(numbers.isnan(), 5.0, numbers.sign() + 2)
        numbers = numbers.masked_fill(is_odd, 0)
        sums[0] += numbers @ numbers
        sums[1] += (is_odd * kinds * (1 + positions % sketches.ODD_PERIOD)).sum()
        sums[2] += numbers.sum()
        rows = torch.nn.functional.pad(numbers, (0, -len(numbers) % WIDTH)).view(-1, WIDTH)
        sums[3:] += weights[start // WIDTH % len(weights) :][: len(rows)] @ rows
    return sketches.from_folded(to_numpy(sums)[None])[0]


@functools.cache
def _weights(device: Any) -> Any:
    return torch.from_numpy(sketches.block_weights(np.dtype(np.float64)).ravel()).to(device)
