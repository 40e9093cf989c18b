"""A program is meant to run once in a process, so what one run leaves to the next is no fault."""

from contextlib import suppress

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Trial


def carries_state(fresh: FreshRunner, hash_seed: int, findings: Findings) -> bool:
    """Whether the failure came only from running again in one process, as a new one shows."""
    if not findings.varies or findings.last.process:
        return False
    with suppress(Halt):
        runs = [findings.first.conditions] * findings.runs
        trials = fresh(Process(hash_seed), runs)
        first, last = trials[0], trials[-1]
        if findings.last.error is not None:
            return first.error is None and last.error is not None
        return (first.result, last.result) == (findings.first.result, findings.last.result)
    return False


class Apart:
    """A runner that gives each run a process of its own. The first run has been made already."""

    def __init__(self, fresh: FreshRunner, hash_seed: int, first: Trial) -> None:
        self._fresh, self._process, self._made = fresh, Process(hash_seed), [first]

    def __call__(
        self, conditions: Conditions, reference: Trial | None = None, *, last: bool = False
    ) -> Trial:
        if self._made:
            return self._made.pop()
        return self._fresh(self._process, [conditions], reference)[0]
