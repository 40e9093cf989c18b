"""Summarize a tensor where it lives, so that a GPU sends the host only a few kilobytes of it."""

import functools
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries import registry, sketches
from pytest_gpudet._libraries.digests import digest_of_bytes, digest_on_device
from pytest_gpudet._libraries.sketches import (
    FIRST_SUM,
    LENGTH,
    NO_ROWS,
    ODD,
    ODD_PERIOD,
    SAMPLES,
    TOTAL,
    WIDTH,
    Summary,
)
from pytest_gpudet._libraries.torch import digests
from pytest_gpudet._libraries.torch.layouts import dtype_name, raw_of
from pytest_gpudet._libraries.torch.values import has_memory

_LARGEST_COPY = 2**16  # bytes. A smaller tensor is quicker to copy to the host
_BLOCKS = 8  # in which the weights of a sketch's rows repeat. One is copied to float64 at a time


def is_readable(tensor: Any) -> bool:
    """Reading a GPU's tensor means waiting for it, which would break a graph capture."""
    return (tensor.is_cpu or not registry.capturing()) and has_memory(tensor)


def stays_on_device(tensor: Any) -> bool:
    return not (tensor.is_cpu or tensor.is_mps) and tensor.nbytes > _LARGEST_COPY


def digest_of(tensor: Any, *, on_host: bool = False) -> int | None:
    if not on_host and stays_on_device(tensor):
        return _digest(tensor, digests.folded(_flat(tensor))) if is_readable(tensor) else None
    raw = raw_of(tensor)
    return raw and digest_of_bytes(raw.dtype, raw.data)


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


def _digest(tensor: Any, words: Any) -> int:
    data = torch._C.TensorBase.numpy(words.cpu())  # `Tensor.numpy` is patched
    return digest_on_device(dtype_name(tensor.dtype), data, tensor.numel())


def _on_device(tensor: Any, exact: Any, is_wide: bool) -> Summary:
    """Queue all of the work before the first wait, and fetch its results in one copy."""
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    arrays = [_flat(each) for each in (tensor, exact) if each is not None]
    words, work = digests.folded(arrays[0]), [_sums(each) for each in arrays]
    step = arrays[0].numel() // SAMPLES | 1
    work.append([each[::step].double() for each in arrays] if exact is not None else [])
    has_rows = is_wide and sketches.significand_bits(dtype)
    work.append([_row_sums(arrays[-1].view(-1, shape[-1]))] if has_rows else [])
    *sums, samples, row_sums = _fetched(work)
    with np.errstate(all="ignore"):
        found = [_sketch(*each, sketches.largest(dtype)) for each in zip(arrays, sums, strict=True)]
        error = float(sketches.mean_error(*samples)) if samples else 0.0
        rows = sketches.row_keys(*row_sums) if has_rows else NO_ROWS
    return Summary(dtype, shape, _digest(tensor, words), found[0], found[-1], error, rows)


def _flat(tensor: Any) -> Any:
    dense = digests.dense(tensor)
    return (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1)


def _fetched(groups: list[list[Any]]) -> list[list[Any]]:
    """Copy some groups of float64 vectors to the host."""
    vectors = [each for group in groups for each in group]
    data = to_numpy(torch.cat(vectors).cpu())
    ends = accumulate((each.numel() for each in vectors), initial=0)
    parts = (data[start:end] for start, end in pairwise(ends))
    return [list(islice(parts, len(group))) for group in groups]


def _blocks(elements: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each block of a vector in float64, with the weights of its rows."""
    weights = _block_weights(elements.device)
    size = weights[0].shape[1] * WIDTH
    for number, start in enumerate(range(0, elements.numel(), size)):
        yield elements[start : start + size].double(), weights[number % _BLOCKS]


def _sums(elements: Any) -> list[Any]:
    return [each for block in _blocks(elements) for each in _block_sums(*block)]


def _block_sums(numbers: Any, weights: Any) -> list[Any]:
    """Return a block's norm, the plain and the weighted sum of its rows, and what is left over."""
    count = numbers.numel() // WIDTH
    rows, rest = numbers[: count * WIDTH].view(count, WIDTH), numbers[count * WIDTH :]
    norm = torch.linalg.vector_norm(numbers, keepdim=True)
    # A view would keep the whole block alive.
    return [norm, (weights[:, :count] @ rows).view(-1), rest.clone()]


def _sketch(elements: Any, fetched: list[Any], largest: float) -> Any:
    """Give what `sketches.sketch` does on the host, from the sums of each block."""
    sums = np.zeros(FIRST_SUM + WIDTH)
    if not all(each[0] < largest for each in fetched[::3]):
        sums[ODD], fetched = _without_odd(elements, largest)
    for norm, of_rows, rest in zip(fetched[::3], fetched[1::3], fetched[2::3], strict=True):
        sums[LENGTH] += norm[0] ** 2
        sums[TOTAL] += of_rows[:WIDTH].sum() + rest.sum()
        sums[FIRST_SUM:] += of_rows[WIDTH:]
    weights = sketches.block_weights(sums.dtype)  # only the last block has a short row
    sums[FIRST_SUM:][: len(rest)] += weights.flat[elements.numel() // WIDTH % weights.size] * rest
    return sketches.from_folded(sums[None])[0]


def _without_odd(elements: Any, largest: float) -> tuple[float, list[Any]]:
    """Return the checksum of the numbers that are not finite, and the sums of the others."""
    checksums, work, start = [], [], 0
    for numbers, weights in _blocks(elements):
        is_usual = numbers.abs() < largest
        kinds = numbers.sign().add_(2).masked_fill_(numbers.isnan(), 5).masked_fill_(is_usual, 0)
        places = torch.arange(start, start + numbers.numel(), device=numbers.device)
        checksums.append(kinds.mul_(places.remainder_(ODD_PERIOD).add_(1)).sum(0, keepdim=True))
        work += _block_sums(numbers.where(is_usual, 0), weights)
        start += numbers.numel()
    checksums, fetched = _fetched([checksums, work])
    return float(np.sum(checksums)), fetched


def _row_sums(rows: Any) -> Any:
    return rows.double() @ _row_weights(rows.shape[1], rows.device)


@functools.lru_cache(maxsize=256)
def _row_weights(width: int, device: Any) -> Any:
    return torch.from_numpy(sketches.row_weights(width)).to(device)


@functools.cache
def _block_weights(device: Any) -> Any:
    """Return a matrix for each block, which has ones above the weights of the block's rows."""
    weights = sketches.block_weights(np.dtype(np.float64)).reshape(_BLOCKS, -1)
    return torch.from_numpy(np.stack([np.ones_like(weights), weights], 1)).to(device).unbind()
