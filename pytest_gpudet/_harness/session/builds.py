"""Distinguish the builds of a shared fixture, so that each draws new random numbers.

That includes builds on other xdist workers, since a fixture may draw a port or a folder name.
"""

import os
import re
from typing import Any

import pytest

# These variables let a test run alone with the numbers that it had in its suite.
REBUILT = "GPUDET_REBUILT"  # such as "db=2"
WORKER = "GPUDET_WORKER"  # such as "gw3"


class Builds:
    def __init__(self, worker: str | None, *, by_parameters: bool, by_count: bool) -> None:
        """Without `by_count`, the builds with the same parameters draw alike, on any worker."""
        self._by_parameters, self._by_count = by_parameters, by_count
        worker = os.environ.get(WORKER) or worker
        self.worker = worker if by_count and worker != "gw0" else None
        """None for the first worker, which draws as a pytest without workers does."""
        self._worker_matters = False
        self._parameters: dict[str, set[str]] = {}  # that each fixture's latest build depends on
        self._counts: dict[str, tuple[int, object]] = {}  # and the test that it was built for
        self._rebuilt: dict[str, int] = {}  # the fixtures whose latest build drew other numbers

    def name(self, label: str, fixturedef: Any, request: Any, test: object) -> tuple[str, int]:
        """Return the name that this build's seed is derived from, and the count of earlier builds.

        `label` names the fixture, its scope and its own parameter. The first build with the first
        parameters has just that name.
        """
        fixture = fixturedef.argname
        inherited = {x for each in fixturedef.argnames for x in self._parameters.get(each, ())}
        own = {f"{fixture}[{request.param_index}]"} if request.param_index else set()
        self._parameters[fixture] = inherited | own
        if self._by_parameters:
            label = " ".join([label, *sorted(inherited)])
        if self.worker:
            label += f" on {self.worker}"
        count, earlier_test = self._counts.get(label, (-1, None))
        count += count < 0 or earlier_test is not test  # the runs of one test must draw alike
        self._counts[label] = count, test
        self._rebuilt.pop(fixture, None)
        given = dict(re.findall(r"([^,=]+)=([0-9]{1,9})", os.environ.get(REBUILT, "")))
        count = int(given.get(fixture, count)) if self._by_count else 0
        return (f"{label} build {count}" if count else label), count

    def drew(self, fixture: str, count: int) -> None:
        self._worker_matters = True
        if count:
            self._rebuilt[fixture] = count

    def worker_variable(self, *, always: bool = False) -> dict[str, str]:
        """Return the variable that makes another process draw like this worker, if needed."""
        return {WORKER: self.worker} if self.worker and (always or self._worker_matters) else {}

    def variables(self, item: pytest.Item) -> dict[str, str]:
        """Return the variables that give this test's fixtures the same numbers elsewhere."""
        names = getattr(item, "fixturenames", ()) if self._rebuilt else ()
        counts = [f"{name}={self._rebuilt[name]}" for name in names if name in self._rebuilt]
        return {REBUILT: ",".join(counts)} if counts else {}
