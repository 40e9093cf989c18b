"""The tests that ask nothing of us. pytest runs them; we seed them, and explain their failures."""

from typing import Any

import pytest

from pytest_gpudet._harness.results import annotate
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._values import active


class PlainTests:
    """This is what installing us costs each test, so it does the least that it can."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._asks = session.options.test_seed is not None
        self._prepared: dict[pytest.Item, tuple[int, bytes]] = {}
        self._item: pytest.Item | None = None
        self._seed: int | None = None
        self._record: dict[str, Any] | None = None
        self._outer: active.Run | None = None

    def prepare(self, items: list[pytest.Item]) -> None:
        """In one tight loop, which is faster than the same work between tests."""
        self._prepared = {item: self._seed_and_crumb(item) for item in items}

    def _seed_and_crumb(self, item: pytest.Item) -> tuple[int, bytes]:
        session = self._session
        name = session.names.of(item)
        seed, command = session.seed_for(name), session.commands.quick(item, name.argument)
        return seed, session.trail.crumb(item.nodeid, seed, command)

    def begin(self, item: pytest.Item) -> None:
        seed, crumb = self._prepared.get(item) or self._seed_and_crumb(item)
        self._item, self._seed, self._record = item, None, None
        self._outer, active.run = active.run, None  # this pytest may be running within a test
        if self._session.isolation.begin(item, seed, self._asks):
            self._seed = seed
            self._session.trail.leave(crumb)

    def end(self) -> None:
        self._item, active.run = None, self._outer
        self._session.isolation.end()

    def annotate(self, report: pytest.TestReport) -> None:
        wanted = report.failed or self._record or self._session.options.report
        if self._item is None or not wanted:
            return
        if self._record is None:
            self._record = annotate.new_record(report.nodeid, self._seed)
        if report.failed and self._seed is not None:
            annotate.add_text(report, self._explain(self._item, report, self._record))
        annotate.add_properties(report, self._record)
        if report.when == "teardown":
            setattr(report, annotate.RECORD, self._record)

    def _explain(self, item: pytest.Item, report: pytest.TestReport, record: dict[str, Any]) -> str:
        session = self._session
        left_alone = session.isolation.left_alone()
        session.commands.refresh()
        scope = annotate.reproducing_scope(item, left_alone)
        record["reproduce"] = record["reproduce"] or str(session.commands.for_test(scope))
        notes = annotate.pin_notes(left_alone)
        crash = getattr(report.longrepr, "reprcrash", None)
        if "cuda" in getattr(crash, "message", "").lower():
            # Asking is safe only now: for a test that never used a GPU, it would start CUDA.
            session.devices.check(session.devices.pool[:1], report.nodeid)
            notes += filter(None, [session.devices.broken])
        footer = annotate.footer(self._seed, session.base_seed, record["reproduce"])
        return "\n".join([*notes, footer])
