"""The conditions of each run of a test."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_gpudet._conditions.conditions import BACKWARDS, DATE_STEP, Conditions

if TYPE_CHECKING:
    from pytest_gpudet._libraries.cuda.stalls import Side

# 255 makes NaNs and -1, and 0 is what faulty code assumes. Some faults treat 85 and 170 alike.
_TELLING = (255, 0, 85, 170, 127, 1)
FILLS = (*_TELLING, *(byte for byte in range(256) if byte not in _TELLING))
THREADS = (2, 1, 4, 3)
# The other streams come first: that is free in a test that has none, and shows whether it has any.
_STALLS: "tuple[Side | None, ...]" = (None, "others", "default")


@dataclass(frozen=True)
class Schedule:
    """How many runs a test gets at one seed, and what varies between them."""

    repeats: int = 1
    devices: int = 1  # that take a turn at being current
    processes: int = 0
    fill: bool = False
    shake: Collection[str] = ()
    pin_entropy: bool = False
    may_differ: bool = False  # the runs go on after a difference, since one of them may yet raise
    lags_clock: bool = False  # in one of its runs

    @property
    def runs(self) -> int:
        """The number of runs in this process, at one seed."""
        return self.repeats * self.devices

    def has_lag(self, run: int) -> bool:
        """Whether a run's clock is set back. It is a late run, so that other faults show first."""
        return self.lags_clock and "clock" not in self.shake and run == max(self.repeats - 2, 1)

    @property
    def shared_listing(self) -> Conditions | None:
        """What a planned process gives its shared fixtures, which this one builds only once."""
        return Conditions(0, listing=BACKWARDS) if "listing" in self.shake else None

    def conditions(self, seed: int, run: int) -> Conditions:
        """Return the conditions of a run, counted from 0. Past the last, the devices start over."""
        shake, fill = self.shake, FILLS[run % len(FILLS)]
        device = run // self.repeats % self.devices
        if not (shake or self.pin_entropy):
            return Conditions(seed, device, fill if self.fill else None)
        return Conditions(
            seed,
            device,
            gpu_fill=fill if self.fill or "memory" in shake or "streams" in shake else None,
            host_fill=fill if "memory" in shake else None,
            threads=THREADS[run % len(THREADS)] if "threads" in shake else None,
            contention="contention" in shake and run % 2 == 1,
            stall=_STALLS[run % len(_STALLS)] if "streams" in shake else None,
            listing=run if "listing" in shake else None,
            atomics=run if "atomics" in shake else None,
            clock_shift=run % 8 * DATE_STEP if "clock" in shake else None,
            entropy=seed if self.pin_entropy else None,
        )
