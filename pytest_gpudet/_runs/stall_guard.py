"""Delaying PyTorch's streams needs a dispatch mode, under which a few ops behave differently."""

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.trials import Runner, Trial

_TURNS = 8


class StallGuard:
    """A runner that does not blame the test for that. It repeats such a run without delays."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._ours: dict[object, bool] = {}  # for each result, whether being seen explains it

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        trial = self._run(conditions, reference, last=last)
        if reference is None or reference.conditions.stall or reference.error is not None:
            return trial
        if not (trial.ops_were_seen and trial.fails(reference)):
            return trial
        if trial.result not in self._ours:
            self._ours[trial.result] = self._follows_watching(trial)
        if self._ours[trial.result]:
            return self._run(conditions._replace(stall=None), reference, last=last)
        return trial

    def _follows_watching(self, trial: Trial) -> bool:
        """Return True if the result appears whenever ops are watched, even with no delay."""
        for turn in range(_TURNS):
            seen = turn.bit_count() % 2 == 0
            other = self._run(trial.conditions._replace(stall="neither" if seen else None), trial)
            if (other.result == trial.result) != seen:
                return False
        return True
