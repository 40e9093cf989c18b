"""Rule out several experiments together, since each fresh process takes a second or more."""

from pytest_gpudet._conditions.conditions import moved
from pytest_gpudet._conditions.memory import NO_SMALL_BLOCK_CACHE
from pytest_gpudet._diagnosis.experiments.fresh_process import CuredBy, ReadOnce
from pytest_gpudet._diagnosis.lab import Conclusion, Experiment, Lab, results, varies
from pytest_gpudet._runs.schedule import FILLS
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._seeding.seeds import hash_seed

_PROCESSES = 4  # that must agree with the controls


class Screened:
    """Rows that are tried only if all of their changes, made at once, change something."""

    def __init__(self, *rows: Experiment) -> None:
        self._rows = rows
        self._env = dict(NO_SMALL_BLOCK_CACHE)
        for row in rows:
            self._env |= row.env if isinstance(row, CuredBy) else {}

    def __call__(self, lab: Lab) -> Conclusion | None:
        rows = self._rows
        if any(map(varies, lab.fresh_controls())):
            if not self._is_cured(lab):
                # What was read once does not stop a variation. It shifts the whole sequence.
                a, b = map(results, lab.fresh_controls())
                rows = tuple(row for row in rows if isinstance(row, ReadOnce) and a != b)
        elif not self._is_moved(lab):
            return None
        return next(filter(None, (row(lab) for row in rows)), None)

    def _is_cured(self, lab: Lab) -> bool:
        control = max(lab.fresh_controls(), key=varies)
        runs = [lab.base()._replace(host_fill=FILLS[0])] * len(control)
        trials = lab.fresh(lab.process(env=self._env), runs)
        return not varies(trials) or (varies(control[1:]) and not varies(trials[1:]))

    def _is_moved(self, lab: Lab) -> bool:
        usual = lab.view([lab.control().first])

        def unusual(trials: list[Trial]) -> bool:
            return any(lab.view([trial]) != usual for trial in trials)

        def changed(n: int) -> list[Trial]:
            start = moved(lab.simulated_clock()._replace(entropy=0), n)
            process = lab.process(
                hash_seed=hash_seed(lab.findings.seed, n), env=self._env, start=start
            )
            return lab.fresh(process, [lab.base()._replace(host_fill=byte) for byte in FILLS[:3]])

        if lab.varies or any(map(unusual, lab.fresh_controls())):
            return True
        return any(unusual(changed(n + 1)) for n in range(_PROCESSES))
