"""Make each run of a program in its own process, with its files guarded.

The first run starts a new interpreter ("cold"), as under `python`, and records the libraries that
it imports. Later runs are forked from a parent, which imports each of those just after it.
"""

import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._command.files import CannotRun, Files
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._libraries import problems
from pytest_gpudet._processes import protocol
from pytest_gpudet._processes.imports import Import
from pytest_gpudet._processes.parents import CAN_FORK, Interpreter, Parent, Supervisor
from pytest_gpudet._processes.protocol import Word
from pytest_gpudet._program import trackers
from pytest_gpudet._program.messages import Launch, Order, Outcome
from pytest_gpudet._runs.trials import Process, Trial
from pytest_gpudet._values import channel

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in _ENDING if hasattr(signal, name)]
"""The signals with which a user or a scheduler ends the audit."""
_NOT_HANDED_DOWN = ("PYTEST_VERSION", "PYTEST_CURRENT_TEST", channel.VARIABLE)
_KILLED = -9
_QUIET_WAIT = 2.0  # seconds for which we wait for a run's children without saying so


class TooSlow(Exception):
    """A run, or the imports before it, took longer than was allowed."""


class Runs:
    def __init__(self, program: Sequence[str], files: Files, folder: Path, linger: float) -> None:
        """`folder` is for our own use. `linger` is how long a run's children may outlive it."""
        self._program, self._files, self._folder, self._linger = program, files, folder, linger
        self._supervisor, self._numbers = Supervisor(files), itertools.count()
        self.first: Outcome | None = None
        self.imports: list[Import] = []  # those that a parent can make
        self._has_begun = False
        self.borrowed: dict[int, Parent] = {}  # by its hash seed

    def learn(self, first: Outcome) -> None:
        """Learn from the first run, which may belong to the audit that started this one."""
        self.first, self.imports = first, list(first.imports)

    def borrow(self, parent: Parent, descriptors: Iterator[int]) -> None:
        """Take over a parent from the audit that has started this one."""
        parent.take_over(descriptors)
        (parent.folder / "memo").unlink(missing_ok=True)  # which counts the emulated orders
        launch: Launch = protocol.read(parent.folder / "launch")
        self.borrowed[launch.process.hash_seed] = self._supervisor.adopt(parent)

    def known(self) -> Outcome | None:
        """Return what another audit of the same program can `learn` from."""
        held_open = self._files.guard.held_open if self._files.guard else set()
        first = self.first and replace(self.first, trial=Trial(Conditions(0)))
        return first and replace(first, imports=self.imports, held_open=held_open)

    def start(self, process: Process, imports: Sequence[Import]) -> Parent:
        """Start a parent, which makes these imports before it forks."""
        env = {name: x for name, x in os.environ.items() if name not in _NOT_HANDED_DOWN}
        number = next(self._numbers)
        if not (is_first := self.first is None and number == 0):
            scratch = self._folder / "mlruns"
            registers = self.first is not None and self.first.registers_models
            env = trackers.switched_off(env, scratch, registers_models=registers)
        env |= {"PYTHONHASHSEED": str(process.hash_seed), **process.env}
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        python = [*process.under, sys.executable, *flags]
        interpreter = Interpreter(python, "pytest_gpudet._program.start", sys.path, env)
        interpreter = interpreter._replace(stdout=_nowhere(), is_shown=is_first)
        launch = Launch(self._program, process, not (self._files.keep or self._files.unwatched))
        try:
            (folder := self._folder / str(number)).mkdir()
            protocol.write(folder / "launch", launch)
            parent = self._supervisor.adopt(Parent(folder, interpreter))
            parent.import_ahead(imports)
        except OSError as error:
            raise CannotRun(f"no process could be started ({error}).") from None
        return parent

    def close(self, parent: Parent) -> None:
        self._supervisor.close(parent)

    def close_all(self) -> None:
        self._supervisor.close_all()

    def make(self, parent: Parent, order: Order, patience: float) -> Outcome:
        """Make one run. Raises `CannotRun`, or `TooSlow` after the given time."""
        supervisor, outcome = self._supervisor, None
        with signals_held_back(supervisor.signals):
            if not self._has_begun:
                self._begin(parent)
            self._files.begin_run()
            try:
                self._make_ready(parent, patience)
                outcome = self._run(parent, order, patience)
            finally:
                self._files.end_run(outcome, was_interrupted=bool(supervisor.signals))
        shutil.rmtree(self._folder / "mlruns", ignore_errors=True)
        return outcome or self._abrupt_end(parent, order)

    def _begin(self, parent: Parent) -> None:
        self._has_begun = True
        self._supervisor.wait(lambda: Word.HELLO in parent.heard)
        error = parent.heard.get(Word.HELLO) or 0
        why = "that needs Linux 5.5 or later, on x86-64 or ARM64"
        why = f"seccomp: {os.strerror(error)}" if error and sys.platform == "linux" else why
        self._files.watch(why if parent.listener is None else None)
        if self.first and self._files.guard:
            self._files.guard.caches = self.first.caches
            self._files.guard.held_open |= self.first.held_open

    def _make_ready(self, parent: Parent, patience: float) -> None:
        """Wait for its imports. What those write is undone with this run."""
        if not self._supervisor.make_ready(parent, patience, self.imports):
            raise TooSlow
        if parent.socket and self._files.guard and parent.listener is None:
            raise CannotRun("the system has stopped reporting changes to files.")

    def drop_stale_imports(self, parent: Parent, outcome: Outcome) -> bool:
        """Return True if the run must be made again.

        That happens if it changed an environment variable that a library had read when the parent
        imported it. From then on, each run imports that library itself.
        """
        usual = self.first.variables if self.first else {}
        varying = {name for name, value in outcome.variables.items() if usual.get(name) != value}
        for number, each in enumerate(parent.imports):
            if not varying.isdisjoint(each.variables):
                self.imports = self.imports[:number]
                parent.restart(number)
                return True
        return False

    def _run(self, parent: Parent, order: Order, patience: float) -> Outcome | None:
        """Return only once no process of the run can change a file."""
        wait, signals = self._supervisor.wait, self._supervisor.signals
        if signals:
            return None
        is_unwatched = bool(self._files.unwatched and not self.first)
        # Without optimizer steps, a file that it leaves open may hold its only results.
        needs_files = self.first and self.first.written and not self.first.steps
        is_discarded = bool(self._files.guard and self.first and not needs_files)
        if self._files.guard is None:  # nothing could keep the follower from changing files
            order = order._replace(follower=None)
        parent.begin_run(order._replace(is_unwatched=is_unwatched, is_discarded=is_discarded))
        try:
            has_exited = wait(lambda: Word.EXITED in parent.heard, patience)
            if signals and self.first is None:  # it may want to save a checkpoint
                parent.send_signal(signals[0])
                wait(lambda: Word.IDLE in parent.heard, self._linger)
            if not (has_exited or signals):
                raise TooSlow
            outcome: Outcome | None = parent.outcome()
            if not (signals or (outcome and outcome.was_cut)):
                self._wait_for_children(parent)
                if outcome and not outcome.trial.error and (status := parent.heard[Word.EXITED]):
                    problems.listener(f"gpudet: the program crashed at exit (status {status}).")
            return outcome
        finally:
            self._supervisor.end_run(parent)

    def _wait_for_children(self, parent: Parent) -> None:
        def wait(seconds: float) -> bool:
            return self._supervisor.wait(lambda: Word.IDLE in parent.heard, seconds)

        if wait(_QUIET_WAIT) or self._supervisor.signals:
            return
        if self.first is not None:
            wait(self._linger)
            return
        print("gpudet: waiting for the processes that the program has left running.", flush=True)
        if not (wait(self._linger) or self._supervisor.signals or self._files.undoes_all):
            parent.leave()
            self._files.forbid_runs(
                f"a process that the program started is still running after {self._linger:.0f} s, "
                "and could write during the next run. It was left running. Have the program end "
                "it, or raise --budget, of which a tenth is allowed for this."
            )
            self._linger = 0

    def _abrupt_end(self, parent: Parent, order: Order) -> Outcome:
        """Describe a run that did not report. With status 0, it may have called `exec`."""
        status = parent.heard.get(Word.EXITED, 0)
        if status == 0 and not (self.first and self.first.trial.values):
            return Outcome(Trial(order.conditions))
        how = (
            f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        )
        text = f"The process ended abruptly, with {how}.\n{parent.last_words()}"
        was_killed = status == _KILLED and self.first is not None  # as when memory runs out
        return Outcome(Trial(order.conditions, error="an abrupt end", void=was_killed), text)


@functools.cache
def _nowhere() -> int:
    """Return a sink for later runs' output. It is a terminal if ours is, so runs act alike."""
    if not (CAN_FORK and sys.stdout.isatty()):
        return subprocess.DEVNULL
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, termios.tcgetwinsize(sys.stdout))

    def discard() -> None:
        while os.read(screen, 2**16):
            pass

    threading.Thread(target=discard, daemon=True).start()
    return terminal


@contextmanager
def signals_held_back(heard: list[int]) -> Iterator[None]:
    """Collect Ctrl-C and similar signals in `heard`, and raise only when the block ends."""
    heard.clear()
    with ExitStack() as stack:
        for number in SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handler = signal.signal(number, lambda number, frame: heard.append(number))
                stack.callback(signal.signal, number, handler)
        try:
            yield
        finally:
            if heard:
                raise KeyboardInterrupt
