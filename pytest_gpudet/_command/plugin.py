"""The hooks by which pytest has one test, the program, and says of it only what we print."""

import json
import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import pytest

from pytest_gpudet._command import SAVED, program, pytest_arguments
from pytest_gpudet._harness.session.reproduce import Command, Commands
from pytest_gpudet._harness.session.secrets import hide
from pytest_gpudet._harness.session.state import SESSION
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._report import summary
from pytest_gpudet._report.result import Result
from pytest_gpudet._report.words import counted, some
from pytest_gpudet._seeding.generators import WatchedSeeding
from pytest_gpudet._values import active

_UNSEEDED = (
    "gpudet: it draws from a global generator that it does not seed. Each run here got the same "
    "seed, but under `python` they will differ."
)
_NO_VALUES = (
    "gpudet: nothing was compared, so this proves little. Leave the results in global variables, "
    "or pass them to pytest_gpudet.record(name, value)."
)


class _File(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _Program.from_parent(self, name="__main__")


class _Program(pytest.Item):
    gpudet_is_program = True
    _runs = 0

    def runtest(self) -> None:
        __tracebackhide__ = True
        assert active.run is not None
        active.run.imports_anew = True
        self._runs += 1
        seeding = WatchedSeeding(active.run.seed, (), lambda *seeded: True, count_draws=True)
        with closing(seeding):
            program.run(self.config.option.program, quietly=self._runs > 1)
            if self._runs == 1 and seeding.drew():
                problems.listener(_UNSEEDED)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> str:
        """As Python would print it."""
        error, frames = excinfo.value, excinfo.value.__traceback__
        if isinstance(error, program.ProgramError):
            return str(error)
        while frames is not None and frame_owner(frames.tb_frame) is Owner.RUNNER:
            frames = frames.tb_next
        return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class _Commands(Commands):
    def quick(self, item: pytest.Item, argument: str) -> str:
        return str(self.for_test(item))

    def for_test(
        self,
        node: Any,
        *,
        before: Sequence[pytest.Module | pytest.Item] = (),
        after: Sequence[pytest.Module] = (),
        env: Mapping[str, str] | None = None,
        **overrides: object,
    ) -> Command:
        flags, words = self.our_flags(overrides), self._config.option.program
        if self._config.option.keep_files:
            flags.append("--keep-files")
        start = 2 if words[0] == "-m" else 1
        shown = [each.replace("gpudet-", "", 1) for each in flags]
        shown = ["gpudet", *shown, *words[:start], *hide(words[start:])]
        return Command({**self._env(), **(env or {})}, [*pytest_arguments(words), *flags], shown)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--program", type=json.loads)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config, ours = session.config, session.config.stash[SESSION]
    ours.commands = _Commands(
        config, ours.options, ours.names, ours.start, ours.base_seed, ours.isolation.builds
    )
    ours.has_summary = False
    config.pluginmanager.register(_Listener(config))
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


class _Listener:
    """Prints the outcome, in place of pytest and of our summary of a suite."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._lines += ["", *_without_rules(report.longreprtext)]
        if packed := getattr(report, "gpudet", None):
            self._lines += self._verdict(Result.unpack(packed))

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        self._lines.append(str(warning_message.message))

    def _verdict(self, result: Result) -> Iterator[str]:
        yield from (f"gpudet: left out {line}" for line in summary.left_out(result))
        if result.baseline and not result.baseline.mismatches:
            updating = self._config.stash[SESSION].options.baseline_update
            yield from summary.baseline([result], updating=updating, written=updating)
        if result.known and result.differed:
            yield "gpudet: its runs differ, as is known."
        elif not result.reproduce:
            runs = counted(result.runs or 0, "run")
            names = dict.fromkeys(re.split(r"[.\[{]", each.name)[0] for each in result.values)
            same = f"gpudet: {runs} gave the same bits in {some(list(names), 5)}"
            same += f" (--seed={result.base_seed})."
            yield same if result.compared else _NO_VALUES

    def pytest_unconfigure(self) -> None:
        for line in self._lines:
            # Our flags have shorter names here. The command has the user's own words.
            text = line if line.startswith("Reproduce: ") else line.replace("--gpudet-", "--")
            print(text)


def _without_rules(text: str) -> list[str]:
    return [re.sub(r"^-+ gpudet -+$", "", line) for line in text.split("\n")]
