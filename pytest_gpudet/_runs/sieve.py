"""Of the values that nobody asked for, drop those that are no results: times and scratch memory."""

import linecache
import re
from collections.abc import Sequence

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.trials import FreshRunner, Process, Runner, Trial
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values

_START, _LATER = 1_800_000_000, 34_567_890  # seconds; whole, so that durations keep their bits
# What tells of a measurement that no simulated clock reaches.
_MEASURED = re.compile(
    r"(?i)(?<![a-z])(elapsed|duration|latency|seconds|secs|ms|speed(up)?|throughput|timings?"
    r"|time(r|it)?|[acm]time|rss|mem(ory)?|getrusage|loadavg)(?![a-z])"
)


class Sieve:
    """A test's two runners, less the values that it has found to be no results.

    It finds them by experiment, once, when such a value first differs. Then it takes them out of
    the trials that it has handed out too.
    """

    def __init__(self, run: Runner, fresh: FreshRunner, *, has_assertions: bool = True) -> None:
        """Without assertions to tell what matters, an array that was computed from a time or from
        scratch memory is a result. Only the times and the memory themselves are none."""
        self._run, self._fresh, self._has_assertions = run, fresh, has_assertions
        self.dropped: set[Key] = set()
        self._sifted: set[int] = set()  # at these seeds

    def run(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        return self._filtered(self._run(conditions, reference, last=last), reference)

    def fresh(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        return [self._filtered(each, reference) for each in self._fresh(process, runs, reference)]

    def _filtered(self, trial: Trial, reference: Trial | None) -> Trial:
        if self.dropped:
            trial.drop(self.dropped)
        if reference is None or (trial.error is None) != (reference.error is None):
            return trial
        a, b = reference.values, trial.values
        differing = [key for key in a.keys() & b.keys() if a[key].bits != b[key].bits]
        # A check that only some runs make, such as one in a loop that waits.
        self.dropped |= {
            x for x in a.keys() ^ b.keys() if (a.get(x) or b[x]).origin >= Origin.CHECKED
        }
        if any(a[key].origin >= Origin.OPERAND for key in differing):
            self.sift(reference)
        if self.dropped:
            trial.drop(self.dropped)
            reference.drop(self.dropped)
        return trial

    def sift(self, trial: Trial) -> None:
        """Run the test on a simulated clock and filled memory, and see what follows only those."""
        doubtful = {key: x for key, x in trial.values.items() if x.origin >= Origin.OPERAND}
        if not doubtful or trial.conditions.seed in self._sifted:
            return
        self._sifted.add(trial.conditions.seed)
        still = trial.conditions._replace(
            host_fill=255, gpu_fill=255, fill_ops=True, clock_shift=None, clock_start=_START
        )
        first = self._run(still)

        def after(**changes: object) -> Values:
            return self._run(still._replace(**changes), first).values  # type: ignore[arg-type]

        usual, again, refilled = first.values, after(), after(host_fill=0, gpu_fill=0)
        reads_clock = bool(first.sites.get("clock"))
        slower = after(clock_rate=2) if reads_clock else usual
        later = after(clock_start=_START + _LATER) if reads_clock else usual
        for key, leaf in doubtful.items():

            def moved(values: Values, key: Key = key) -> bool:
                return key in values and values[key].bits != usual[key].bits

            if key not in usual:  # the test did not get that far on a simulated clock
                is_no_result = reads_clock and first.error is not None and _is_numbers(leaf)
            elif moved(again):
                is_no_result = _is_numbers(leaf) and _looks_measured(key, leaf)
            elif leaf.origin is Origin.HELD and (self._has_assertions or _is_numbers(leaf)):
                is_no_result = moved(refilled) or moved(slower) or moved(later)
            elif leaf.origin is Origin.HELD and moved(refilled):
                is_no_result = _is_fill(usual[key], refilled[key])
            elif moved(later):
                is_no_result = _is_timestamp(usual[key], later[key])
            else:
                is_no_result = moved(slower)  # a duration
            if is_no_result:
                self.dropped.add(key)
        trial.drop(self.dropped)


def _is_numbers(leaf: Leaf) -> bool:
    """One Python float, or a list of them."""
    return (leaf.dtype == "float64" and not leaf.shape) or leaf.dtype == "list of float64"


def _looks_measured(key: Key, leaf: Leaf) -> bool:
    file, _, line = leaf.where.rpartition(":")
    code = linecache.getline(file, int(line)) if line.isdecimal() else ""
    return bool(_MEASURED.search(f"{key.name} {code.partition('#')[0]}"))


def _is_fill(a: Leaf, b: Leaf) -> bool:
    """Whether they differ only where they hold the two bytes that memory was filled with."""
    import numpy as np

    if a.data is None or b.data is None or a.type != b.type:
        return True
    x, y = np.frombuffer(a.data, np.uint8), np.frombuffer(b.data, np.uint8)
    return bool(((x == y) | ((x ^ y == 255) & ((x == 0) | (y == 0)))).all())


def _is_timestamp(a: Leaf, b: Leaf) -> bool:
    """Whether it moved just as far as the clock did, in some unit."""
    from pytest_gpudet._values.distance import is_numeric, numbers

    if a.data is None or b.data is None or a.type != b.type or not is_numeric(a.dtype):
        return False
    steps = [y - x for x, y in zip(numbers(a), numbers(b), strict=True)]
    units = (_LATER * 1000**power for power in range(4))
    return any(
        all(((abs(x - unit) < unit / 1000) | (x == 0)).all() for x in steps) for unit in units
    )
