"""A program is meant to run once in a process, so what one run leaves to the next is no fault."""

from contextlib import suppress

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Trial
from pytest_gpudet._values.difference import differences
from pytest_gpudet._values.recorder import same_values
from pytest_gpudet._values.steps import first_difference, up_to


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
        pairs = (first, findings.first), (last, findings.last)
        if step := first_difference(findings.first.values, findings.last.values):
            # Times have not been taken out of the other values.
            return all(same_values(up_to(a.values, step), up_to(b.values, step)) for a, b in pairs)
        return all(a.result == b.result for a, b in pairs)
    return False


def why_apart(findings: Findings) -> str:
    """Tells the user what went wrong in one process, and what is done about it."""
    last = findings.last
    if last.error is None:
        what = f"gave other bits in {next(differences(findings.first.values, last.values)).key}"
    else:
        texts = [each.longreprtext.strip() for each in last.details.reports if each.failed]
        what = f"failed ({(texts[0] if texts else last.error).splitlines()[-1][:200]})"
    return (
        f"gpudet: run {findings.runs} {what}, but only because it shared a process with run 1. So "
        "each further run had a fresh process, which takes longer."
    )


class Apart:
    """A runner that gives each run a process of its own. The first run has been made already."""

    def __init__(self, fresh: FreshRunner, hash_seed: int, first: Trial) -> None:
        self._fresh, self._process, self._made = fresh, Process(hash_seed), [first]

    def __call__(self, conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
        if self._made:
            return self._made.pop()
        return self._fresh(self._process, [conditions], reference)[0]
