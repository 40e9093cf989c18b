"""Tell apart the builds of a wider fixture, so that one which is built again draws anew.

So does one that is built on another xdist worker, since it may draw a port or a folder's name.
"""

import os
import re
from typing import Any

import pytest

# With these, a test runs alone as it ran in its suite.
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
        self._parameters: dict[str, set[str]] = {}  # that each fixture's latest build rests on
        self._counts: dict[str, tuple[int, object]] = {}  # and the test that it was built for
        self._rebuilt: dict[str, int] = {}  # the fixtures whose latest build drew other numbers

    def name(self, label: str, fixturedef: Any, request: Any, test: object) -> tuple[str, int]:
        """The name from which this build's seed is derived, and how many like it came before.

        `label` names the fixture, its scope and its own parameter. That is the whole name of the
        first build with the first parameters.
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
        """Return what makes another process draw as this worker, once a fixture has drawn."""
        return {WORKER: self.worker} if self.worker and (always or self._worker_matters) else {}

    def variables(self, item: pytest.Item) -> dict[str, str]:
        """Return what makes another process give this test's fixtures the same numbers."""
        names = getattr(item, "fixturenames", ()) if self._rebuilt else ()
        counts = [f"{name}={self._rebuilt[name]}" for name in names if name in self._rebuilt]
        return {REBUILT: ",".join(counts)} if counts else {}
