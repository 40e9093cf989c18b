"""The hooks by which every run of a program starts from the files that the first one found."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import pytest

from pytest_gpudet._command import NOT_CHECKED
from pytest_gpudet._files import trackers
from pytest_gpudet._files.guard import CannotPutBackError, Guard, Outcome
from pytest_gpudet._files.journal import VARIABLE, Journal
from pytest_gpudet._files.states import is_within
from pytest_gpudet._files.store import Store
from pytest_gpudet._harness.runners.case import AROUND_RUN, Case
from pytest_gpudet._harness.session.state import SESSION
from pytest_gpudet._patching.attributes import replace_variable
from pytest_gpudet._report.words import printable, some
from pytest_gpudet._runs.trials import Halt

_MOST_SHOWN = 4
_WAY_OUT = "--keep-files makes the runs all the same, and puts nothing back."


class _NotChecked(BaseException):
    """Ends the audit before its planned runs are made. No handler of errors may stop it."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--keep-files", action="store_true")


def pytest_sessionstart(session: pytest.Session) -> None:
    files = _Files(session.config)
    session.config.stash[AROUND_RUN] = files.around_run
    session.config.pluginmanager.register(files)


class _Files:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._session = config, config.stash[SESSION]
        self._is_fresh = self._session.start.child is not None
        self._folder = os.path.realpath(os.getcwd())
        self._guard: Guard | None = None
        self._trouble: dict[str, str] = {}  # why there is no guard
        self._runs = 0
        self._was_stopped = False
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with ExitStack() as stack:
            if not self._is_fresh:
                self._tell_of_abandoned()
            if not self._config.option.keep_files:
                self._take_charge(stack)
            with suppress(_NotChecked):
                return (yield)
        return True

    def _tell_of_abandoned(self) -> None:
        for store in Store.abandoned(self._folder):
            with suppress(OSError):
                if not store.prune():
                    store.remove()
                    continue
            line = (
                "gpudet: an earlier audit here did not end as planned. The files that its program "
                f"changed are in {store.folder}; see the README there."
            )
            print(printable(line), flush=True)

    def _take_charge(self, stack: ExitStack) -> None:
        if self._is_fresh:
            self._guard = Guard(Journal(Store(os.environ[VARIABLE])))
            return
        options = self._session.options
        outputs = (
            options.report,
            options.html,
            options.baseline,
            options.known,
            options.lock_dir,
            options.trace,
        )
        words = self._config.option.program
        arguments = words[2:] if words[0] == "-m" else words[1:]
        try:
            self._guard = guard = Guard.begin(arguments, [str(x) for x in outputs if x])
        except OSError as error:
            self._trouble = {self._folder: f"no journal could be begun ({error})"}
            return
        stack.callback(lambda: self._lines.extend(self._describe(guard.finish())))
        stack.callback(replace_variable(VARIABLE, guard.folder))

    @contextmanager
    def around_run(self, case: Case, fresh: bool) -> Iterator[None]:
        __tracebackhide__ = True
        self._runs += 1
        try:
            if self._trouble and self._runs > 1:
                raise CannotPutBackError(self._trouble)
            with ExitStack() as stack:
                if not fresh and (self._is_fresh or self._runs > 1):
                    trackers.switch_off(stack)
                if self._guard:
                    stack.enter_context(self._guard.run(here=not fresh))
                stack.callback(trackers.finish)
                yield
        except CannotPutBackError as error:
            reasons = self._reasons(error.paths)
            if case.stage != "run":  # a failure has been found, and it stands
                raise Halt(f"The program's files cannot be put back. {reasons}") from None
            self._was_stopped = True
            which = "second" if self._runs == 2 else "further"
            self._lines.append(
                f"gpudet: no {which} run was made, as the files cannot be put back, so nothing is "
                f"proved.\n{reasons}\n{_WAY_OUT}"
            )
            raise _NotChecked from None

    def _describe(self, outcome: Outcome) -> Iterator[str]:
        deeds = {"wrote": outcome.written, "deleted": outcome.deleted}
        if done := [f"{verb} {self._list(paths)}" for verb, paths in deeds.items() if paths]:
            is_restored = self._runs > 1 and not (self._was_stopped or outcome.unrestored)
            ending = " The files are as its first run left them." if is_restored else ""
            yield f"gpudet: the program {', and '.join(done)}.{ending}"
        if outcome.unclaimed:
            yield (
                f"gpudet: {self._list(outcome.unclaimed)} changed meanwhile. That did not seem "
                "the program's doing, and was left alone."
            )
        if outcome.unrestored:
            yield "gpudet: these are not as the first run left them."
            yield self._reasons(outcome.unrestored)
        if outcome.kept_in:
            yield f"gpudet: the earlier versions are in {outcome.kept_in}; see the README there."

    def _reasons(self, paths: Mapping[str, str]) -> str:
        by_reason: dict[str, list[str]] = {}
        for path, why in paths.items():
            by_reason.setdefault(why, []).append(path)
        return "\n".join(f"  {self._list(alike)}: {why}." for why, alike in by_reason.items())

    def _list(self, paths: list[str]) -> str:
        """Name the paths as the user would. A folder stands for what is in it."""
        everything = set(paths)
        folders = {os.path.dirname(each) for each in paths}
        names = [
            self._name(path) + (os.sep if path in folders else "")
            for path in paths
            if os.path.dirname(path) not in everything
        ]
        return some(names, _MOST_SHOWN)

    def _name(self, path: str) -> str:
        name = os.path.relpath(path, self._folder) if is_within(path, self._folder) else path
        return name if name.isprintable() else ascii(name)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._was_stopped:
            session.exitstatus = NOT_CHECKED

    @pytest.hookimpl(tryfirst=True)
    def pytest_unconfigure(self) -> None:
        for line in self._lines:
            print(printable(line))
