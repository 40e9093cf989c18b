"""The values that shared fixtures record, which count for each test that uses them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._libraries import problems
from pytest_gpudet._values import active

if TYPE_CHECKING:
    from pytest_gpudet._values.recorder import Values


class FixtureValues:
    def __init__(self) -> None:
        self.wanted = False  # some test's values will be compared
        self._by_fixture: dict[object, Values] = {}  # of its latest build

    @contextmanager
    def recording(self, fixturedef: object | None) -> Iterator[None]:
        """Capture what a fixture records in its setup (or, with None, in its teardown)."""
        if not self.wanted:
            with active.As(None):
                yield
            return
        from pytest_gpudet._values.run import Run

        if active.run is not None:
            active.run.hear_children()
        run = Run(0)
        run.is_fixture = True
        with active.As(run):
            yield
        run.hear_children()
        if fixturedef is not None:
            self._by_fixture.pop(fixturedef, None)
        if (values := run.values()) and fixturedef is not None:
            self._by_fixture[fixturedef] = values
        elif values:
            problems.listener(
                f"gpudet cannot compare {next(iter(values))}, which a shared fixture recorded "
                "during its teardown."
            )

    def of(self, item: pytest.Item) -> "list[Values]":
        if not self._by_fixture:
            return []
        used = sorted(compat.fixtures_in_use(item).items())
        return [self._by_fixture[each] for _, each in used if each in self._by_fixture]
