"""The runner for fresh processes: a new pytest with the user's configuration, run to a deadline."""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices.device import release_memory
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.launch import Launched, launch
from pytest_gpudet._harness.runners.program import FreshProcesses
from pytest_gpudet._harness.session.reproduce import Command
from pytest_gpudet._libraries import problems
from pytest_gpudet._runs import serialize
from pytest_gpudet._runs.rates import Tally
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed

LEAST_PATIENCE = 60.0  # seconds for a planned run, however small the budget for reruns
_TRIES = 3  # of a command whose failure comes by chance
_BY_CHANCE = ("nondeterministic", "race", "unordered-sum", "process-dependent")
_KILLED = -9
_SHORTAGE = (
    "A fresh process ran out of memory or could not get the device, beside this one. That says "
    "nothing about the test."
)


class Fresh:
    """A `FreshRunner` for one test."""

    def __init__(self, case: Case) -> None:
        self._case, self._session = case, case.session

    @property
    def hash_seed(self) -> int:
        """This process's own if it is known, so that a control differs from it in nothing."""
        given = self._session.start.environ.get("PYTHONHASHSEED", "")
        return int(given) if given.isdecimal() else hash_seed(self._case.seed, -1)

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
        env = {"PYTHONHASHSEED": str(process.hash_seed), **builds, **process.env}
        with self._finished(request, env) as child:
            folder, status = child.folder, child.process.returncode
            trials = read_trials(folder, process, reference)
            if len(trials) == len(runs):
                return trials
            if (skipped := folder / serialize.SKIPPED).exists() and not trials:
                return [Trial(runs[0], skipped=skipped.read_text("ascii"), process=process)]
            output = child.last_words()
            if status == _KILLED:
                raise Halt("A fresh process was killed, probably for lack of memory.")
            if status in range(6) and not (folder / serialize.STARTED).exists():
                raise Halt(f"A fresh process did not reach this test. Its output:\n{output}")
        crash = f"The process ended abruptly, with status {status}.\n{output}"
        return [*trials, Trial(runs[len(trials)], error=crash, process=process)]

    def verify(self, command: Command, diagnosis: Diagnosis, seed: int) -> Tally:
        """Run a reproduce command, and count how often it makes this test fail."""
        tally = Tally()
        wanted = _TRIES if diagnosis.cause in _BY_CHANCE and not diagnosis.direct else 1
        self._case.allow(1)
        self._case.begin_stage("run of the reproduce command")
        with contextlib.suppress(Halt):
            while tally.runs < wanted or (not tally.failures and tally.runs < _TRIES):
                self._case.announce(seed)
                request = Request(self._case.name.stable)
                with self._finished(request, command.env, command.arguments) as child:
                    tally.runs += 1
                    tally.failures += (child.folder / serialize.FAILED).exists()
        return tally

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

    @contextlib.contextmanager
    def _finished(
        self, request: Request, env: Mapping[str, str], typed: Sequence[str] | None = None
    ) -> Iterator[Launched]:
        """Launch a pytest, and wait until it has ended. Raises `Halt` if it takes too long."""
        case, session, patience = self._case, self._session, self.patience(len(request.runs))
        if not session.devices.broken:
            release_memory(case.devices)
        with launch(session, request, env, typed) as child:
            try:
                child.process.wait(patience)
            except subprocess.TimeoutExpired:
                raise self.too_slow(patience) from None
            yield child


def fresh_runner(case: Case) -> FreshProcesses:
    return case.program.fresh if case.program else Fresh(case)


def read_trials(folder: Path, process: Process, reference: Trial | None) -> list[Trial]:
    """Read the runs that another process made."""
    trials = serialize.take_trials(folder, process)
    for problem in trials[-1].problems if trials else ():
        problems.listener(problem)
    return check_trials(trials, reference)


def check_trials(trials: list[Trial], reference: Trial | None) -> list[Trial]:
    """Return another process's trials, or raise `Halt` if they say nothing of the test."""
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
