"""Rule out several experiments together, since each fresh process takes a second or more."""

from collections.abc import Sequence

from pytest_gpudet._conditions.conditions import moved
from pytest_gpudet._conditions.memory import NO_SMALL_BLOCK_CACHE
from pytest_gpudet._diagnosis.experiments.fresh_process import CuredBy, ReadOnce
from pytest_gpudet._diagnosis.lab import Conclusion, Experiment, Lab, results, varies
from pytest_gpudet._runs.schedule import FILLS
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._seeding.seeds import hash_seed

_PROCESSES = 4  # that must agree with this one


class Screened:
    """Rows that are tried only if all of their changes, made at once, change something."""

    def __init__(self, *rows: Experiment, then: Sequence[Experiment]) -> None:
        """`then` follow those, unless the test fails alike in every process."""
        self._rows, self._then = rows, then
        self._env = dict(NO_SMALL_BLOCK_CACHE)
        for row in rows:
            self._env |= row.env if isinstance(row, CuredBy) else {}

    def __call__(self, lab: Lab) -> Conclusion | None:
        if not (lab.varies or self._is_moved(lab)):
            return None
        found = (row(lab) for row in (*self._rows_to_try(lab), *self._then))
        return next(filter(None, found), None)

    def _rows_to_try(self, lab: Lab) -> Sequence[Experiment]:
        if not any(map(varies, lab.fresh_controls())) or self._is_cured(lab):
            return self._rows
        # What was read once does not stop a variation. It shifts the whole sequence.
        a, b = map(results, lab.fresh_controls())
        return [row for row in self._rows if isinstance(row, ReadOnce) and a != b]

    def _is_cured(self, lab: Lab) -> bool:
        control = max(lab.fresh_controls(), key=varies)
        runs = [lab.base()._replace(host_fill=FILLS[0])] * len(control)
        trials = lab.fresh(lab.process(env=self._env), runs)
        return not varies(trials) or (varies(control[1:]) and not varies(trials[1:]))

    def _is_moved(self, lab: Lab) -> bool:
        """Whether a test that fails steadily here passes in some other process."""
        usual = lab.view([lab.control().first])

        def unusual(trials: list[Trial]) -> bool:
            return any(lab.view([trial]) != usual for trial in trials)

        def changed(n: int) -> list[Trial]:
            start = moved(lab.simulated_clock()._replace(entropy=0), n)
            process = lab.process(
                hash_seed=hash_seed(lab.findings.seed, n), env=self._env, start=start
            )
            return lab.fresh(process, [lab.base()._replace(host_fill=byte) for byte in FILLS[:3]])

        return unusual(lab.alone()) or any(unusual(changed(n + 1)) for n in range(_PROCESSES))
