"""End each run of a diagnosis at the first optimizer step that differed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import FreshRunner, Halt, Process, Runner, Trial
from pytest_gpudet._values.training.steps import up_to


class Cut:
    """Wraps a program's two runners. The steps up to `last` are their trials' only values."""

    def __init__(self, run: Runner, fresh: FreshRunner, last: int) -> None:
        self._run, self._fresh, self._last = run, fresh, last

    def run(self, conditions: Conditions, reference: Trial | None = None, **_: bool) -> Trial:
        trial = self._run(self._cut(conditions), reference)
        return replace(trial, conditions=conditions)

    def fresh(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        trials = self._fresh(process, list(map(self._cut, runs)), reference)
        return [replace(x, conditions=x.conditions._replace(last_step=None)) for x in trials]

    def _cut(self, conditions: Conditions) -> Conditions:
        return conditions._replace(last_step=None if conditions.instruments.whole else self._last)

    def shortened(self, findings: Findings) -> Findings:
        """The findings as if their runs had ended there. This makes one run, to time it."""
        first, last = (
            replace(each, values=up_to(each.values, self._last))
            for each in (findings.first, findings.last)
        )
        with suppress(Halt):
            last.seconds = self.run(first.conditions, first).seconds
        return replace(findings, first=first, last=last)
