"""The hooks that give pytest the program as its one test, and replace pytest's output."""

import json
import os
import re
import signal
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from pytest_gpudet._command import NOT_CHECKED, SAVED, compared
from pytest_gpudet._command.files import Files
from pytest_gpudet._command.planned import Program
from pytest_gpudet._command.reproduce import ProgramCommands
from pytest_gpudet._command.runner import NotChecked
from pytest_gpudet._command.runs import SIGNALS, Runs, signals_held_back
from pytest_gpudet._harness.runners.case import PROGRAM, Case
from pytest_gpudet._harness.session.state import SESSION
from pytest_gpudet._harness.session.traces import PROGRAM_TRACE
from pytest_gpudet._libraries import problems
from pytest_gpudet._program.messages import Outcome
from pytest_gpudet._program.script import MissingModule
from pytest_gpudet._report import atomics, margins, parting, summary
from pytest_gpudet._report.result import Result, TraceCheck
from pytest_gpudet._report.words import ON_HIDDEN, printable, short_flags
from pytest_gpudet._values import secrets
from pytest_gpudet._values.phrases import counted
from pytest_gpudet._values.recorder import Key

_NO_VALUES = (
    "gpudet: nothing was compared{}. Save the results, keep them in a global variable or a "
    "variable of main(), or pass them to pytest_gpudet.record(name, value)."
)
_ONE_RUN = "gpudet: nothing was compared, since there was only one run and no baseline."
_NO_STEPS = (
    "gpudet: --steps had no effect, since no PyTorch or Optax optimizer took a step. If the "
    "program updates its parameters by hand, shorten it with its own options."
)
_OPTIONS_FIRST = "gpudet: options after the script's name go to the script. Put gpudet's before it."
_LONG = 20  # seconds; an audit that will take longer prints an estimate
_LEAST_LINGER = 10.0  # A run's children may outlive it by at least this many seconds.


class _File(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _Program.from_parent(self, name="__main__")


class _Program(pytest.Item):
    def runtest(self) -> None:
        raise NotImplementedError("A program runs in processes of its own.")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--program", type=json.loads)
    parser.addoption("--steps", type=int)
    parser.addoption("--keep-files", action="store_true")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main() -> Generator[None, object, object]:
    try:
        return (yield)
    except pytest.UsageError as error:
        print(f"gpudet: error: {short_flags(str(error))}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config, ours = session.config, session.config.stash[SESSION]
    ours.commands = ProgramCommands(
        config, ours.options, ours.names, ours.start, ours.base_seed, ours.isolation.builds
    )
    ours.has_summary = False
    config.pluginmanager.register(_Audit(session))
    for name, value in json.loads(os.environ.pop(SAVED)).items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> bool:
    config, words = session.config, session.config.option.program
    name = words[1] if words[0] == "-m" else words[0]
    path = config.invocation_params.dir / os.path.relpath(name)
    file = _File.from_parent(session, path=path, nodeid=name)
    session.items, session.testscollected = list(file.collect()), 1
    config.hook.pytest_collection_modifyitems(session=session, config=config, items=session.items)
    config.hook.pytest_collection_finish(session=session)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus() -> tuple[str, str, str]:
    return "", "", ""


class _Audit:
    """Owns the program's runs and files, and prints the outcome in place of pytest."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._ours = session.config.stash[SESSION]
        self._program: Program | None = None
        self._status: int | None = None  # If set, this replaces pytest's exit status.
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with ExitStack() as stack:
            self._begin(stack)
            try:
                return (yield)
            except NotChecked as reason:
                self._status = NOT_CHECKED
                has_run = self._program and self._program.first
                stopped = "no second run could be compared" if has_run else "no run could be used"
                self._say(f"gpudet: {stopped}, so nothing was checked: {reason}")
            except KeyboardInterrupt:
                self._status = pytest.ExitCode.INTERRUPTED
                self._say("gpudet: interrupted.")
        return True

    def _begin(self, stack: ExitStack) -> None:
        option, options, child = self._config.option, self._ours.options, self._ours.start.child
        for number in SIGNALS:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        scratch = tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        self._ours.traces = self._ours.traces._replace(scratch=folder)
        outputs = [f"{folder.resolve()}/"]
        if traces := self._ours.traces.to_write:  # the program may write there too
            outputs.append(f"{traces.path.resolve() / traces.file_for(PROGRAM_TRACE).stem}.")
        files = Files(outputs, keep=option.keep_files, undo_all=bool(option.steps or child))
        runs = Runs(option.program, files, folder, max(options.budget / 10, _LEAST_LINGER))
        if child is None:
            for line in files.abandoned():
                print(printable(line), flush=True)
        elif isinstance(child.request.first_run, Outcome):
            runs.learn(child.request.first_run)
            descriptors = iter(child.request.descriptors)
            for parent in child.request.loans:
                runs.borrow(parent, descriptors)

        def finish() -> None:
            with signals_held_back([]):
                runs.close_all()
                self._say(*files.finish())

        def make_runner(case: Case) -> Program:
            self._program = Program(case, runs, files, self._after_first_run)
            assert isinstance(self._ours.commands, ProgramCommands)
            self._ours.commands.program = self._program
            return self._program

        stack.callback(finish)
        self._session.items[0].stash[PROGRAM] = make_runner

    def _say(self, *lines: str) -> None:
        """Add lines to the output, with secrets hidden, since file names may contain arguments."""
        hidden = () if sys.stdout.isatty() else secrets.hidden()
        self._lines += [secrets.redact(line, hidden) for line in lines]

    def _after_first_run(self, outcome: Outcome) -> None:
        plan, options = self._ours.plans[self._session.items[0]], self._ours.options
        last_step, seconds = self._config.option.steps, outcome.trial.seconds
        if outcome.trial.error is not None or self._ours.start.child is not None:
            return
        if last_step and not outcome.steps:
            problems.listener(_NO_STEPS)
        more = (plan.repeats + plan.processes) * plan.seeds - 1
        if more * seconds < _LONG:
            return
        words = [
            f"\ngpudet: run 1 took {_duration(seconds)}. Expect {counted(more, 'more run')}, or "
            f"up to {_duration(more * seconds)}."
        ]
        if options.diagnose and options.budget:
            words.append(f"If they differ, diagnosis takes up to {_duration(options.budget)}.")
        if outcome.steps > 1 and not last_step:
            words.append(
                f"Run 1 had {outcome.steps:,} optimizer steps; --steps=N ends each run after N."
            )
        print(*words, flush=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        first = self._program and self._program.first
        if first and first.trial.error == MissingModule.__name__:
            self._status = pytest.ExitCode.USAGE_ERROR
            self._lines = [f"gpudet: error: {first.traceback}"]
            return
        if report.failed:
            self._lines += ["", *_without_rules(report.longreprtext)]
            if first and "sys.exit(2)" in (first.traceback or ""):  # as argparse and click do
                self._lines.append(_OPTIONS_FIRST)
        if packed := getattr(report, "gpudet", None):
            self._lines += self._verdict(Result.unpack(packed))

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        if (text := str(warning_message.message)) not in self._lines:  # A failure may show it.
            self._lines.append(text)

    def _verdict(self, result: Result) -> Iterator[str]:
        if not (result.reproduce or (self._program and self._program.first)):
            self._status = NOT_CHECKED  # The program never started, perhaps for lack of a device.
            return
        if result.failed_run and result.failed_run.void:
            self._status = NOT_CHECKED
        yield from (f"gpudet: left out {line}" for line in summary.left_out(result))
        if self._ours.start.child is None:
            yield from atomics.summary([result], verbose=True)
        if result.margins:
            asked = self._ours.options.margins
            yield from margins.summary([result], asked=asked, verbose=False)
        if result.baseline and not result.baseline.mismatches:
            updating = self._ours.options.baseline_update
            yield from summary.baseline([result], updating=updating, written=updating)
        if result.trace and result.trace.status > 1 and result.reproduce and not result.failed_run:
            self._status = NOT_CHECKED if result.trace.status == 3 else pytest.ExitCode.USAGE_ERROR
        if result.trace and not result.reproduce:
            yield from self._of_trace(result.trace, result.base_seed)
            if result.runs == 1:
                return
        if result.known and result.differed:
            yield "gpudet: the runs differ, but the program is listed as a known offender."
        elif not result.reproduce and self._ours.start.child is None:
            yield self._pass(result)

    def _of_trace(self, check: TraceCheck, seed: int) -> Iterator[str]:
        if check.is_stored:
            yield f"gpudet: stored its trace (--seed={seed})."
        if check.parting is not None:
            verdict = parting.describe(check.parting)
            yield f"gpudet: compared with the folder {check.against}. {verdict}"

    def _pass(self, result: Result) -> str:
        """Say what was compared, or why nothing was."""
        from pytest_gpudet._command.settings import settings

        first, options = self._program.first if self._program else None, self._ours.options
        assert first is not None
        self._status = NOT_CHECKED
        if not result.compared:
            return _NO_VALUES.format("")
        kept = {Key(each.name, each.occurrence) for each in result.values}
        values = {key: leaf for key, leaf in first.trial.values.items() if key in kept}
        constants = settings(values, first.sources, self._config.option.program)
        results = {key: leaf for key, leaf in values.items() if key not in constants}
        if values and not results:
            return _NO_VALUES.format(
                f" but settings and constants: {compared.describe(values, {})}"
            )
        if result.runs == 1 and not (options.baseline or options.lists_tests):
            return _ONE_RUN
        self._status = None
        files = {secrets.redact(x, secrets.hidden()): y for x, y in first.saved.items()}
        what = compared.describe(results, files) if results else "what it recorded"
        what = what if sys.stdout.isatty() else secrets.redact(what, secrets.hidden())
        if result.runs == 1:
            start = "gpudet: there was one run." if options.baseline else _ONE_RUN
            return f"{start} Its values are in {what} (--seed={result.base_seed})."
        runs = counted(result.runs or 0, "run")
        return f"gpudet: {runs} gave the same bits in {what} (--seed={result.base_seed})."

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        has_failed = session.exitstatus == pytest.ExitCode.TESTS_FAILED
        if has_failed and not session.testsfailed:  # a report could not be written
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._status is not None and (has_failed or session.exitstatus == pytest.ExitCode.OK):
            session.exitstatus = self._status

    def pytest_unconfigure(self) -> None:
        # A reproduce line quotes the user's arguments, which must not be rewritten.
        text = "\n".join(
            line if line.startswith("Reproduce: ") else short_flags(line) for line in self._lines
        )
        if (
            self._program and sys.stdout.isatty()
        ):  # Secrets are hidden in logs, but not on a terminal.
            text = text.replace(f"\n  {ON_HIDDEN}", "")
            for safe in sorted(self._program.typed, key=len, reverse=True):
                text = text.replace(safe, self._program.typed[safe])
        if self._lines and not ((ranks := self._ours.traces.ranks) and ranks.is_silent):
            print(printable(text))


def _without_rules(text: str) -> list[str]:
    return [re.sub(r"^-+ gpudet -+$", "", line) for line in text.split("\n")]
