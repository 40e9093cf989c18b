"""What is reported of two different runs: the verdict, and the place where they diverge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_gpudet._patching.callers import Place

Verdict = Literal["same", "rounding", "differs", "undecided"]
NOWHERE = Place(None)


class Point(NamedTuple):
    """How far apart the runs are at one step or one op, and how far rounding may take them."""

    position: int
    distance: float
    limit: float


class LayerRows(NamedTuple):
    """Which rows of one module's output the other run has too."""

    module: str
    shape: tuple[int, ...]  # the leading axes, such as samples and tokens
    states: str  # for each row in order: "=" if it agrees, "x" if not, and "." if it is not used


@dataclass(frozen=True)
class Parting:
    """How two runs compare. Distances are relative, in L2. What is not known is None or empty."""

    verdict: Verdict
    place: Place = NOWHERE  # in this run. For `rounding`, that of the first bit to differ
    other: Place = NOWHERE  # in the other run
    on: str = ""  # the parameter that the op reads or updates
    step: int | None = None  # the optimizer steps that had been taken by then
    distance: float | None = None  # at the place
    why: str | None = None
    exact_distance: float | None = None
    errors: tuple[float | None, float | None] | None = None  # this run's own, and the other's
    resolution: float | None = None  # the smallest change of the results that would have shown
    costly_lines: tuple[str, ...] | None = None  # where most of the larger own error arises
    index: tuple[int, ...] | None = None  # of the first row that differs, in the first such result
    rank: int | None = None  # on which the runs diverge

    text: str = ""  # the source of the place's line
    lines: tuple[str, ...] = ()  # of which one is the cause, where none could be singled out
    views: tuple[str, ...] = ()  # the lines that slice or reorder its inputs, unlike the other run
    hint: str = ""  # a sentence on what the place's ops are given
    shows: Place = NOWHERE  # the op that is given what the place makes, such as a mask
    shows_input: str = ""  # the name of that input
    shows_own_code: bool = False  # only this run has that op's line
    lacks_op: bool = False  # the place's op is the other run's, and its line goes on without it
    is_confirmed: bool = False  # the place is the cause, and not only where the difference shows
    is_explained: bool = False  # the code shows why, so nothing hidden need be looked for
    loses_digits: bool = False  # the exact values agree, and that is why it differs
    has_same_bits: bool = False  # by chance, so that only the exact values differ
    is_incomplete: bool = False  # so it never passes
    was_raised: bool = False  # `assert_equivalent` failed with it, and has described it
    doubt: str = ""  # why it is undecided
    cure: str = ""  # what a wider dtype in the costly lines does to the error
    allowance: float | None = None  # the distance that rounding explains, in the worst result
    same_ops: int = 0  # that had given the same bits by then
    rounded_ops: int = 0  # and that had differed only by rounding
    compared: int = 0  # results
    result: str = ""  # the name of the one that differs most
    first_result: str = ""  # and of the first that differs, if there are several
    result_distance: float | None = None
    largest_distance: float | None = 0.0  # of any result. None if two cannot be compared
    remarks: tuple[str, ...] = ()
    curve: tuple[Point, ...] = ()
    axis: Literal["op", "step"] = "op"
    position: int | None = None  # of the place, on that axis
    rows: tuple[LayerRows, ...] = ()  # in the order in which the modules ran

    @property
    def op(self) -> str | None:
        return self.place.op

    @property
    def phase(self) -> str | None:
        return self.place.phase

    @property
    def module(self) -> str | None:
        return self.place.module

    @property
    def where(self) -> str | None:
        return self.place.where

    @property
    def stack(self) -> tuple[str, ...] | None:
        return self.place.stack or None

    @property
    def other_stack(self) -> tuple[str, ...] | None:
        return self.other.stack or None

    def fails(self, *, exact: bool, tolerance: float | None = None) -> bool:
        if self.is_incomplete or (exact and self.verdict != "same"):
            return True
        if tolerance is not None:
            return self.largest_distance is None or self.largest_distance > tolerance
        return self.verdict in ("differs", "undecided")

    def on_either_side(self, words: str) -> "Parting":
        """Takes the other run's place if only that has one. Both must be of the code at hand."""
        if self.place.stack or not self.other.where:
            return self
        why = self.why and self.why.replace("the other run", words, 1)
        if self.shows_own_code:  # so the other run's line is in code that needs no change
            place = self.shows._replace(op=self.place.op)
            return replace(self, place=place, shows=NOWHERE, lines=(), why=why, lacks_op=True)
        place = self.other._replace(module=self.place.module)
        why = why or f"that line is in {words}, so also check what the other has in its place"
        return replace(self, place=place, other=NOWHERE, why=why)

    def shortened(self, shorten: Callable[[str], str]) -> "Parting":
        place, other = self.place.shortened(shorten), self.other.shortened(shorten)
        return replace(
            self,
            place=place,
            other=other,
            shows=self.shows.shortened(shorten),
            lines=tuple(map(shorten, self.lines)),
            views=tuple(map(shorten, self.views)),
            costly_lines=self.costly_lines and tuple(map(shorten, self.costly_lines)),
        )
