"""What can be varied or pinned in a run."""

from typing import NamedTuple

# Moves every field of a date and time, down to the fraction of a second.
CLOCK_STEP = 400 * 86400 + 7 * 3600 + 11 * 60 + 13.37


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
