"""Match an input of this run to the other run's input that it was rounded from.

A model that was cast to half precision beforehand then has the exact values of its original.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.sketches import significand_bits

PROBED = 8  # elements that are compared before all the rest
_LARGEST_CUT, _MOST_PARTS = 2**20, 4  # an input that may hold several: its size, and how many


@dataclass
class Input:
    """A floating-point array that a run read, but that none of its ops produced."""

    array: Any
    size: int
    limits: Any  # its library's `finfo`
    start: list[float]  # its first elements
    read: Callable[[Any], Any]  # makes a flat NumPy array of float64 from it
    cast: Callable[[Any, str], Any] = np.asarray  # gives it the dtype of a name
    is_paired: bool = False  # the other run has it too, in some precision

    @property
    def key(self) -> str:
        """What tells it from the others in a rerun."""
        return f"{self.size} {self.start}"

    def cast_to(self, dtype: str) -> "Input":
        return replace(self, array=self.cast(self.array, dtype))

    def elements(self) -> Any:
        return self.read(self.array)

    def cut(self, size: int) -> "Iterator[Input]":
        for part in self.elements().reshape(-1, size):
            yield Input(part, size, self.limits, part[:PROBED].tolist(), np.asarray)


class Inputs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._others: dict[int, list[Input]] = defaultdict(list)
        for each in plan.other_inputs:
            self._others[each.size].append(each)

    def add(self, own: Input) -> Input | None:
        """Return the other run's higher-precision input, to serve as this one's exact value."""
        self._plan.inputs.append(own)
        if dtype := self._plan.casts.get(own.key):
            return own.cast_to(dtype)
        others, eps = self._others.get(own.size, []), float(own.limits.eps)
        for each in (x for x in others if x.start == own.start and float(x.limits.eps) == eps):
            own.is_paired = each.is_paired = True
        if own.is_paired:
            return None
        pairs = chain(((own, each) for each in others), self._parts(own))
        other = next((theirs for mine, theirs in pairs if _are_roundings(mine, theirs)), None)
        if other is None:
            return None
        is_finer = float(other.limits.eps) > eps
        self._plan.has_finer_inputs |= is_finer
        # A slice of a larger input can serve as an exact value, but cannot be given one.
        if any(each is other for each in others) or (other.size == own.size and not is_finer):
            own.is_paired = other.is_paired = True
        return other if own.is_paired and not is_finer else None

    def bits(self, own: Input) -> int:
        """Return the precision of the cast that `add` gives for an input, or else 0."""
        return significand_bits(self._plan.casts.get(own.key, ""))

    def _parts(self, own: Input) -> Iterator[tuple[Input, Input]]:
        """Yield pairs in which one is a slice of a larger input, as after `q, k, v = x`."""
        for size, others in self._others.items():
            small, large = sorted((size, own.size))
            if (
                small >= PROBED
                and large <= _LARGEST_CUT
                and large in range(2 * small, _MOST_PARTS * small + 1, small)
            ):
                for other in (x for x in others if x.limits.eps != own.limits.eps):
                    if large == size:
                        yield from ((own, each) for each in other.cut(small))
                    else:
                        yield from ((each, other) for each in own.cut(small))


def _are_roundings(one: Input, other: Input) -> bool:
    """Return True if two arrays of different dtypes could be roundings of the same numbers."""
    kinds = [(float(x.limits.eps), float(x.limits.smallest_normal)) for x in (one, other)]
    if kinds[0] == kinds[1]:
        return False
    relative = sum(eps for eps, _ in kinds) * 0.51
    absolute = sum(eps * smallest for eps, smallest in kinds)  # for subnormal numbers
    return np.allclose(one.start, other.start, relative, absolute, equal_nan=True) and np.allclose(
        one.elements(), other.elements(), relative, absolute, equal_nan=True
    )
