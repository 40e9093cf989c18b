"""Gather the readings of a test's checks over its runs, and find those near their limits."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._margins import hooks
from pytest_gpudet._margins.advice import Advice, advise
from pytest_gpudet._margins.listening import Readings, Site
from pytest_gpudet._margins.margin import BINS, DECADES, Margin
from pytest_gpudet._margins.readings import Reading
from pytest_gpudet._margins.tails import Tail
from pytest_gpudet._runs.trials import Runner, Trial
from pytest_gpudet._values.checks import Check

_MOST_KEPT = 4000  # readings of one check. After those, only one that is the worst so far
_ROUNDED = 1.02  # a check that computes in half precision may pass at this margin
_NEAR_ONE = 1.001  # a bound up to this is 1, with room for rounding
_RISK = 1e-4  # the chance of failing, at each seed, from which a check deserves advice
_NARROW = 0.02  # the width of a tail that ends at a hard limit, as that of a probability does
_FEW = 50  # seeds, in which a heavy tail may yet look light


@dataclass
class _History:
    """The worst reading of one check at each seed."""

    by_seed: dict[int, Reading] = field(default_factory=dict)
    seeds: int = 0
    worst: float = 0.0
    spread: float = 0.0
    decides: bool = False  # it has been within its limit, or was the last before a failure
    was_ignored: bool = False  # a run passed though it was beyond its limit
    _latest: tuple[int, float, float] = (-1, 0.0, 0.0)  # a seed, and its least and largest margin

    def add(self, seed: int, reading: Reading) -> None:
        latest, low, high = self._latest
        if seed != latest:
            self.seeds += seed not in self.by_seed
            low = high = reading.margin
        low, high = min(low, reading.margin), max(high, reading.margin)
        self._latest, self.spread = (seed, low, high), max(self.spread, high - low)
        if seed in self.by_seed:
            self.by_seed[seed] = self.by_seed[seed].joined(reading)
        elif len(self.by_seed) < _MOST_KEPT or reading.margin > self.worst:
            self.by_seed[seed] = reading
        self.worst = max(self.worst, reading.margin)

    @property
    def varies(self) -> bool:
        return any(each.margin < self.worst for each in self.by_seed.values())

    @property
    def is_guard(self) -> bool:
        """Whether it compares integers that no seed changes, as a check of a shape does."""
        are_integers = all(each.sides and not each.epsilon for each in self.by_seed.values())
        return are_integers and self.worst <= 1 and not self.varies

    def closest(self) -> tuple[int, Reading]:
        return max(self.by_seed.items(), key=lambda pair: pair[1].margin)


class Meter:
    """Wraps a runner, and measures the checks of its runs."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._histories: dict[Site, _History] = {}
        self._readings: Readings | None = None  # of the run in progress
        self._first: tuple[int, object, dict[Site, Reading]] | None = None  # seed and data
        self.unread: set[str] = set()
        self.raised = 0  # runs
        self.has_data = False
        self.varies_by_seed = self.varies_at_one_seed = False

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        heard = self._readings = Readings()
        try:
            with hooks.enabled():
                trial = self._run(conditions, reference, last=last)
        finally:
            self._readings = None
        heard = trial.readings or heard  # a program's checks are made in another process
        self.unread |= heard.unread
        self.raised += trial.error is not None
        if not trial.skipped or trial.error:
            self._file(conditions.seed, heard.by_site, passed=trial.error is None)
            self._compare_data(conditions.seed, trial, heard.by_site)
        return trial

    def hear(self, check: Check) -> None:
        if self._readings is not None:
            self._readings.hear(check)

    def _file(self, seed: int, readings: dict[Site, Reading], *, passed: bool) -> None:
        last = next(reversed(readings), None)
        for site, reading in readings.items():
            history = self._histories.get(site) or self._histories.setdefault(site, _History())
            history.decides |= reading.margin <= _ROUNDED or (site == last and not passed)
            if passed and reading.margin > 1:
                history.was_ignored |= reading.margin > _ROUNDED
                reading = reading._replace(margin=1.0)
            history.add(seed, reading)

    def _compare_data(self, seed: int, trial: Trial, readings: dict[Site, Reading]) -> None:
        self.has_data |= bool(readings or trial.values)
        self._first = first_seed, result, first = self._first or (seed, trial.result, readings)
        if seed == first_seed or not self.varies_by_seed:
            # A check that only one run makes, as in a cached function, is no difference in data.
            differs = trial.result != result or any(
                readings.get(x, y) != y for x, y in first.items()
            )
            self.varies_at_one_seed |= differs and seed == first_seed
            self.varies_by_seed |= differs and seed != first_seed

    def _checks(self) -> Iterator[tuple[Site, _History]]:
        """Yield the checks that fail the test if they go beyond their limits.

        A negated check does not, nor one that is expected to raise or that chooses a branch.
        """
        for site, history in self._histories.items():
            if history.decides and not history.was_ignored and not history.is_guard:
                yield site, history

    def has_failed(self) -> bool:
        return any(history.worst > 1 for _, history in self._checks())

    def nearest(self) -> float:
        """Return the worst margin of the checks that have held, and whose margin may yet grow."""
        nearest = 0.0
        for _, history in self._checks():
            if nearest < history.worst <= 1:
                tail = Tail.of([each.margin for each in history.by_seed.values()])
                if tail.width > _NARROW or (history.seeds < 2 * _FEW and history.varies):
                    nearest = history.worst
        return nearest

    def risk(self, doubt: float) -> float:
        """Forecast the highest chance of failing per seed, among the checks that have passed."""
        held = (list(x.by_seed.values()) for _, x in self._checks() if x.worst <= 1)
        return max((_risk(each, doubt) for each in held), default=0.0)

    def margins(self) -> list[Margin]:
        """Return a margin for each line and tolerance, the closest first."""
        groups: dict[object, list[tuple[Site, _History]]] = {}
        for site, history in self._checks():
            key = site.stack[-1], site.function, site.instruction, history.closest()[1].tolerance
            groups.setdefault(key, []).append((site, history))
        return sorted(map(self._margin, groups.values()), key=lambda each: -each.worst)

    def _margin(self, group: list[tuple[Site, _History]]) -> Margin:
        site, history = max(group, key=lambda pair: pair[1].worst)
        by_seed: dict[int, Reading] = {}
        for _, each in group:
            for seed, reading in each.by_seed.items():
                by_seed[seed] = by_seed[seed].joined(reading) if seed in by_seed else reading
        readings = list(by_seed.values())
        at_risk = history.worst > 1 or _is_forecast_to_fail(readings)
        advice = Advice(None, "")
        if at_risk and self.varies_by_seed:
            with suppress(ArithmeticError):  # errors at the very ends of the floats
                advice = advise(readings)
        return Margin(
            site.stack[-1],
            site.function,
            history.worst,
            history.closest()[0],
            max(len(by_seed), history.seeds),
            at_risk,
            *advice,
            _histogram(each.margin for each in readings),
            site.stack[0] if site.stack[0] != site.stack[-1] else None,
            max(each.spread for _, each in group),
        )


def _risk(readings: list[Reading], doubt: float = 0.0) -> float:
    tail = Tail.of([each.margin for each in readings])
    # Where a sum may cancel, the width is 1, however light a small sample looks.
    gain = _gain_near_zero(readings) if len(readings) < 4 * _FEW else 0
    if gain > 20 or (gain > 2 and len(readings) < _FEW and tail.width > 0.2):
        tail = tail._replace(width=max(tail.width, 1))
    risk = tail.chance_above(1.0, doubt)
    if risk and all(each.tolerance and each.tolerance.absolute for each in readings):
        # However near to zero an element comes, it fails only with an error above that part.
        shares = [x.error / x.tolerance.absolute for x in readings if x.tolerance]
        return min(risk, Tail.of(shares).chance_above(1.0, doubt))
    return risk


def _gain_near_zero(readings: list[Reading]) -> float:
    """Return the worst margin, divided by that of the largest error at the largest value."""
    worst = max(readings, key=lambda each: each.margin)
    size, error = max(each.size for each in readings), max(each.error for each in readings)
    return worst.margin * worst.tolerance.at(size) / error if worst.tolerance and error else 0.0


def _is_forecast_to_fail(readings: list[Reading]) -> bool:
    if all(each.sides and _is_bound_by_one(*each.sides) for each in readings):
        return False  # a probability or a cosine comes ever nearer to 1, and never passes it
    tail = Tail.of([each.margin for each in readings])
    is_near = len(tail.top) > 5 and tail.top[0] > 0.25 and tail.width > _NARROW
    return is_near and _risk(readings) >= _RISK


def _is_bound_by_one(small: float, large: float) -> bool:
    """Tell whether a side is 1 or -1, or lies just beyond that to allow for rounding."""
    return 1 in (abs(small), abs(large)) or any(1 < x <= _NEAR_ONE for x in (-small, large))


def _histogram(margins: Iterable[float]) -> tuple[int, ...]:
    counts, (low, high) = [0] * BINS, DECADES
    for margin in margins:
        place = (math.log10(margin) - low) / (high - low) if margin else 0
        counts[min(max(math.ceil(place * BINS) - 1, 0), BINS - 1)] += 1
    return tuple(counts)
