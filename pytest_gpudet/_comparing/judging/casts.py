"""Find the inputs of one run that the other has in half precision, and laid out in another way.

A port may fuse, split, transpose or permute its weights beforehand. It then has the same numbers as
the reference has after a cast, and as often, which a count of each bit pattern shows.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytest_gpudet._libraries.inputs import Input

_DROPPED = 13  # the last bits of a float32, which are zero in any half precision
_PATTERNS = 2 ** (32 - _DROPPED)
_FILLERS = (0.0, -0.0, 1.0, -1.0, np.inf, -np.inf)  # of padding, masks and unloaded weights


def rearranged(fine: Sequence[Input], coarse: Sequence[Input]) -> dict[str, str]:
    """Returns a dtype for the keys of some `fine` inputs, if those make up the `coarse` ones."""
    halves = [x for x in coarse if not x.is_paired and x.limits.bits <= 16]
    if len(dtypes := {str(each.limits.dtype) for each in halves}) != 1:
        return {}
    [dtype], lone = dtypes, [x for x in fine if not x.is_paired and x.limits.bits > 16]
    if not lone or not (theirs := _counts(halves)).any():
        return {}
    surplus = _counts(each.cast_to(dtype) for each in lone) - theirs
    found, left = {}, surplus
    for each in lone:
        # The other run may lack an input, or compute it. Most of its numbers are then left over.
        counts = _counts([each.cast_to(dtype)] if surplus.any() else [])
        if 2 * np.minimum(counts, surplus).clip(0).sum() > counts.sum():
            left = left - counts
        else:
            found[each.key] = dtype
    return {} if left.any() else found


def _counts(inputs: Iterable[Input]) -> Any:
    counts = np.zeros(_PATTERNS, np.int64)
    for each in inputs:
        counts += np.bincount(_patterns(each.elements()), minlength=_PATTERNS)
    counts[_patterns(np.array(_FILLERS))] = 0
    return counts


def _patterns(numbers: Any) -> Any:
    return numbers.astype(np.float32).view(np.uint32) >> _DROPPED
