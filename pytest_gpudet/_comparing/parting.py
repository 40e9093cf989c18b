"""What is reported of two different runs: the verdict, and the place where they part."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_gpudet._patching.callers import Place

Verdict = Literal["same", "rounding", "differs"]
NOWHERE = Place(None)


class Point(NamedTuple):
    """How far apart the runs are at one step or one op, and how far rounding may take them."""

    position: int
    distance: float
    limit: float


@dataclass(frozen=True)
class Parting:
    """What is not known is None or empty."""

    verdict: Verdict
    place: Place = NOWHERE  # in this run. For `rounding`, that of the first bit to differ
    other: Place = NOWHERE  # in the other run
    on: str = ""  # the parameter that the op reads or updates
    step: int | None = None  # the optimizer steps that had been taken by then
    distance: float | None = None  # there, as a share of the array's length
    why: str | None = None
    text: str = ""  # the source of its line
    is_explained: bool = False  # the code shows why, so nothing hidden need be looked for
    same_ops: int = 0  # that had given the same bits by then
    rounded_ops: int = 0  # and that had differed only by rounding
    compared: int = 0  # results
    result: str = ""  # the name of the one that differs most
    result_distance: float | None = None
    remarks: tuple[str, ...] = ()
    curve: tuple[Point, ...] = ()
    axis: Literal["op", "step"] = "op"
    position: int | None = None  # of the place, on that axis

    def fails(self, *, exact: bool) -> bool:
        return self.verdict == "differs" or (exact and self.verdict == "rounding")

    def on_either_side(self, words: str) -> "Parting":
        """Takes the other run's place if only that has one. Both must be of the code at hand."""
        if self.place.stack or not self.other.where:
            return self
        why = self.why and self.why.replace("only the other run", words)
        place = self.other._replace(module=self.place.module)
        return replace(self, place=place, other=NOWHERE, why=why)

    def shortened(self, shorten: Callable[[str], str]) -> "Parting":
        place, other = self.place.shortened(shorten), self.other.shortened(shorten)
        return replace(self, place=place, other=other)
