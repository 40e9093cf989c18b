"""Find the inputs of one run that the other has in half precision, and laid out in another way.

A port may fuse, split, transpose or permute its weights beforehand. It then has the same numbers as
the reference has after a cast, and as often, which a count of each bit pattern shows.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytest_gpudet._libraries.inputs import Input
from pytest_gpudet._values.limits import FEW

_DROPPED = 13  # the last bits of a float32, which are zero in any half precision
_PATTERNS = 2 ** (32 - _DROPPED)
_FILLERS = (0.0, -0.0, 1.0, -1.0, np.inf, -np.inf)  # of padding, masks and unloaded weights


def rearranged(fine: Sequence[Input], coarse: Sequence[Input]) -> dict[str, str]:
    """Returns a dtype for the keys of some `fine` inputs, if those make up the `coarse` ones."""
    halves = [x for x in coarse if not x.is_paired and x.limits.bits <= 16]
    if len(dtypes := {str(each.limits.dtype) for each in halves}) != 1:
        return {}
    [dtype], lone = dtypes, _lone_and_fine(fine)
    if not lone or not (theirs := _counts(halves)).any():
        return {}
    samples = [_sample(each) for each in _lone_and_fine(coarse)]
    surplus = _counts(each.cast_to(dtype) for each in lone) - theirs
    found, left = {}, surplus
    for each in lone:
        counts = _counts([cast := each.cast_to(dtype)])
        if not (counts.any() or np.array_equal(cast.elements(), each.elements())):
            return {}  # it rounds to ones, which show nothing
        if _is_among(counts, surplus):  # the other run lacks it, or computes it
            left = left - counts
        elif any(_has_any(each, sample) for sample in samples):
            return {}  # the other run has it in both precisions
        else:
            found[each.key] = dtype
    return {} if left.any() else found


def _lone_and_fine(inputs: Sequence[Input]) -> list[Input]:
    return [each for each in inputs if not each.is_paired and each.limits.bits > 16]


def _is_among(counts: Any, pool: Any) -> bool:
    """Tells whether a pool has most of some numbers."""
    return bool(2 * np.minimum(counts, pool).clip(0).sum() > counts.sum())


def _sample(given: Input) -> Any:
    numbers = given.elements().astype(np.float32)
    numbers = numbers[~np.isin(numbers, _FILLERS)]
    return numbers[:: max(len(numbers) // FEW, 1)]


def _has_any(given: Input, sample: Any) -> bool:
    return bool(np.isin(given.elements().astype(np.float32), sample).any())


def _counts(inputs: Iterable[Input]) -> Any:
    counts = np.zeros(_PATTERNS, np.int64)
    for each in inputs:
        counts += np.bincount(_patterns(each.elements()), minlength=_PATTERNS)
    counts[_patterns(np.array(_FILLERS))] = 0
    return counts


def _patterns(numbers: Any) -> Any:
    return numbers.astype(np.float32).view(np.uint32) >> _DROPPED
