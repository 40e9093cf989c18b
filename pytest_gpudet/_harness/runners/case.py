"""The state of one test that gpudet runs: its settings and its progress."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._devices.device import Device
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness import neighbours
from pytest_gpudet._harness.config.plan import Plan
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import Halt
from pytest_gpudet._values.recorder import Key

if TYPE_CHECKING:
    from pytest_gpudet._harness.runners.program import FreshProcesses, Program
    from pytest_gpudet._harness.session.state import Session
    from pytest_gpudet._margins.margin import Margins
    from pytest_gpudet._report.result import TraceCheck
    from pytest_gpudet._values.run import Run

PROGRAM = pytest.StashKey[Callable[["Case"], "Program"]]()
"""On the item of the `gpudet` command: makes the runner of its program."""
_EXTRA = "extra run {:,}, "
_PURPOSES = {"experiment": "to find the cause", "verification": "to try the reproduce command"}


class Case:
    """A plan being carried out: its seed, devices, schedule and remaining time."""

    def __init__(self, session: "Session", item: pytest.Item, plan: Plan) -> None:
        options = session.options
        self.session, self.item, self.plan = session, item, plan
        self.name = session.names.of(item)
        self.seed = session.seed_for(self.name) if plan.pinned_seed is None else plan.pinned_seed
        self.devices: Sequence[Device] = ()
        self.is_known = any(x in session.known for x in (self.name.stable, item.nodeid))
        self.schedule = Schedule(
            repeats=plan.repeats,
            devices=max(plan.devices, 1) if plan.across_devices else 1,
            processes=plan.processes,
            fill=plan.repeated,
            shake=options.shake,
            pin_entropy=options.pin_entropy,
            may_differ=self.is_known,
            lags_clock=options.audit,
        )
        self.runs_at_a_seed = self.schedule.runs + plan.processes + plan.second_interpreter
        self.total = (self.schedule.runs + plan.processes) * plan.seeds + plan.second_interpreter
        child = session.start.child
        self.requested = child is not None and child.is_target(self.name.stable)
        """A parent process has named the runs to make."""
        searches = options.rerun or options.diagnose or options.baseline or options.traces
        self.reruns = bool(self.total > 1 or searches or self.requested)
        """It may run more than once."""
        self.compares = self.reruns or plan.repeated
        self.takes_everything = self.compares and options.values != "auto"
        self.is_hypothesis_test = neighbours.is_hypothesis_test(item)
        self.is_program = PROGRAM in item.stash
        self.title = item.nodeid.rpartition("::")[0] if self.is_program else item.name
        self.program: Program | None = None  # its runner
        self.fresh: FreshProcesses  # which is given along with the runner
        # The values that turned out to be timings or scratch memory.
        self.dropped: Collection[Key] = ()
        self.around_setup: Callable[[Run], AbstractContextManager[object]] | None = None
        self.around_call: Callable[[Run], AbstractContextManager[object]] | None = None
        """What records the next run's set-up and call, and only that run's."""
        self.trace_check: TraceCheck | None = None
        self.first_seconds = 0.0  # that its first run took
        self.last_step: int | None = None  # the optimizer step at which a search ends its runs
        self.not_run_elsewhere: str | None = None  # why the second interpreter could not run it
        self.margins: Margins | None = None
        self.was_sanitized = self.sanitizer_found_fault = False
        self.budget, self.deadline = options.budget, math.inf
        self._searching = False
        self._inquiry_began = 0.0
        self._started = time.time()
        self._command: tuple[int, str] | None = None
        self.begin_stage("run", self.total)

    def seed_flag(self, seed: int) -> int | None:
        """Return the --gpudet-test-seed that a command needs for a run at this seed.

        The test's own seed follows from the base seed. But a command has no sweep and no reruns,
        and without those the suite or Hypothesis might do the seeding.
        """
        options = self.session.options
        taken_over = options.sweep is not None or (
            self.is_hypothesis_test and not self.plan.overrides_suite
        )
        return seed if seed != self.seed or (taken_over and self.plan.pinned_seed is None) else None

    def begin_stage(self, stage: str, total: int | None = None, done: int = 0) -> None:
        self.stage, self._count = stage, done
        self._label = f"{stage} {{:,}}" + (f" of {total:,}" if total else "")
        if stage in _PURPOSES:
            self._label = _EXTRA + _PURPOSES[stage]

    @contextmanager
    def aside(self, purpose: str) -> Iterator[None]:
        """Count the block's runs separately from the stage's, and show their purpose."""
        before = self._label, self._count
        self._label, self._count = _EXTRA + purpose, 0
        try:
            yield
        finally:
            self._label, self._count = before

    def begin_inquiry(self) -> None:
        """Start investigating a failure. The time also counts against the total budget."""
        self._searching = True
        if (total := self.session.options.total_budget) is not None:
            self.budget = max(min(self.budget, total - self.session.inquiries.seconds()), 0)

    def end_inquiry(self, diagnosis: Diagnosis) -> None:
        if self._searching:
            from pytest_gpudet._diagnosis.precedents import Precedent

            is_new = diagnosis.probe is not None and diagnosis.like is None
            precedent = Precedent(self.item.nodeid, diagnosis) if is_new else None
            self.session.inquiries.add(time.monotonic() - self._inquiry_began, precedent)

    def allow(self, share: float) -> None:
        """Let the search use this much of its budget, counted from the first call."""
        self._inquiry_began = self._inquiry_began or time.monotonic()
        self.deadline = self._inquiry_began + share * self.budget

    def time_left(self) -> float:
        """Return the seconds left in the budget. Raises `Halt` if there are none."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise self.out_of_time()
        return left

    def out_of_time(self) -> Halt:
        options = self.session.options
        is_total = self.budget < options.budget
        flag = f"total-budget={options.total_budget:g}" if is_total else f"budget={self.budget:g}"
        return Halt(f"The time budget ran out (--gpudet-{flag}).")

    def announce(self, seed: int) -> None:
        """Before each run, check the budget, show progress, and update the crash note."""
        self.time_left()
        self._count += 1
        self.tell(self._label.format(self._count), seed)

    def tell(self, status: str, seed: int | None = None) -> None:
        """Put what the test is doing on the progress line and in the crash note."""
        seed = self.seed if seed is None else seed
        item, note, commands = self.item, self.session.note, self.session.commands
        if self._command is None or self._command[0] != seed:
            flag = "" if self.seed_flag(seed) is None else f" --gpudet-test-seed={seed}"
            self._command = seed, commands.quick(item, self.name.argument) + flag
        note.leave(note.encode(item.nodeid, seed, self._command[1], status, self._started))
        self.session.progress.show(f"{self.title}: {status}", self._started)
