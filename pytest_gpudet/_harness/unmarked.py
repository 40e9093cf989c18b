"""Tests that pytest runs as usual. gpudet only seeds them, and annotates their failures."""

from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._values import active

if TYPE_CHECKING:
    from pytest_gpudet._report.result import Result


class UnmarkedTests:
    """Every test of every suite pays for this code, so it does as little as possible."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._overrides_suite = session.options.test_seed is not None
        self._gap = neighbours.GapBetweenTests(session.config)
        self._prepared: dict[pytest.Item, tuple[int, bytes]] = {}
        self._item: pytest.Item | None = None
        self._seed: int | None = None
        self._result: Result | None = None

    def prepare(self, items: list[pytest.Item]) -> None:
        """Work out all seeds and notes in one loop, which is faster than doing so between tests."""
        self._prepared = {item: self._seed_and_note(item) for item in items}

    def _seed_and_note(self, item: pytest.Item) -> tuple[int, bytes]:
        session = self._session
        name = session.names.of(item)
        seed, command = session.seed_for(name), session.commands.quick(item, name.argument)
        return seed, session.note.encode(item.nodeid, seed, command)

    def begin(self, item: pytest.Item) -> None:
        seed, note = self._prepared.get(item) or self._seed_and_note(item)
        self._item, self._seed, self._result = item, None, None
        active.parting = None
        if self._session.isolation.begin(item, seed, self._overrides_suite):
            self._seed = seed
            self._session.note.leave(note)

    def end(self, following: pytest.Item | None) -> None:
        """End a test. `following` is the test that runs next, if that is certain."""
        self._item = None
        # Restoring the generators is half of the cost, and matters only if another hook can see
        # them.
        if following is not None and following in self._prepared and self._gap.is_empty():
            self._session.isolation.end_before(following)
        else:
            self._session.isolation.end()

    def annotate(self, report: pytest.TestReport) -> None:
        session = self._session
        if self._item is None or not (report.failed or self._result or session.options.lists_tests):
            return
        from pytest_gpudet._harness.results import annotate
        from pytest_gpudet._report.result import Result
        from pytest_gpudet._report.text import explanation

        self._result = self._result or Result(report.nodeid, session.base_seed, self._seed)
        if report.failed and self._seed is not None:
            with contained("explain the failure"):
                self._result = self._explained(self._item, report, self._result)
                annotate.add_text(report, explanation(self._result))
        if report.when == "teardown":
            annotate.attach(report, self._result)
        else:
            annotate.add_properties(report, self._result)

    def _explained(
        self, item: pytest.Item, report: pytest.TestReport, result: "Result"
    ) -> "Result":
        from pytest_gpudet._report.result import SuiteSeeded

        session, broken = self._session, None
        inheritance = session.isolation.inheritance()
        scope = inheritance.scope(item)
        env = session.isolation.builds.variables(item) if scope is item else {}
        session.commands.refresh()
        crash = getattr(report.longrepr, "reprcrash", None)
        if "cuda" in getattr(crash, "message", "").lower():
            # Asking is safe only now: for a test that never used a GPU, it would start CUDA.
            session.devices.check(session.devices.pool[:1], report.nodeid)
            broken = session.devices.broken
        return replace(
            result,
            parting=active.parting and active.parting.shortened(session.names.shorten),
            suite_seeded=tuple(SuiteSeeded(*each) for each in inheritance.described()),
            remarks=(broken,) if broken else (),
            reproduce=result.reproduce or str(session.commands.for_test(scope, env=env)),
        )
