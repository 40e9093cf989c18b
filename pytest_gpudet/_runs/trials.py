"""A trial is the outcome and values of one run under stated conditions. A runner makes trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._values.recorder import Key, Leaf, Values, fingerprint, same_values

if TYPE_CHECKING:
    from pytest_gpudet._comparing.parting import Parting
    from pytest_gpudet._tracing.watch import Observed


class Process(NamedTuple):
    """What a fresh process is given."""

    hash_seed: int
    env: Mapping[str, str] = {}
    before: Sequence[str] = ()  # the tests that it runs first, and modules that it only imports
    start: Conditions | None = None  # the entropy and clock, from before the first conftest
    listing: Conditions | None = None  # the order of its shared fixtures' directory listings
    base_seed: int | None = None  # for what shared fixtures and modules draw
    under: Sequence[str] = ()  # a command that runs it
    kernels_to: str | None = None  # a folder for its kernels' sources, if it is being sanitized
    parent: int | None = None
    """With a number, it is forked from a parent that has imported the libraries, and `start`
    applies only after that. Parent 0 serves all processes with the same hash seed and `env`, which
    therefore share its addresses. Any other number serves one process."""


@dataclass
class Trial:
    """The outcome and the values of one run. Its runner fills it in."""

    conditions: Conditions
    values: Values = field(default_factory=dict)
    error: str | None = None  # what it raised
    skipped: str | None = None  # the reason
    shortage: str | None = None  # the error, if it was a lack of memory or of a device
    void: bool = False  # it could not be made, and so shows nothing about the test
    seconds: float = 0.0
    process: Process | None = None  # None: this one
    skipped_values: int = 0  # assertions whose arguments could not be compared
    left_out: dict[str, str] = field(default_factory=dict)  # what is not among its values, and why
    clock_readings: int = 0  # of a simulated clock, by the user's own lines
    problems: Sequence[str] = ()  # the warnings of a fresh process, for its parent to show
    stalls: int = 0  # how often a stream was delayed
    ops_were_seen: bool = False  # for that, by means that may change what an op does
    observed: "Observed | None" = None
    sites: dict[str, dict[str, Place]] = field(default_factory=dict)  # by kind, and then by line
    settings: dict[str, str] = field(default_factory=dict)  # as a fresh process had them
    operands: str = ""  # a digest of the numbers in the statement that raised
    parting: "Parting | None" = None  # what `assert_equivalent` found in it
    used_gpu: bool = False  # known only of a program's run, which has a process of its own
    readings: Any = None  # of a program's checks, if its margins are being measured
    details: Any = None  # the runner's own account, for showing

    @cached_property
    def result(self) -> tuple[bool, str, str]:
        """A key that is equal for two indistinguishable trials."""
        return self.error is not None, fingerprint(self.values), self.operands

    @property
    def has_results(self) -> bool:
        """Labels and dates that a test merely holds prove nothing."""
        return not all(each.is_incidental for each in self.values.values())

    @property
    def patience(self) -> float:
        """The seconds after which another run of this test is probably waiting for the clock."""
        return 3 * self.seconds + 2

    def drop(self, keys: Mapping[Key, str]) -> None:
        """Remove values that turned out not to be results. `keys` has the reason for each."""
        if found := {str(key): keys[key] for key in self.values if key in keys}:
            self.left_out = self.left_out | found
            self.values = {key: leaf for key, leaf in self.values.items() if key not in keys}
            vars(self).pop("result", None)

    def add(self, key: Key, leaf: Leaf) -> None:
        self.values = self.values | {key: leaf}
        vars(self).pop("result", None)

    def fails(self, reference: "Trial | None") -> bool:
        """Whether it raised, or gave other values than a reference that ran to its end."""
        if self.error is not None:
            return True
        if self.skipped or reference is None or reference.error is not None:
            return False
        return not same_values(reference.values, self.values)


class Halt(Exception):
    """A runner cannot make any further useful run. The message says why."""


class Runner(Protocol):
    """Runs the test in this process."""

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        """Make a run. `reference` spares copying equal values. `last`: a pass ends the test."""


class FreshRunner(Protocol):
    """Runs the test in one new process, once for each of `runs`."""

    def __call__(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        """Make the runs. Values come as digests, except the first that differ from `reference`."""
