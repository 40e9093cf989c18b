"""The audit's second process, which reruns every test with another hash seed.

It shares the machine with this process, whose fixtures may hold the port or the file that it needs.
So an error there fails a test only if fresh processes confirm it.
"""

import os
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import pytest

from pytest_gpudet._devices.device import release_memory
from pytest_gpudet._harness.config.launch import handed_down, put_back_files
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import LEAST_PATIENCE, Fresh, read_trials
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._processes.parents import Parent, close_in_forks
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

_KEY = pytest.StashKey["SecondInterpreter"]()
_MOST_STARTS = 3
_MOST_FALSE_LEADS = 3  # errors that fresh processes did not attribute to the hash seed
_OTHER_HASH_SEEDS = 3
_TIME_TO_END = 5.0  # seconds


def with_second_run(case: Case, noise: NoiseFilter, findings: Findings) -> Findings:
    """Add a run in the second interpreter to the findings of a test that has passed so far."""
    stash, first = case.session.config.stash, findings.first
    if _KEY not in stash:
        stash[_KEY] = SecondInterpreter(case.session, case.schedule)
    try:
        trial = stash[_KEY].run(case, noise, first)
        if trial.fails(first):
            return replace(findings, last=trial, runs=findings.runs + 1, failed=True, varies=True)
    except Halt as halt:
        case.not_run_elsewhere = str(halt)
        return findings
    return replace(findings, runs=findings.runs + 1)


def follow_teardown(session: Session, item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Have it tear down the shared fixtures that this process has just torn down.

    It goes second, since the two may share a folder, and its errors harm no test.
    """
    second = session.config.stash.get(_KEY, None)
    if second is not None and (nextitem is None or nextitem.parent is not item.parent):
        second.move_on(session.names.of(nextitem).stable if nextitem else "")


class SecondInterpreter:
    """It never runs the suite's code at the same time as this process.

    Its parent may import the libraries meanwhile. If that changes what a test does, it starts again
    without such a parent.
    """

    def __init__(self, session: Session, schedule: Schedule) -> None:
        self._session, self._launcher = session, session.start.launcher
        process = self._launcher.second_process(session.base_seed)
        self._process = process._replace(listing=schedule.shared_listing)
        self._stack = ExitStack()
        self._parent: Parent | None = None
        self._folder = Path()
        self._pipe: Any = None
        self._starts = self._false_leads = 0
        self._imports_ahead = self._has_run_a_test = False
        self._last_problem = ""
        session.config.add_cleanup(self._close)

    def run(self, case: Case, noise: NoiseFilter, reference: Trial) -> Trial:
        """Make the reference's run there. Raises `Halt` if it cannot be made."""
        try:
            trial = noise.filtered(self._run(case, reference), reference)
            if trial.error is not None:
                return self._confirm(case, noise, trial, reference)
            self._has_run_a_test = True
            if not (trial.fails(reference) and self._is_of_imports(case, noise, trial, reference)):
                return trial
        except Halt:
            if self._has_run_a_test or not self._imports_ahead:
                raise
        self._close()
        self._starts -= 1
        return self.run(case, noise, reference)

    def _is_of_imports(
        self, case: Case, noise: NoiseFilter, trial: Trial, reference: Trial
    ) -> bool:
        """Return True if a difference comes back with the libraries imported ahead, and only so."""
        if self._parent is None or not self._imports_ahead:
            return False
        case.begin_stage("run")
        runs = [reference.conditions]
        with closing(Fresh(case, self._parent.imports)) as fresh, suppress(Halt):
            # Imports cannot explain a third result. Diagnosis will need these parents anyway.
            third = Process(hash_seed(case.seed, 0), parent=0)
            case.fresh.expect([third, self._process._replace(parent=0), third._replace(parent=1)])
            [other] = noise.fresh(third, runs, reference)
            if other.result not in (reference.result, trial.result):
                return False
            if not noise.fresh(self._process, runs, reference)[0].fails(reference):
                [again] = fresh(self._process._replace(parent=1), runs, reference)
                return noise.filtered(again, reference).result == trial.result
        return False

    def _run(self, case: Case, reference: Trial) -> Trial:
        case.announce(reference.conditions.seed)
        if not self._session.devices.broken:
            release_memory(case.devices)
        if self._parent is None:
            self._start()
        variables = handed_down() | self._session.isolation.builds.variables(case.item)
        request = Request(
            case.name.stable,
            self._process._replace(env=variables),
            [reference.conditions],
            digests={key: leaf.digest for key, leaf in reference.values.items()},
        )
        self._ask(request, LEAST_PATIENCE + 5 * reference.seconds)
        if not (trials := read_trials(self._folder, self._process, reference)):
            raise Halt("That process collected no test of this name.")
        if trials[0].skipped:
            raise Halt(f"It was skipped there: {trials[0].skipped}")
        if trials[0].void:
            raise Halt(f"Its setup failed there: {_last_line(trials[0].error)}")
        return trials[0]

    def _confirm(self, case: Case, noise: NoiseFilter, trial: Trial, reference: Trial) -> Trial:
        """Reproduce the error in a process for that test alone. Raises `Halt` if that fails."""
        case.begin_stage("run")

        def run_alone(process: Process) -> Trial:
            return noise.fresh(process, [reference.conditions], reference)[0]

        if self._false_leads < _MOST_FALSE_LEADS:
            others = (hash_seed(case.seed, n) for n in range(_OTHER_HASH_SEEDS))
            tries = (run_alone(Process(each)) for each in others)
            alone = run_alone(self._process)
            if alone.error and any(not (each.error or each.skipped) for each in tries):
                return alone
            self._false_leads += 1
        raise Halt(f"It raised there, whatever the hash seed: {_last_line(trial.error)}")

    def move_on(self, following: str) -> None:
        """Have it tear down what the test of this name does not need."""
        if self._parent is not None:
            with suppress(Halt):
                self._ask(Request(following, self._process), LEAST_PATIENCE)

    def _start(self) -> None:
        self._imports_ahead = False
        if sys.platform == "win32":
            raise Halt("Windows has no second process.")
        if self._starts == _MOST_STARTS:
            raise Halt(f"That process failed {_MOST_STARTS} times. {self._last_problem}")
        self._starts += 1
        session, launcher = self._session, self._launcher
        patience = max(session.options.budget, LEAST_PATIENCE)
        with ExitStack() as stack:
            if parent := launcher.take_early(self._process):
                parent.import_ahead(launcher.imports)
            parent = parent or launcher.start(self._process)
            stack.callback(launcher.supervisor.close, parent)
            self._imports_ahead = bool(parent.imports)
            if not launcher.supervisor.make_ready(parent, patience):
                raise Halt(f"It did not start in {patience:.0f} s.")
            self._pipe, theirs = Pipe()
            close_in_forks(stack.enter_context(self._pipe))
            request = Request("", self._process, base_seed=session.base_seed)
            env = session.isolation.builds.worker_variable(always=True)
            with theirs:
                request = request._replace(descriptors=[theirs.fileno()])
                self._folder = stack.enter_context(launcher.launch(parent, request, env))
            self._parent, self._stack = parent, stack.pop_all()
        self._ask(None, patience)

    def _ask(self, request: Request | None, patience: float) -> None:
        """Wait until it has done this, or else has collected the tests. End it if it does not."""
        assert self._parent is not None
        parent, deadline = self._parent, time.monotonic() + patience
        problem = "It was interrupted."
        try:
            if request is not None:
                self._pipe.send(request)
            while not self._pipe.poll(0.25):
                if self._launcher.wait_for_exit(parent, 0.001):
                    raise EOFError  # a process that it forked still has the pipe
                if time.monotonic() > deadline:
                    raise Halt(problem := f"It did not finish in {patience:.0f} s.")
            self._pipe.recv()
            put_back_files(self._folder)
            problem = ""
        except (EOFError, OSError):
            raise Halt(problem := f"It died: {_last_line(parent.last_words())}") from None
        finally:
            if problem:
                self._parent, self._last_problem = None, problem
                self._stack.close()

    def _close(self) -> None:
        parent, self._parent = self._parent, None
        with self._stack:
            if parent is not None:
                self._pipe.close()  # at which it ends its session, as the suite's hooks expect
                self._launcher.wait_for_exit(parent, _TIME_TO_END)


def _last_line(text: str | None) -> str:
    """Return a traceback's most useful line: pytest's first marked one, or else the last."""
    lines = (text or "").strip().split(os.linesep)
    return next((each[1:].strip() for each in lines if each.startswith("E ")), lines[-1])
