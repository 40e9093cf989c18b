"""The one idea: a trial is the outcome and values of one run under stated conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from pytest_gpudet._values.recorder import Values, fingerprint, same_values


class Conditions(NamedTuple):
    """What a run is given. None and False leave a thing as the process has it."""

    seed: int
    device: int = 0  # which of the leased devices is current
    gpu_fill: int | None = None  # the byte in new allocations
    host_fill: int | None = None
    threads: int | None = None  # the size of native thread pools
    serial: bool = False  # Python threads run one after another
    contention: bool = False
    listing: int | None = None  # the number of an order for folder listings
    clock_shift: float | None = None  # seconds added to the wall clock
    clock_start: float | None = None  # all clocks are simulated, from this time
    entropy: int | None = None  # OS entropy is derived from this
    entropy_repeats: bool = False  # and each draw from a line gets the same
    odd_site: str | None = None  # the one line that gets other entropy, and another time
    trace: bool = False  # note the test's variables after each line


class Process(NamedTuple):
    """What a fresh process is given."""

    hash_seed: int
    env: Mapping[str, str] = {}
    before: Sequence[str] = ()  # the tests that it runs first, and modules that it only imports
    start: Conditions | None = None  # the entropy and clock, from before the first conftest
    base_seed: int | None = None  # for what wider fixtures and modules draw


@dataclass
class Trial:
    conditions: Conditions
    values: Values = field(default_factory=dict)
    error: str | None = None  # what it raised
    skipped: bool = False
    seconds: float = 0.0
    process: Process | None = None  # None: this one
    trace: Values = field(default_factory=dict)
    sites: dict[str, list[str]] = field(default_factory=dict)  # who used entropy, clock, threads
    settings: dict[str, str] = field(default_factory=dict)  # as a fresh process had them
    operands: str = ""  # a digest of the numbers in the statement that raised
    details: Any = None  # the runner's own account, for showing

    @cached_property
    def result(self) -> tuple[bool, str, str]:
        """Equal for two trials that nobody could tell apart."""
        return self.error is not None, fingerprint(self.values), self.operands

    def fails(self, reference: "Trial | None") -> bool:
        """Whether it raised, or gave other values than a reference that ran to its end."""
        if self.error is not None:
            return True
        if self.skipped or reference is None or reference.error is not None:
            return False
        return not same_values(reference.values, self.values)


class Halt(Exception):
    """A runner can make no further run that means anything. The message says why."""


class Runner(Protocol):
    """Runs the test in this process."""

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        """`reference` spares copying equal values. `last`: if this one passes, none will follow."""


class FreshRunner(Protocol):
    """Runs the test in one new process, once for each of `runs`."""

    def __call__(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        """Values come back as digests, but for the first that differ from `reference`."""
