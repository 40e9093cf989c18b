"""Tell apart the builds of a wider fixture, so that one which is built again draws anew."""

import os
import re
from typing import Any

import pytest

REBUILT = "GPUDET_REBUILT"  # such as "db=2", for a test that is to run alone as it ran in its suite


class Builds:
    def __init__(self, *, by_parameters: bool, by_count: bool) -> None:
        self._by_parameters, self._by_count = by_parameters, by_count
        given = re.findall(r"([^,=]+)=([0-9]{1,9})", os.environ.get(REBUILT, ""))
        self._given = {name: int(count) for name, count in given}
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
        count, earlier_test = self._counts.get(label, (-1, None))
        count += count < 0 or earlier_test is not test  # the runs of one test must draw alike
        self._counts[label] = count, test
        self._rebuilt.pop(fixture, None)
        count = self._given.get(fixture, count) if self._by_count else 0
        return (f"{label} build {count}" if count else label), count

    def drew(self, fixture: str, count: int) -> None:
        if count:
            self._rebuilt[fixture] = count

    def variables(self, item: pytest.Item) -> dict[str, str]:
        """What makes another process give this test's fixtures the numbers that they have here."""
        names = getattr(item, "fixturenames", ()) if self._rebuilt else ()
        counts = [f"{name}={self._rebuilt[name]}" for name in names if name in self._rebuilt]
        return {REBUILT: ",".join(counts)} if counts else {}
