"""A test that asks nothing of us. pytest runs it; we seed it, and say how to repeat a failure."""

from typing import Any

import pytest

from pytest_gpudet._core.seeds import derive
from pytest_gpudet._harness import active, annotate
from pytest_gpudet._harness.session import Session


class Plain:
    """Made for every test in the suite, so it does the least that it can."""

    __slots__ = ("_item", "_outer", "_record", "_seed", "_seeded", "_session")

    def __init__(self, session: Session, item: pytest.Item) -> None:
        self._session, self._item = session, item
        name, given = session.names.of(item), session.options.test_seed
        self._seed = derive(session.base_seed, name.stable) if given is None else given
        self._record: dict[str, Any] | None = None
        self._outer, active.run = active.run, None  # this pytest may be running within a test
        self._seeded = session.isolation.begin(item, self._seed, given is not None)
        if self._seeded:
            session.trail.leave(
                item.nodeid, self._seed, session.commands.quick(item, name.argument)
            )

    def end(self) -> None:
        active.run = self._outer
        self._session.isolation.end()

    def annotate(self, report: pytest.TestReport) -> None:
        failed = report.outcome == "failed"
        if not (failed or self._record or self._session.options.report):
            return
        if self._record is None:
            self._record = annotate.new_record(report.nodeid, self._seed if self._seeded else None)
        if failed and self._seeded:
            annotate.add_text(report, self._explain(report, self._record))
        annotate.add_properties(report, self._record)
        if report.when == "teardown":
            setattr(report, annotate.RECORD, self._record)

    def _explain(self, report: pytest.TestReport, record: dict[str, Any]) -> str:
        session = self._session
        left_alone = session.isolation.left_alone()
        session.commands.refresh()
        scope = annotate.reproducing_scope(self._item, left_alone)
        record["reproduce"] = record["reproduce"] or str(session.commands.for_test(scope))
        notes = annotate.pin_notes(left_alone)
        crash = getattr(report.longrepr, "reprcrash", None)
        if "cuda" in getattr(crash, "message", "").lower():
            # Asking is safe only now: for a test that never used a GPU, it would start CUDA.
            session.devices.check(session.devices.pool[:1], report.nodeid)
            notes += filter(None, [session.devices.broken])
        footer = annotate.footer(self._seed, session.base_seed, record["reproduce"])
        return "\n".join([*notes, footer])
