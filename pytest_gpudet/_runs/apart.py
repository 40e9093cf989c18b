"""Give each run of a test a fresh process, where it cannot run twice in one."""

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.trials import FreshRunner, Process, Trial


class Apart:
    """A runner that gives each run a process of its own. The first run has been made already."""

    def __init__(self, fresh: FreshRunner, hash_seed: int, first: Trial) -> None:
        self._fresh, self._process, self._made = fresh, Process(hash_seed), [first]

    def __call__(self, conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
        if self._made:
            return self._made.pop()
        return self._fresh(self._process, [conditions], reference)[0]
