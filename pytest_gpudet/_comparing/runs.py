"""Hold two runs, and match each to the other when that is first needed."""

from functools import cached_property

from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.rounding import Rounding


class Runs:
    def __init__(self, here: Graph, there: Graph, offsets: tuple[int, int]) -> None:
        """`offsets` are the steps that each run's trace lacks at its start."""
        self.here, self.there, self.offsets = here, there, offsets

    @cached_property
    def _roundings(self) -> tuple[Rounding, Rounding]:
        return Rounding(self.here), Rounding(self.there)

    @cached_property
    def forward(self) -> Matching:
        return Matching(*self._roundings, skew=self.offsets[0] - self.offsets[1])

    @cached_property
    def reversed(self) -> Matching:
        return Matching(*self._roundings[::-1], skew=self.offsets[1] - self.offsets[0])

    @cached_property
    def backward(self) -> Matching | None:
        """The matching from the other side, if that has nodes which this one lacks."""
        forward = self.forward
        if not self.offsets[1] and all(forward.claimed[each] for each in forward.index.kin):
            return None
        return None if self.offsets[0] else self.reversed  # its first steps have no twins
