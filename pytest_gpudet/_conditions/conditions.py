"""What can be varied or pinned in a run, and the instruments that can be set beside it."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Side

# A step to a false date. It moves every field of the date and time, and it goes into the past,
# where none of the user's files or caches has expired.
DATE_STEP = -(400 * 86400 + 7 * 3600 + 11 * 60 + 13.37)
_NEAR_STEP = 13.0  # seconds; the step for a test that has not been offered false dates
CLOCK_LAG = 67.0  # seconds; it changes the minute, the second and its last digit
UNFILLED = -1


class Instruments(NamedTuple):
    """How an experiment looks into a run, or reaches into single lines and ops of it."""

    trace: bool = False  # note what each line and op gives
    replay: bool = False  # run each op again on equal inputs
    frozen_ops: frozenset[object] = frozenset()  # by `Place.key`; they repeat their earlier outputs
    switch: str | None = None  # a library's setting that may make its ops deterministic
    cure: str | None = None  # such a setting, made just as the user would, with no op watched
    whole: bool = False  # a program runs to its end, and not only to the step that differed
    extract: frozenset[object] = frozenset()  # by `Place.key`; keep the call that varies on replay
    describe_sites: bool = False  # note the stack of each line that reads entropy, a clock, ...
    perturbed_lines: frozenset[str] = frozenset()  # they get other entropy, time, fill or listings
    perturbed_fill: int | None = None  # the byte for those. With it, allocating lines are noted
    trace_threads: bool = False  # trace the threads that the run starts, in place of its own
    returns_to: frozenset[str] = frozenset()  # note what is returned to functions with these lines
    wait_from: int | None = None  # from this turn of the user's lines on, each waits for the GPU
    keep_from: int | None = None  # or none of their arrays is freed


class Conditions(NamedTuple):
    """The world that a run is given. None and False leave a thing as the process has it."""

    seed: int
    device: int = 0  # which of the leased devices is current
    gpu_fill: int | None = None  # the byte in new allocations
    host_fill: int | None = None
    threads: int | None = None  # the size of native thread pools
    force_threads: bool = False  # even where the suite has fixed that
    serial: bool = False  # Python threads run one after another
    thread_streams: bool | None = None  # threads draw from their own streams. False only watches
    contention: bool = False
    stall: "Side | None" = None  # the streams that are held back
    listing: int | None = None  # the number of an order for folder listings
    atomics: int | None = None  # and of a series of orders, as a GPU's, for ops on the CPU
    clock_shift: float | None = None  # seconds added to the wall clock. None forbids false dates
    clock_lags_for: float = 0  # real seconds, during which the wall clock is CLOCK_LAG behind
    clock_start: float | None = None  # all clocks are simulated, from this time
    clock_rate: float = 1  # and go this fast
    clock_pattern: int = 0  # the number of a pattern of uneven ticks; 0 makes them even
    entropy: int | None = None  # OS entropy is derived from this
    entropy_repeats: bool = False  # and each draw from a line gets the same
    seed_methods: bool = False  # so is what a generator's `seed()` reads in C, which is slower
    children: bool = False  # spawned processes get that entropy and clock too
    malloc_fill: int | None = None  # for what comes straight from malloc: a byte, or UNFILLED
    fill_ops: bool = False  # what PyTorch's `empty` returns is filled too, on any device
    last_step: int | None = None  # a program ends after this optimizer step, with no other values
    instruments: Instruments = Instruments()

    def using(self, **instruments: Any) -> "Conditions":
        """Return the same world, with these fields of its `Instruments` set."""
        return self._replace(instruments=self.instruments._replace(**instruments))


def clock_step(conditions: Conditions) -> float:
    """Return how far an experiment may move the clock at a time, in seconds."""
    return _NEAR_STEP if conditions.clock_shift is None else DATE_STEP


def moved(pinned: Conditions, steps: int) -> Conditions:
    """Return conditions that pin the same things, to other values."""
    entropy, start, listing = pinned.entropy, pinned.clock_start, pinned.listing
    return pinned._replace(
        entropy=None if entropy is None else entropy + steps,
        # At least one step, so that a perturbed line can be given a later date that is still past.
        clock_start=None if start is None else start + (1 + steps % 5) * clock_step(pinned),
        listing=None if listing is None else steps,
    )
