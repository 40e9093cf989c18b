"""The conditions that a run can be given, and the instruments that observe it."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Side

# One shift of the date. It changes every field of the date and time, and goes into the past, where
# none of the user's files or caches has expired.
DATE_STEP = -(400 * 86400 + 7 * 3600 + 11 * 60 + 13.37)
_NEAR_STEP = 13.0  # seconds; the step if the user has not allowed date shifts
UNFILLED = -1
BACKWARDS = -1  # the order of a listing that is the opposite of the file system's
SHARED_LISTING = "listing in a shared fixture"  # a kind of site


class Instruments(NamedTuple):
    """How an experiment observes a run, or intervenes in single lines and ops."""

    trace: bool = False  # note what each line and op gives
    replay: bool = False  # run each op again on equal inputs
    frozen_ops: frozenset[object] = frozenset()  # by `Place.key`; they repeat their earlier outputs
    switch: str | None = None  # a library setting that may make its ops deterministic
    cure: str | None = None  # such a setting, applied as the user would, with no op watched
    whole: bool = False  # a program runs to its end, and not only to the step that differed
    extract: frozenset[object] = frozenset()  # by `Place.key`; keep the call that varies on replay
    describe_sites: bool = False  # note the stack of each line that reads entropy, a clock, ...
    perturbed_lines: frozenset[str] = frozenset()  # they get other entropy, time, fill or listings
    perturbed_fill: int | None = None  # the byte for those. With it, allocating lines are noted
    trace_threads: bool = False  # trace the threads that the run starts, in place of its own
    # Record what is returned to functions with these lines.
    returns_to: frozenset[str] = frozenset()
    replaced_at: frozenset[str] = frozenset()  # record the values that these lines replace
    wait_from: int | None = None  # from this line event on, synchronize the GPU before each line
    keep_from: int | None = None  # from this line event on, keep all arrays alive


class Conditions(NamedTuple):
    """The environment of one run. None and False leave a condition as it is in the process."""

    seed: int
    device: int = 0  # which of the leased devices is current
    gpu_fill: int | None = None  # the byte in new allocations
    host_fill: int | None = None
    threads: int | None = None  # the size of native thread pools
    force_threads: bool = False  # even where the suite has fixed that
    serial: bool = False  # Python threads run one after another
    thread_streams: bool | None = None  # threads get their own random streams; False only watches
    contention: bool = False
    stall: "Side | None" = None  # the CUDA streams to delay
    listing: int | None = None  # selects an order for directory listings
    atomics: int | None = None  # selects a series of orders for ops that emulate CUDA
    clock_shift: float | None = None  # seconds added to the wall clock; None forbids date shifts
    clock_lags_for: float = 0  # real seconds, during which the wall clock is behind
    clock_lag: float = 67  # by these seconds; 67 changes the minute, the second and its last digit
    clock_start: float | None = None  # all clocks are simulated, from this time
    clock_phase: float = 0  # plus this fraction of a second
    clock_rate: float = 1  # and go this fast
    clock_pattern: int = 0  # the number of a pattern of uneven ticks; 0 makes them even
    longest_sleep: float = 0  # a longer one is skipped, if it waits for another run's clock
    entropy: int | None = None  # OS entropy is derived from this
    entropy_repeats: bool = False  # and each draw from a line gets the same
    seed_methods: bool = False  # also pin what a generator's `seed()` reads in C (slower)
    pins_process_id: bool = False
    memory_use: int | None = None  # the scale of simulated readings of it; 0 only watches
    children: bool = False  # spawned processes get that entropy and clock too
    malloc_fill: int | None = None  # for what comes straight from malloc: a byte, or UNFILLED
    fill_ops: bool = False  # what PyTorch's `empty` returns is filled too, on any device
    last_step: int | None = None  # a program ends after this optimizer step, with no other values
    instruments: Instruments = Instruments()

    def using(self, **instruments: Any) -> "Conditions":
        """Return the same conditions, with these fields of `Instruments` set."""
        return self._replace(instruments=self.instruments._replace(**instruments))


def clock_step(conditions: Conditions) -> float:
    """Return how far an experiment may move the clock at a time, in seconds."""
    return _NEAR_STEP if conditions.clock_shift is None else DATE_STEP


def moved(pinned: Conditions, steps: int) -> Conditions:
    """Return conditions that hold the same things constant, at different values."""
    entropy, start, listing = pinned.entropy, pinned.clock_start, pinned.listing
    return pinned._replace(
        entropy=None if entropy is None else entropy + steps,
        # At least one step, so that a perturbed line can be given a later date that is still past.
        clock_start=None if start is None else start + (1 + steps % 5) * clock_step(pinned),
        listing=None if listing is None else steps,
    )
