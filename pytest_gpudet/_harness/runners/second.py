"""The audit's second interpreter: one process, with another hash seed, that reruns every test.

It shares the machine with this process, whose fixtures may hold the port or the file that it needs.
So an error there fails a test only if fresh processes confirm it.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe
from typing import Any

import pytest

from pytest_gpudet._devices.device import release_memory
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import LEAST_PATIENCE, read_trials
from pytest_gpudet._harness.runners.launch import Launched, close_in_forks, handed_down, launch
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

_KEY = pytest.StashKey["SecondInterpreter"]()
_MOST_STARTS = 3
_MOST_FALSE_LEADS = 3  # errors that fresh processes did not pin on the hash seed
_OTHER_HASH_SEEDS = 3
_TIME_TO_END = 5.0  # seconds


def with_second_run(case: Case, noise: NoiseFilter, findings: Findings) -> Findings:
    """Add a run in the second interpreter to the findings of a test that has passed so far."""
    stash, first = case.session.config.stash, findings.first
    if _KEY not in stash:
        stash[_KEY] = SecondInterpreter(case.session)
    try:
        trial = noise.filtered(stash[_KEY].run(case, first), first)
        if trial.error is not None:
            trial = stash[_KEY].confirm(case, noise, trial, first)
        if trial.fails(first):
            return replace(findings, last=trial, runs=findings.runs + 1, failed=True, varies=True)
    except Halt as halt:
        case.not_run_elsewhere = str(halt)
        return findings
    return replace(findings, runs=findings.runs + 1)


def follow_teardown(session: Session, item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Have it tear down the wider fixtures that this process has just torn down.

    It goes second, since the two may share a folder, and its errors harm no test.
    """
    second = session.config.stash.get(_KEY, None)
    if second is not None and (nextitem is None or nextitem.parent is not item.parent):
        second.move_on(session.names.of(nextitem).stable if nextitem else "")


class SecondInterpreter:
    """It is started when it is first needed, and never runs at the same time as this process."""

    def __init__(self, session: Session) -> None:
        self._session = session
        given = session.start.environ.get("PYTHONHASHSEED")
        seeds = (hash_seed(session.base_seed, n) for n in (-2, -3))
        self._process = Process(next(each for each in seeds if str(each) != given))
        self._stack = ExitStack()
        self._child: Launched | None = None
        self._orders: Any = None
        self._replies: Any = None
        self._starts = self._false_leads = 0
        self._last_problem = ""
        session.config.add_cleanup(self._close)

    def run(self, case: Case, reference: Trial) -> Trial:
        """Make the reference's run there. Raises `Halt` if it cannot be made."""
        case.announce(reference.conditions.seed)
        if not self._session.devices.broken:
            release_memory(case.devices)
        child = self._child or self._start()
        variables = handed_down() | self._session.isolation.builds.variables(case.item)
        request = Request(
            case.name.stable,
            self._process._replace(env=variables),
            [reference.conditions],
            digests={key: leaf.digest for key, leaf in reference.values.items()},
        )
        self._ask(request, LEAST_PATIENCE + 5 * reference.seconds)
        if not (trials := read_trials(child.folder, self._process, reference)):
            raise Halt("That process collected no test of this name.")
        if trials[0].skipped:
            raise Halt(f"It was skipped there: {trials[0].skipped}")
        if trials[0].void:
            raise Halt(f"Its setup failed there: {_last_line(trials[0].error)}")
        return trials[0]

    def confirm(self, case: Case, noise: NoiseFilter, trial: Trial, reference: Trial) -> Trial:
        """Bring the error back in a process of the test's own. Raises `Halt` if that fails."""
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
        if self._child is not None:
            with suppress(Halt):
                self._ask(Request(following, self._process), LEAST_PATIENCE)

    def _start(self) -> Launched:
        if sys.platform == "win32":
            raise Halt("Windows has no second process.")
        if self._starts == _MOST_STARTS:
            raise Halt(f"That process failed {_MOST_STARTS} times. {self._last_problem}")
        self._starts += 1
        session, self._stack = self._session, ExitStack()
        (their_orders, self._orders), (self._replies, their_replies) = Pipe(False), Pipe(False)
        with their_orders, their_replies:
            for pipe in self._orders, self._replies:
                close_in_forks(self._stack.enter_context(pipe))
            pipes = their_orders.fileno(), their_replies.fileno()
            request = Request("", self._process, base_seed=session.base_seed, pipes=pipes)
            env = session.isolation.builds.worker_variable(always=True)
            env["PYTHONHASHSEED"] = str(self._process.hash_seed)
            self._child = child = self._stack.enter_context(launch(session, request, env))
        self._ask(None, max(session.options.budget, LEAST_PATIENCE))
        return child

    def _ask(self, request: Request | None, patience: float) -> None:
        """Wait until it has done this, or else has collected the tests. End it if it does not."""
        assert self._child is not None
        child, deadline = self._child, time.monotonic() + patience
        problem = "It was interrupted."
        try:
            if request is not None:
                self._orders.send(request)
            while not self._replies.poll(0.25):
                if child.process.poll() is not None:
                    raise EOFError  # a process that it forked still has the pipe
                if time.monotonic() > deadline:
                    raise Halt(problem := f"It did not finish in {patience:.0f} s.")
            self._replies.recv()
            problem = ""
        except (EOFError, OSError):
            raise Halt(problem := f"It died: {_last_line(child.last_words())}") from None
        finally:
            if problem:
                self._child, self._last_problem = None, problem
                self._stack.close()

    def _close(self) -> None:
        with self._stack:
            if self._child is not None:
                self._orders.close()  # at which it ends its session, as the suite's hooks expect
                with suppress(subprocess.TimeoutExpired):
                    self._child.process.wait(_TIME_TO_END)


def _last_line(text: str | None) -> str:
    """The line of a traceback that tells most: pytest's first marked one, or else the last."""
    lines = (text or "").strip().split(os.linesep)
    return next((each[1:].strip() for each in lines if each.startswith("E ")), lines[-1])
