"""The harness's two runners, for a program."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest

from pytest_gpudet._command.files import CannotRun, Files
from pytest_gpudet._command.runs import Runs, TooSlow
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices import environment
from pytest_gpudet._diagnosis.diagnosis import Diagnosis
from pytest_gpudet._files.states import State, look
from pytest_gpudet._harness.results.annotate import failure_text
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.runners.fresh_process import MOST_AHEAD, Fresh, check_trials
from pytest_gpudet._harness.runners.in_process import Details
from pytest_gpudet._libraries import problems
from pytest_gpudet._margins import hooks
from pytest_gpudet._patching import ownership
from pytest_gpudet._processes.parents import Parent
from pytest_gpudet._program.messages import Order, Outcome
from pytest_gpudet._report import differences
from pytest_gpudet._runs.serialize import Request
from pytest_gpudet._runs.trials import Halt, Process, Trial
from pytest_gpudet._seeding.seeds import hash_seed
from pytest_gpudet._values import secrets
from pytest_gpudet._values.recorder import Key, Leaf
from pytest_gpudet._values.training.replicas import Drift

_PHASES: tuple[Literal["setup", "call", "teardown"], ...] = ("setup", "call", "teardown")


class NotChecked(BaseException):
    """Ends the audit before its planned runs are made. It bypasses ordinary error handlers."""


class ProgramRunner:
    """Makes a program's runs. Forks of one parent share a hash seed, as a test's repeats do."""

    halted: str | None = None

    def __init__(
        self, case: Case, runs: Runs, files: Files, on_first: Callable[[Outcome], None]
    ) -> None:
        self._case, self._runs, self.files, self._on_first = case, runs, files, on_first
        self._words: list[str] = case.item.config.option.program
        self.fresh: Fresh = _FreshRunner(case, self, runs)
        self.diagnosis: Diagnosis | None = None
        self.first: Outcome | None = None
        self.typed: dict[str, str] = {}  # for each text in which something is hidden, the original
        self.replays_first = False  # the next run is the first, which has been made already
        self._parents: dict[int, Parent] = dict(runs.borrowed)  # by their hash seeds
        self._hash_seed: int | None = next(iter(runs.borrowed), None)  # the one that we fork from
        self._ahead: list[tuple[Process, Parent]] = []  # each serves one expected process
        self._sources: dict[str, State] = {}
        self.written: list[tuple[int, dict[str, str]]] = []  # each run's seed and files' digests
        self._compared_files: Sequence[str] = ()

    @property
    def has_ops(self) -> bool:
        return bool(self._runs.first and self._runs.first.has_ops)

    @property
    def shown(self) -> Sequence[str]:
        """The program's command line, with possible secrets hidden."""
        known = self._runs.first and self._runs.first.shown
        return known or secrets.hide_arguments(self._words)

    @contextmanager
    def session(self) -> Iterator[None]:
        yield

    def wider_fixtures(self) -> dict[str, object]:
        return {}

    def __call__(
        self,
        conditions: Conditions,
        reference: Trial | None = None,
        *,
        last: bool = False,
        seeds: Mapping[str, int] = {},
    ) -> Trial:
        if self.first is not None and self.replays_first:
            self.replays_first = False
            return self.first.trial
        self._case.announce(conditions.seed)
        if self._runs.first is None:
            return self.run_cold(conditions, None)
        return self.run_in(self._usual_parent(), conditions, reference, seeds)

    def _usual_parent(self) -> Parent:
        if self._hash_seed is None:
            # The planned fresh process serves for all later runs, unless they come to differ.
            is_planned = self._case.plan.processes and self._case.stage == "run"
            self._hash_seed = hash_seed(self._case.seed, 0) if is_planned else self.fresh.hash_seed
        return self._parent(self._hash_seed)

    def _parent(self, seed: int) -> Parent:
        if seed not in self._parents:
            self._parents[seed] = self._runs.start(Process(seed), self._runs.imports)
        return self._parents[seed]

    def keeps(self, parent: Parent) -> bool:
        """Return True if further runs will be forked from this parent."""
        return parent in self._parents.values()

    def give_up_parents(self) -> list[Parent]:
        """Return the shared parents that are still alive, with the one that we fork from first."""
        seeds = sorted(self._parents, key=lambda seed: seed != self._hash_seed)
        return [parent for seed in seeds if (parent := self._parents.pop(seed)).socket]

    def use_first_hash_seed(self) -> bool:
        """Fork from a parent with the first run's hash seed. Return False if we already do."""
        previous, self._hash_seed = self._hash_seed, self.fresh.hash_seed
        return previous != self._hash_seed

    def stop_importing_ahead(self) -> None:
        self._close_parents()
        self._runs.imports = []

    def _close_parents(self) -> None:
        while self._parents:
            self._runs.close(self._parents.popitem()[1])

    def start_ahead(self, processes: Sequence[Process]) -> None:
        """Start a parent for each of these processes, and close those started for any others."""
        for process, parent in self._ahead:
            if process not in processes:
                self._runs.close(parent)
        self._ahead = [each for each in self._ahead if each[0] in processes]
        for process in processes:
            if all(process != each for each, _ in self._ahead):
                self._ahead.append((process, self._runs.start(process, self._runs.imports)))

    @contextmanager
    def new_parent(self, process: Process, *, is_cold: bool) -> Iterator[Parent]:
        """Yield a parent that ends with the block, unless the process can share one of ours."""
        is_planned = self._case.stage == "run" and process.hash_seed in self._parents
        is_shared = process.parent == 0 and not process.env
        if (is_planned or is_shared) and not is_cold:
            yield self._parent(process.hash_seed)
            return
        ahead = next((parent for each, parent in self._ahead if each == process), None)
        self._ahead = [each for each in self._ahead if each[1] is not ahead]
        parent = ahead or self._runs.start(process, () if is_cold else self._runs.imports)
        try:
            yield parent
        finally:
            self._runs.close(parent)

    def run_cold(self, conditions: Conditions, reference: Trial | None) -> Trial:
        """Make a run that does all of its own imports."""
        with self.new_parent(Process(self.fresh.hash_seed), is_cold=True) as parent:
            return self.run_in(parent, conditions, reference)

    def as_fresh(self, trial: Trial, process: Process) -> Trial:
        """Return the trial as one from another process, whose error is its whole text."""
        error = trial.error and trial.details.reports[1].longreprtext
        return replace(trial, process=process, error=error)

    def run_in(
        self,
        parent: Parent,
        conditions: Conditions,
        reference: Trial | None,
        seeds: Mapping[str, int] = {},
    ) -> Trial:
        case, known = self._case, self._runs.first
        around, case.around_call = case.around_call, None
        order = Order(
            conditions,
            case.devices,
            reference and _without_data(reference),
            case.takes_everything,
            case.item.config.option.steps,
            seeds,
            around,
            hooks.is_enabled(),
            self.shown if known else None,
            self._usual_parent().folder if known is None and case.total > 1 else None,
        )
        patience = self.fresh.patience(1) if self.first else math.inf
        with self.stopping():
            try:
                outcome = self._runs.make(parent, order, patience)
                while self._runs.drop_stale_imports(parent, outcome):
                    outcome = self._runs.make(parent, order, patience)
            except TooSlow:
                if case.stage != "run":
                    raise self.fresh.too_slow(patience) from None
                text = str(self.fresh.too_slow(patience))
                outcome = Outcome(Trial(conditions, error=text, void=True), text)
            if self.first is None:
                self._note_first(outcome)
            if (trial := self._finish(outcome, reference)).fails(reference) and reference:
                self._check_sources()
        return trial

    @contextmanager
    def stopping(self) -> Iterator[None]:
        try:
            yield
        except CannotRun as error:
            if self._case.stage != "run":  # a failure has been found, and it stands
                why = secrets.redact(str(error), secrets.hidden())
                raise Halt(f"No further run was made: {why}") from None
            raise NotChecked(str(error)) from None

    def _finish(self, outcome: Outcome, reference: Trial | None) -> Trial:
        """Give the trial its reports, and the data that it shares with the reference."""
        trial, item = outcome.trial, self._case.item
        for problem in trial.problems:
            problems.listener(problem)
        for key, leaf in reference.values.items() if reference else ():
            if (own := trial.values.get(key)) and own.bits == leaf.bits and own.data is None:
                trial.values[key] = own._replace(data=leaf.data)
        self.typed |= outcome.real_names
        self.written.append((trial.conditions.seed, outcome.written))
        self._add_files(outcome)
        calls = (pytest.CallInfo.from_call(lambda: None, when) for when in _PHASES)
        reports = [pytest.TestReport.from_item_and_call(item, call) for call in calls]
        if trial.error is not None:
            text = _drifted(outcome.drift) if outcome.drift else outcome.traceback.rstrip()
            safe = secrets.redact(text, secrets.hidden())
            self.typed[safe] = text
            reports[1].outcome, reports[1].longrepr = "failed", failure_text(item, safe)
        trial.details = Details(reports)
        return trial

    def compare_files(self, names: Sequence[str]) -> None:
        """Count the bytes of these files among the values of the first run, and of later ones."""
        assert self.first is not None
        self._compared_files = names
        self._add_files(self.first)

    def _add_files(self, outcome: Outcome) -> None:
        for name in (x for x in self._compared_files if x in outcome.written):
            key = Key(secrets.redact(name, secrets.hidden()), 1)
            outcome.trial.add(key, Leaf("file", (), outcome.written[name]))

    def _note_first(self, outcome: Outcome) -> None:
        self.first, session = outcome, self._case.session
        self._case.first_seconds = outcome.trial.seconds
        if self._runs.first is None:
            self._runs.learn(outcome)
            # A parent was started beside that run, before its environment and imports were known.
            if outcome.registers_models or not outcome.imports:
                self._close_parents()
            for parent in self._parents.values():
                parent.import_ahead(outcome.imports)
        secrets.hidden = secrets.hidden_values(self._words, self.shown).copy
        given = session.start.environ.get("PYTHONHASHSEED", environment.UNSET)
        session.program_settings = outcome.trial.settings | {"PYTHONHASHSEED": given}
        for package in outcome.adopted:
            ownership.adopt(package)
        written = self.files.guard.changes if self.files.guard else {}
        sources = map(os.path.realpath, outcome.sources)
        self._sources = {file: look(file) for file in sources if file not in written}
        self._on_first(outcome)

    def _check_sources(self) -> None:
        for file, state in self._sources.items() if not self.files.keep else ():
            if not look(file).is_like(state):
                raise CannotRun(
                    f"{file} was edited during the audit, so the runs cannot be compared."
                )


class _FreshRunner(Fresh):
    def __init__(self, case: Case, program: ProgramRunner, runs: Runs) -> None:
        super().__init__(case, imports=())  # the command's own pytest imports no library
        self._program, self._runs = program, runs

    def __call__(
        self, process: Process, runs: Sequence[Conditions], reference: Trial | None = None
    ) -> list[Trial]:
        self._case.announce(runs[0].seed)
        with self._program.new_parent(process, is_cold=bool(process.under)) as parent:
            trials = [self._program.run_in(parent, each, reference) for each in runs]
            made = process._replace(parent=0) if self._program.keeps(parent) else process
        self.expect([each for each in self._expected if each != process])
        return check_trials([self._program.as_fresh(each, made) for each in trials], reference)

    def expect(self, processes: Sequence[Process]) -> None:
        """Start their parents only if an import can be kept from changing files during a run."""
        if self._program.files.guard is not None:
            self._expected = [each for each in processes if each.parent]
            with self._program.stopping():
                self._program.start_ahead(self._expected[:MOST_AHEAD])

    @contextmanager
    def _finished(
        self,
        process: Process | None,
        request: Request,
        env: Mapping[str, str],
        typed: Sequence[str] | None = None,
    ) -> Iterator[tuple[Parent, Path]]:
        """The reproduce command starts from the files that we found, and undoes its own runs."""
        with self._program.stopping():
            self._program.files.begin_run()
        request = request._replace(first_run=self._runs.known())
        with ExitStack() as stack:
            for parent in self._program.give_up_parents() if process and not process.env else ():
                stack.callback(self._runs.close, parent)
                loan, more = parent.lend()
                loans, descriptors = [*request.loans, loan], [*request.descriptors, *more]
                request = request._replace(loans=loans, descriptors=descriptors)
            yield stack.enter_context(super()._finished(process, request, env, typed))


def _without_data(trial: Trial) -> Trial:
    values = {key: leaf._replace(data=None) for key, leaf in trial.values.items()}
    return Trial(trial.conditions, values)


def _drifted(drift: Drift) -> str:
    return (
        f"The replicas on ranks {drift.ranks[0]} and {drift.ranks[1]} differ after optimizer step "
        f"{drift.step}, in {differences.parameters(drift.names, drift.total, drift.model)}\n"
        "DistributedDataParallel keeps them equal only if each forward pass calls the wrapper, the "
        "last before a step is outside no_sync(), and all ranks update alike."
    )
