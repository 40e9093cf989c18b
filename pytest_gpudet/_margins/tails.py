"""Estimate how large a value can get, from the largest values of a sample."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

_MOST = 20  # values that make up the tail


class Tail(NamedTuple):
    """The largest values of a sample, and a power law through them (Hill's estimator)."""

    top: list[float]  # largest first. The last is the threshold that the others exceed
    share: float  # of the sample that they are
    width: float  # the mean logarithm of their ratios to the threshold: 1 for a ratio of normals

    @classmethod
    def of(cls, sample: Sequence[float]) -> "Tail":
        count = min(max(len(sample) // 4, 1), _MOST)
        top = [each for each in heapq.nlargest(count + 1, sample) if each > 0]
        if len(top) < 2:  # a lone value tells nothing of the width, so assume a wide one
            return cls(top or [0.0], 1 / max(len(sample), 1), float(bool(top)))
        width = sum(math.log(each / top[-1]) for each in top) / (len(top) - 1)
        return cls(top, (len(top) - 1) / len(sample), width)

    def chance_above(self, limit: float, doubt: float = 0.0) -> float:
        """Forecast the share of values above a limit, with the width `doubt` errors larger."""
        if self.top[0] > limit:
            return self.share
        width = self.width * (1 + doubt / math.sqrt(len(self.top)))
        return self.share * math.pow(self.top[-1] / limit, 1 / width) if width else 0.0

    def ceiling(self) -> float:
        """Return a level that about one value in a million exceeds."""
        threshold = self.top[-1]
        excess = sum(each - threshold for each in self.top) / max(len(self.top) - 1, 1)
        exponential = threshold + excess * math.log(self.share / 1e-6)
        # A power law overrates a light tail, and may underrate one that is wider than 0.25.
        width = min(self.width + (self.width - 0.25) / 2, 2)
        return max(exponential, threshold * math.pow(self.share / 1e-5, width))
