"""One run of a program, in a process of its own. Python itself ends that process."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from pytest_gpudet._devices import environment
from pytest_gpudet._devices.device import synchronize
from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._patching import ownership
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import Place, frame_owner
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._processes import imports, protocol
from pytest_gpudet._program import caches, script, trackers, training
from pytest_gpudet._program.messages import Order, Outcome
from pytest_gpudet._program.script import ProgramError
from pytest_gpudet._program.top_level import TopLevel
from pytest_gpudet._program.unwatched import Unwatched
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._seeding.generators import WatchedSeeding, of_each, positions
from pytest_gpudet._values import channel, checks, secrets
from pytest_gpudet._values.frames import digest_of_operands
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.training import loaders
from pytest_gpudet._values.unasked import assertions
from pytest_gpudet._values.unasked.held import take_variables

_FOR_THREADS, _FOR_CLEANUP = 1.0, 10.0  # seconds for a program that was ended at its last step


class OneRun:
    def __init__(self, folder: Path, program: Sequence[str]) -> None:
        self._folder, self._program = folder, program
        self.sites: dict[str, dict[str, Place]] = {}  # noted since the process started
        self._pid: int | None = None  # of the run's process
        self._has_reported = False
        self._problems: list[str] = []
        self._scope = ExitStack()  # all that is in force until the report
        self._around = ExitStack()  # what records a trace, and is told of a failure
        self._error: BaseException | None = None
        self._main = ModuleType("__main__")
        self._code: CodeType | None = None

    def execute(self, order: Order) -> None:
        """Run the program. What it raises ends the process, as it would under `python`."""
        __tracebackhide__ = True
        self._begin(order)
        sys.modules["__main__"], top = self._main, TopLevel(self._run)
        try:
            try:
                self._code = script.load(self._program, self._main, top)
                exec(self._code, vars(self._main))
            finally:
                top.finish()
        except BaseException as error:
            if os.getpid() != self._pid:  # a child that the program has forked
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                self._fail(error)
        atexit.register(self._take_variables)  # last, so that it is called once threads have ended
        if self._run.steps.have_ended:
            self.report()
            _limit_the_ending()
        sys.exit(self._outcome.trial.error is not None)

    def _begin(self, order: Order) -> None:
        self._order, self._pid, stack = order, os.getpid(), self._scope
        self._is_first = order.shown is None
        # Now, since the program may change its working folder.
        self._start, self._shown_at_first = os.getcwd(), secrets.hide_arguments(self._program)
        self._scripts = [os.path.abspath(each) for each in script.scripts_among(self._program)]
        problems.listener, secrets.hidden = self._problems.append, self._hidden_values
        stack.callback(stop_listening := channel.listen(self._folder))
        atexit.unregister(stop_listening)  # the report comes later
        checks.watch(stack, assertions.take_operands, everything=order.everything)
        self._memo = _Memo(self._folder, with_arrays=bool(order.conditions.instruments.frozen_ops))
        scope = trial_scope(
            order.conditions,
            order.devices,
            order.reference,
            seed=self._seed,
            everything=order.everything,
            memo=self._memo,
        )
        trial, self._run = stack.enter_context(scope)
        self._outcome, run = Outcome(trial), self._run
        run.imports_anew, run.steps.last = True, run.steps.last or order.last_step
        if order.measures_margins:
            trial.readings = _measure_margins(stack)
        self._outcome.saved = stack.enter_context(training.watching(run)).files
        stack.callback(patch(os, "_exit", self._exit_now))
        if self._is_first:
            stack.enter_context(loaders.warning_of_shared_draws(run.draws))
            recorder = imports.Recorder(stack)
            self._outcome.imports = recorder.imports
            if order.follower is not None:
                recorder.listener = partial(_announce_latest, order.follower)
            self._registry = trackers.ModelRegistry()
        if order.around is not None:
            self._around.enter_context(order.around(run))
        self._environ = dict(os.environ)
        self._unwatched = Unwatched() if order.is_unwatched else None

    def _seed(self, seed: int) -> Undo:
        seeds = self._order.seeds
        self._seeding = WatchedSeeding(seed, (), lambda *_: True, count_draws=True, seeds=seeds)
        return lambda: None

    def _fail(self, error: BaseException) -> None:
        self._run.hear_children()
        if self._run.steps.have_ended:  # the error comes from being ended early
            return
        outcome, frames = self._outcome, error.__traceback__
        while frames is not None and frame_owner(frames.tb_frame) is ownership.Owner.RUNNER:
            frames = frames.tb_next
        self._error, outcome.trial.error = error, type(error).__name__
        outcome.trial.shortage = problems.headline(error) if problems.is_shortage(error) else None
        if isinstance(error, SystemExit):
            outcome.traceback = f"The program ended with sys.exit({error.code!r})."
        elif isinstance(error, ProgramError):
            outcome.traceback = str(error)
        else:
            outcome.traceback = "".join(traceback.format_exception(type(error), error, frames))
            with problems.contained("look at the failed statement"):
                outcome.trial.operands = digest_of_operands(error)
            if sys.excepthook is not sys.__excepthook__:
                sys.excepthook(type(error), error, frames)

    def _exit_now(self, frame: FrameType, real: Any, status: int) -> None:
        """`os._exit` skips the `atexit` functions, and so the report."""
        try:
            if os.getpid() == self._pid and not self._has_reported:
                if status:
                    self._fail(ProgramError(f"The program ended with os._exit({status})."))
                self.report()
        finally:
            real(status)

    def _take_variables(self) -> None:
        if os.getpid() != self._pid or (code := self._code) is None:
            return
        run, self._code = self._run, None
        try:
            synchronize(run.devices)  # compiled code may have further steps to report, or an error
        except RuntimeError as error:
            self._fail(error)
        run.steps.values()  # fetch the digests while the devices can still be used
        if not (run.steps.alone or self._outcome.trial.error):
            take_variables(vars(self._main), code, {})
        self._outcome.trial.used_gpu = driver.has_started()
        if self._order.reference is None:
            self._outcome.trial.settings = environment.settings()

    def finish(self) -> None:
        """Report, as the last of the `atexit` functions."""
        self.report()
        if os.getpid() == self._pid and self._order.is_discarded:
            os._exit(0)  # all that is left is to free the modules, which takes PyTorch 0.4 s

    def report(self) -> None:
        """Write the outcome for the audit. This does nothing in any other process, or twice."""
        if os.getpid() != self._pid or self._has_reported:
            return
        self._take_variables()
        outcome, run, self._has_reported = self._outcome, self._run, True
        outcome.generators, outcome.unseeded = list(positions()), self._seeding.drew()
        if self._is_first:
            self._describe(outcome)
        outcome.variables = imports.changes(self._environ, os.environ)
        run.hear_children()
        error, self._error = self._error, None
        self._around.__exit__(*(type(error), error, error.__traceback__) if error else [None] * 3)
        if run.steps.replicas.drift is not None:
            outcome.trial.error, outcome.drift = "ProgramError", run.steps.replicas.drift
        self._scope.close()
        outcome.steps, outcome.was_cut = max(run.steps.count, run.steps.most), run.steps.have_ended
        outcome.real_names, outcome.trial.problems = run.real_names, self._problems
        for kind, places in self.sites.items():
            outcome.trial.sites[kind] = outcome.trial.sites.get(kind, {}) | places
        self._memo.save()
        protocol.write(self._folder / "outcome", outcome)

    def _describe(self, outcome: Outcome) -> None:
        """Add what the audit needs to know of the program itself."""
        outcome.caches = caches.prefixes(os.environ, (x.name for x in outcome.imports), self._start)
        if self._unwatched is not None:
            ours = os.path.realpath(self._folder)
            outcome.unwatched_change = self._unwatched.evidence((*outcome.caches, ours))
        outcome.sources, outcome.shown = self._sources(), self._shown()
        outcome.adopted = ownership.adopted()
        outcome.has_ops = any(library.shows_ops for library in registry.loaded())
        outcome.registers_models = self._registry.was_written
        outcome.idle_states = self._idle_states()

    def _idle_states(self) -> set[str]:
        """A checkpoint often has every generator's state, whether or not the program uses it."""
        used = {*self._outcome.unseeded, *self._seeding.seeded_by_user()}
        states = of_each(lambda source: None if source.name in used else source.get_state())
        (alone := Run(0, copy=False, everything=True)).take("", states, "", Origin.CHECKED, "")
        return {leaf.digest for leaf in alone.values().values() if leaf.shape}

    def _sources(self) -> list[str]:
        return list(dict.fromkeys([*secrets.own_files(), *self._scripts]))

    def _shown(self) -> Sequence[str]:
        if self._order.shown or self._shown_at_first == list(self._program):
            return self._order.shown or self._program
        now = secrets.hide_arguments(self._program, self._sources())
        words = zip(self._program, self._shown_at_first, now, strict=True)
        return [given if given == at_first else later for given, at_first, later in words]

    def _hidden_values(self) -> list[str]:
        return secrets.hidden_values(self._program, self._shown())


def _announce_latest(folder: Path, made: Sequence[imports.Import]) -> None:
    protocol.write(protocol.import_file(folder, len(made) - 1), made[-1])


class _Memo(dict[object, Any]):
    """What runs share, such as the outputs of frozen ops. Arrays are read only where needed."""

    def __init__(self, folder: Path, *, with_arrays: bool) -> None:
        self._files = {False: folder / "memo"} | ({True: folder / "arrays"} if with_arrays else {})
        for file in filter(Path.exists, self._files.values()):
            self.update(protocol.read(file))

    def save(self) -> None:
        for has_arrays, file in self._files.items():
            if part := {key: x for key, x in self.items() if isinstance(key, type) != has_arrays}:
                protocol.write(file, part)


@contextmanager
def comparing_sides(run: Run, *, opens: bool) -> Iterator[None]:
    """Record a run that fails a check, and give its trial the place where the two sides diverge."""
    from pytest_gpudet._comparing.sides import Sides

    sides = Sides(opens=opens)
    try:
        with sides.recording(run):
            yield
    finally:
        with problems.contained("compare the two sides of the check"):
            run.parting = sides.parting()


def _measure_margins(stack: ExitStack) -> object:
    from pytest_gpudet._margins import hooks, instrument, listening

    readings = listening.Readings()
    stack.callback(instrument.instrument_imports())
    listening.watch_checks(stack, readings.hear)
    stack.enter_context(hooks.enabled())
    return readings


def _limit_the_ending() -> None:
    """Set a deadline, since a thread or a child may wait forever for a program that has ended."""
    threads_have_ended = threading.Event()
    atexit.register(threads_have_ended.set)

    def exit_late() -> None:
        if threads_have_ended.wait(_FOR_THREADS):
            threading.Event().wait(_FOR_CLEANUP)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(0)

    threading.Thread(target=exit_late, daemon=True).start()
