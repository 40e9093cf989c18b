"""The runner for fresh processes: a new pytest with the user's configuration, run to a deadline."""

import contextlib
import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import release_memory
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.reproduce import Command
from pytest_gpudet._libraries import problems
from pytest_gpudet._processes import protocol
from pytest_gpudet._processes.imports import Import
from pytest_gpudet._processes.parents import Parent
from pytest_gpudet._processes.protocol import Word
from pytest_gpudet._runs import serialize
from pytest_gpudet._runs.rates import Tally
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial

LEAST_PATIENCE = 60.0  # seconds for a planned run, however small the budget for reruns
_TRIES = 3  # of a command, since its failure may come by chance
MOST_AHEAD = 4  # parents that import at once
_KILLED = -9
_SHORTAGE = (
    "A fresh process ran out of memory or could not get the device, beside this one. That says "
    "nothing about the test."
)


class Fresh:
    """A `FreshRunner` for one test."""

    def __init__(self, case: Case, imports: Sequence[Import] | None = None) -> None:
        """`imports` are what its parents import ahead. By default, those that the test needs."""
        self._case, self._session = case, case.session
        self._has_learned = imports is not None
        if imports is not None:
            self._imports = list(imports)
        self._parents: dict[object, Parent] = {}
        self._expected: list[Process] = []

    @property
    def hash_seed(self) -> int:
        """This process's hash seed if it is known, so that a control run differs in nothing."""
        return self._session.start.launcher.control_process(self._session.base_seed).hash_seed

    def __call__(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        session, names = self._session, self._session.names
        self._case.announce(runs[0].seed)
        earlier = session.earlier() if process.before else {}
        nodes = [*(earlier[name] for name in process.before), self._case.item]
        files = {names.of(_file_of(each)).argument: None for each in session.as_imported(nodes)}
        request = Request(
            self._case.name.stable,
            process,
            runs,
            files=list(files),
            base_seed=session.base_seed if process.base_seed is None else process.base_seed,
            digests={key: x.digest for key, x in reference.values.items()} if reference else None,
        )
        builds = session.isolation.builds.worker_variable(always=True)
        if not process.before:
            builds |= session.isolation.builds.variables(self._case.item)
        with self._finished(process, request, builds) as (parent, folder):
            if not (self._has_learned or process.before) and (folder / serialize.IMPORTS).exists():
                self._imports = [*self._imports, *protocol.read(folder / serialize.IMPORTS)]
                self._has_learned = True
            trials = read_trials(folder, process, reference)
            if len(trials) == len(runs):
                return trials
            if (skipped := folder / serialize.SKIPPED).exists() and not trials:
                return [Trial(runs[0], skipped=skipped.read_text("ascii"), process=process)]
            output, status = parent.last_words(), parent.heard[Word.EXITED]
            if status == _KILLED:
                raise Halt("A fresh process was killed, probably for lack of memory.")
            if status in range(6) and not (folder / serialize.STARTED).exists():
                raise Halt(f"A fresh process did not reach this test. Its output:\n{output}")
        crash = f"The process ended abruptly, with status {status}.\n{output}"
        return [*trials, Trial(runs[len(trials)], error=crash, process=process)]

    def expect(self, processes: Sequence[Process]) -> None:
        """Start the parents of the processes that will come next, so that they import meanwhile."""
        dropped, self._expected = self._expected, list(processes)
        for process in dropped:
            if process.parent and process not in processes:
                self._close(process)
        for process in self._expected[:MOST_AHEAD]:
            self._parent(process)

    def verify(self, command: Command, diagnosis: Diagnosis, seed: int) -> Tally:
        """Run a reproduce command until it makes this test fail, a few times at most.

        Only the first try may be forked, in case the failure needs a real start.
        """
        tally, given = Tally(), diagnosis.recipe.process
        process: Process | None = given or Process(self.hash_seed, parent=0)
        request, typed = Request(self._case.name.stable), command.arguments
        self._case.allow(1)
        self.expect([])
        self._case.begin_stage("verification")
        with contextlib.suppress(Halt):
            while not tally.failures and tally.runs < _TRIES:
                self._case.announce(seed)
                with self._finished(process, request, command.env, typed) as (_, folder):
                    tally.runs += 1
                    tally.failures += (folder / serialize.FAILED).exists()
                process = given and given._replace(parent=None)
        return tally

    def close(self) -> None:
        while self._parents:
            self._session.start.launcher.supervisor.close(self._parents.popitem()[1])

    def patience(self, runs: int) -> float:
        """Return the seconds that a process may take for so many runs."""
        case = self._case
        if case.stage != "run":
            return case.time_left()
        return 5 * case.first_seconds * max(runs, 1) + max(
            self._session.options.budget, LEAST_PATIENCE
        )

    def too_slow(self, patience: float) -> Halt:
        if self._case.stage != "run":
            return self._case.out_of_time()
        limit = "Raise --gpudet-budget to allow more time."
        return Halt(f"It did not finish in {patience:.0f} s. {limit}")

    def _close(self, process: Process | None) -> None:
        if parent := self._parents.pop(_key(process), None):
            self._session.start.launcher.supervisor.close(parent)

    @cached_property
    def _imports(self) -> list[Import]:
        return self._session.start.launcher.imports_of(self._case.item)

    def _parent(self, process: Process | None) -> Parent:
        if (key := _key(process)) not in self._parents:
            launcher, is_control = self._session.start.launcher, key == (self.hash_seed, 0)
            early = launcher.take_early(process) if process and is_control else None
            self._parents[key] = early or launcher.start(process)
        if process and process.parent is not None:
            self._parents[key].import_ahead(self._imports)
        return self._parents[key]

    @contextlib.contextmanager
    def _finished(
        self,
        process: Process | None,
        request: Request,
        env: Mapping[str, str],
        typed: Sequence[str] | None = None,
    ) -> Iterator[tuple[Parent, Path]]:
        """Launch a pytest, and wait until it has ended. Raises `Halt` if it takes too long."""
        launcher, parent, runs = self._session.start.launcher, self._parent(process), request.runs
        if not self._session.devices.broken:
            release_memory(self._case.devices)
        try:
            patience = self.patience(len(runs))
            if not launcher.supervisor.make_ready(parent, patience, self._imports):
                raise self.too_slow(patience)
            with launcher.launch(parent, request, env, typed) as folder:
                try:
                    if not launcher.wait_for_exit(parent, patience := self.patience(len(runs))):
                        raise self.too_slow(patience)
                finally:
                    if request.first_run and Word.EXITED not in parent.heard:
                        parent.send_signal(signal.SIGTERM)  # it must restore the program's files
                        launcher.wait_for_exit(parent, math.inf)
                yield parent, folder
        finally:
            if not (process and process.parent == 0 and parent.socket):
                self._close(process)
        self.expect([each for each in self._expected if _key(each) != _key(process)])


def _key(process: Process | None) -> object:
    """Return the key that distinguishes one parent process from another."""
    return process and (process.hash_seed, process.parent, *process.env.items())


def read_trials(folder: Path, process: Process, reference: Trial | None) -> list[Trial]:
    """Read the runs that another process made."""
    trials = serialize.take_trials(folder, process)
    for problem in trials[-1].problems if trials else ():
        problems.listener(problem)
    return check_trials(trials, reference)


def check_trials(trials: list[Trial], reference: Trial | None) -> list[Trial]:
    """Return another process's trials, or raise `Halt` if they are not informative."""
    if shortage := next(filter(None, (trial.shortage for trial in trials)), None):
        raise Halt(f"{_SHORTAGE}\n{shortage}")
    if trials and reference and _fell_back_to_cpu(reference, trials[0]):
        raise Halt(f"{_SHORTAGE}\nIt ran on the CPU, but this process used a GPU.")
    return trials


def _fell_back_to_cpu(ours: Trial, theirs: Trial) -> bool:
    """Whether the other process used the CPU, as JAX and many suites do when no GPU can be had."""
    here, there = (any(x.from_gpu for x in each.values.values()) for each in (ours, theirs))
    return here and not there and bool(theirs.values) and theirs.error is None


def _file_of(item: Any) -> Any:
    return next(node for node in item.listchain() if node.path == item.path)
