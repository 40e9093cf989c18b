"""Choose how many seeds a test gets: few if its checks are far from failing."""

from collections.abc import Callable
from dataclasses import replace

from pytest_gpudet._margins.advice import FEWEST_SEEDS
from pytest_gpudet._margins.margin import Margins
from pytest_gpudet._margins.meter import Meter
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.rates import SeedTally
from pytest_gpudet._runs.repeats import repeat, sweep
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import FreshRunner, Halt

_SAME_DATA = 8  # seeds after which data that never varied are taken to be fixed
_STEP = 10  # seeds between forecasts
_WORTH_A_SEED = 6e-5  # the forecast chance of a failure
_DOUBT = 4.5  # over the root of the seeds: the standard errors by which a tail may be wider
_NEAR = ((0.15, 60), (0.35, 1000))  # a margin that varies and exceeds the first gets so many seeds
_FOR_ADVICE = 400  # seeds, for a check that has failed


class Search:
    """A sweep that ends once further seeds would add no information."""

    def __init__(self, meter: Meter, has_time: Callable[[], bool]) -> None:
        self._meter, self._has_time = meter, has_time
        self._failed_at: int | None = None  # the number of seeds when a check was first seen to
        self.cut_short = False

    def __call__(self, fresh: FreshRunner, schedule: Schedule, seed: int, most: int) -> Findings:
        # Repeats go on after a difference, to show how much of a tolerance the difference uses.
        meter, schedule = self._meter, replace(schedule, may_differ=True)
        findings = sweep(meter, fresh, schedule, seed, most, last=False, goes_on=self._goes_on)
        is_over = findings.halted or self.cut_short
        if meter.varies_by_seed and schedule.runs == 1 and not is_over:
            return self._once_more(fresh, replace(schedule, processes=0), seed, findings)
        return findings

    def _goes_on(self, tally: SeedTally) -> bool:
        if not self._is_needed(tally.seeds + 1, self._meter.raised):
            return False
        self.cut_short = not self._has_time()
        return not self.cut_short

    def _is_needed(self, seeds: int, failures: int) -> bool:
        meter = self._meter
        if seeds >= _SAME_DATA and meter.has_data and not meter.varies_by_seed:
            return False
        if seeds < FEWEST_SEEDS or seeds % _STEP:
            return True
        if meter.has_failed():
            self._failed_at = self._failed_at or seeds
            # The last quarter of the seeds validates the suggestion, so it must come after the
            # failure.
            wanted = max(_FOR_ADVICE, self._failed_at * 4 / 3)
            if seeds < wanted and failures < seeds / 2:
                return True
        if failures >= seeds / 2:
            return False
        nearest = meter.nearest()
        is_near = any(nearest > margin and seeds < wanted for margin, wanted in _NEAR)
        return is_near or meter.risk(_DOUBT / seeds**0.5) >= _WORTH_A_SEED

    def _once_more(
        self, fresh: FreshRunner, schedule: Schedule, seed: int, findings: Findings
    ) -> Findings:
        """Run the first seed again, to check that the data depend only on the seed."""
        try:
            again = repeat(self._meter, fresh, schedule, seed)
        except Halt:
            return findings
        except KeyboardInterrupt:
            if not findings.failed:
                raise
            return findings.interrupt()
        if again.failed and not findings.failed:
            return replace(again, varies=True, other_seeds=findings.other_seeds)
        return findings


def conclude(meter: Meter, findings: Findings, *, cut_short: bool = False) -> Margins:
    """Return what a sweep has shown of a test's checks."""
    seeds = 1 + (findings.other_seeds.seeds if findings.other_seeds else 0)
    checks, unread = tuple(meter.margins()), tuple(sorted(meter.unread))
    margins = Margins(checks, seeds, "seeded", unread, cut_short)
    if meter.varies_at_one_seed:
        return margins._replace(data="unseeded")
    if seeds > 1 and meter.has_data and not meter.varies_by_seed:
        return margins._replace(data="fixed")
    return margins
