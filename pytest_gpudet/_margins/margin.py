"""What is reported of a test's checks."""

from typing import Literal, NamedTuple

BEYOND = 1e9
"""The largest margin. It stands for an error where the tolerance is zero."""
DECADES = (-4, 1)
BINS = 40
"""The number of histogram bins, for margins from 1e-4 to 10. The outer bins are open-ended."""


class Margin(NamedTuple):
    """How close one check came to failing, over all of a test's runs."""

    where: str
    check: str
    worst: float
    seed: int  # that gave the worst
    seeds: int  # at which the check was made
    at_risk: bool  # it failed, or is forecast to
    advice: dict[str, float] | None  # the arguments that it should have
    note: str  # why that advice, or why none
    histogram: tuple[int, ...]  # of its seeds
    via: str | None  # the test's own line, if the check is in a helper
    spread: float  # the most that the margin differed between runs at one seed


class Margins(NamedTuple):
    checks: tuple[Margin, ...]  # the closest first
    seeds: int
    data: Literal["seeded", "fixed", "unseeded"]  # they follow the seed, never vary, or always do
    unread: tuple[str, ...]  # the lines of checks whose operands could not be read
    cut_short: bool  # by a time budget
