"""A trace is the steps of one run, each with summaries of what it touched. It is plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_gpudet._patching.callers import Place
from pytest_gpudet._values.recorder import Leaf


class Summary(NamedTuple):
    """Stands for an array or for some numbers. The digest follows the elements' logical order."""

    dtype: str
    shape: tuple[int, ...]
    digest: int | str


UNREAD = Summary("", (), "")
"""Stands for what could not be read. It agrees with any other summary."""


class Reading(NamedTuple):
    """An output of an op, or a variable of a statement, as it was when the step ended."""

    name: str
    summary: Summary
    # Other numbers and strings are as likely to be counters, times or paths, and are followed only
    # from an array that they lead to.
    is_array_or_seed: bool
    library: str = ""  # whose array it is

    @property
    def is_value(self) -> bool:
        """Whether the test recorded it, or asserted on it."""
        return self.name.startswith("value ")


Use = Literal["read", "assigned", "updated", "holder"]
"""A holder is an object of which the statement reads only an attribute."""


class Flow(NamedTuple):
    """What one variable of a statement holds besides arrays, and in which order."""

    name: str
    use: Use
    kind: Literal["set", "dict", "list", "native", "other"]
    identity: int  # tells one container from another, within one run
    contents: int  # a digest, which follows the order of all but a set
    members: int | None  # a digest that ignores the order, if one was taken


class Step(NamedTuple):
    """An op, or a statement of the user's that has just ended."""

    place: Place
    readings: tuple[Reading, ...]  # an op's outputs, or all that the statement names
    computes: bool = True
    is_op: bool = False
    inputs: tuple[Summary, ...] = ()  # an op's numbers, views, and tensors that no traced op made
    makers: tuple[int, ...] = ()  # the steps that made its other inputs, in their order
    draws: bool = False  # an op that was given a generator
    hides: bool = False  # a statement that may send what it sees out of our sight
    flows: tuple[Flow, ...] = ()  # a statement's variables
    has_set: bool = False  # a statement that names a set, or makes one
    by_address: bool = False  # and a set that it names or makes may be ordered by address
    anchors: tuple[str, ...] = ()  # its stack, in terms that survive an edit or a move of the files


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()
    kept: Mapping[Summary, Leaf] = field(default_factory=dict)  # some of the arrays themselves
    is_cut_short: bool = False  # the run took more steps than a trace holds
