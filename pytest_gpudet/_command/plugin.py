"""The hooks by which pytest has one test, the program, and says of it only what we print."""

import gc
import json
import os
import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import pytest

from pytest_gpudet._command import NOT_CHECKED, SAVED, compared, program, pytest_arguments
from pytest_gpudet._harness.session.reproduce import Command, Commands
from pytest_gpudet._harness.session.secrets import hide
from pytest_gpudet._harness.session.state import SESSION
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner
from pytest_gpudet._report import atomics, differences, margins, parting, summary
from pytest_gpudet._report.result import Result, TraceCheck
from pytest_gpudet._report.words import counted
from pytest_gpudet._seeding.generators import WatchedSeeding
from pytest_gpudet._values import active
from pytest_gpudet._values.recorder import Key, Leaf
from pytest_gpudet._values.replicas import Drift

_UNSEEDED = (
    "gpudet: it draws from a global generator that it does not seed. Each run here got the same "
    "seed, but under `python` they will differ."
)
_NO_VALUES = (
    "gpudet: nothing was compared{}. Save the results, leave them in variables of the top level or "
    "of a function that it calls, or pass them to pytest_gpudet.record(name, value)."
)
_ONE_RUN = "gpudet: nothing was compared, since there was only one run and no baseline."
_NO_STEPS = (
    "gpudet: --steps ended nothing, since no step of a PyTorch or Optax optimizer was seen. A "
    "program that updates its parameters itself must be shortened by its own options."
)
_LONG = 20  # seconds that an audit must have before it, for us to say so
_LARGE = 1  # seconds of a run that may have left much memory, and workers, in cycles


class _File(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _Program.from_parent(self, name="__main__")


class _Program(pytest.Item):
    gpudet_is_program = True
    _runs = 0
    values: Mapping[Key, Leaf] = {}  # of the first run
    ran = program.Ran([], {})  # and what else is known of it

    def runtest(self) -> None:
        __tracebackhide__ = True
        run, option, started = active.run, self.config.option, time.perf_counter()
        assert run is not None
        run.imports_anew = True
        run.steps.last = run.steps.last or option.steps
        self._runs += 1
        seeding = WatchedSeeding(run.seed, (), lambda *seeded: True, count_draws=True)
        with closing(seeding):
            ran = program.run(option.program, run, quietly=self._runs > 1)
            if self._runs == 1 and seeding.drew():
                problems.listener(_UNSEEDED)
        run.hear_children()
        values, seconds = run.values(), time.perf_counter() - started
        if seconds > _LARGE:
            gc.collect()
        if run.steps.replicas.drift is not None:
            raise program.ProgramError(_drifted(run.steps.replicas.drift))
        if self._runs == 1:
            self.values, self.ran = values, ran
            steps = max(run.steps.count, run.steps.most)
            if option.steps and not steps:
                problems.listener(_NO_STEPS)
            self._say_what_to_expect(seconds, steps)

    def _say_what_to_expect(self, seconds: float, steps: int) -> None:
        session = self.config.stash[SESSION]
        plan, options = session.plans[self], session.options
        more = (plan.repeats + plan.processes) * plan.seeds - 1
        if more * seconds < _LONG or session.start.child is not None:
            return
        words = [
            f"\ngpudet: run 1 took {_duration(seconds)}. Expect {counted(more, 'more run')}, or "
            f"up to {_duration(more * seconds)}, and a few others if it keeps times in variables."
        ]
        if options.diagnose and options.budget:
            words.append(f"If they differ, diagnosis takes up to {_duration(options.budget)}.")
        if steps > 1 and not self.config.option.steps:
            words.append(f"It took {steps:,} optimizer steps; --steps=N ends each run after N.")
        print(*words, flush=True)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> str:
        """As Python would print it."""
        error, frames = excinfo.value, excinfo.value.__traceback__
        if isinstance(error, program.ProgramError):
            return str(error)
        while frames is not None and frame_owner(frames.tb_frame) is Owner.RUNNER:
            frames = frames.tb_next
        return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _drifted(drift: Drift) -> str:
    return (
        f"The replicas on ranks {drift.ranks[0]} and {drift.ranks[1]} differ after optimizer step "
        f"{drift.step}, in {differences.parameters(drift.names, drift.total, drift.model)}\n"
        "DistributedDataParallel keeps them equal only if each forward pass calls the wrapper, the "
        "last before a step is outside no_sync(), and all ranks update alike."
    )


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
        if steps := overrides.get("steps") or self._config.option.steps:
            flags.append(f"--steps={steps}")
        start = 2 if words[0] == "-m" else 1
        shown = [each.replace("gpudet-", "", 1) for each in flags]
        shown = ["gpudet", *shown, *words[:start], *hide(words[start:])]
        return Command({**self._env(), **(env or {})}, [*pytest_arguments(words), *flags], shown)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--program", type=json.loads)
    parser.addoption("--steps", type=int)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config, ours = session.config, session.config.stash[SESSION]
    ours.commands = _Commands(
        config, ours.options, ours.names, ours.start, ours.base_seed, ours.isolation.builds
    )
    ours.has_summary = False
    config.pluginmanager.register(_Listener(session))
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

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._proves_nothing = False
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._lines += ["", *_without_rules(report.longreprtext)]
        if packed := getattr(report, "gpudet", None):
            self._lines += self._verdict(Result.unpack(packed))

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        if (text := str(warning_message.message)) not in self._lines:  # as a failure's remark
            self._lines.append(text)

    def _verdict(self, result: Result) -> Iterator[str]:
        yield from (f"gpudet: left out {line}" for line in summary.left_out(result))
        if self._config.stash[SESSION].start.child is None:
            yield from atomics.summary([result], verbose=True, flag="--shake")
        if result.margins:
            asked = self._config.stash[SESSION].options.margins
            yield from margins.summary([result], asked=asked, verbose=False)
        if result.baseline and not result.baseline.mismatches:
            updating = self._config.stash[SESSION].options.baseline_update
            yield from summary.baseline([result], updating=updating, written=updating)
        if result.trace and not result.reproduce:
            yield from self._of_trace(result.trace, result.base_seed)
            if result.runs == 1:
                return
        if result.known and result.differed:
            yield "gpudet: its runs differ, as is known."
        elif not result.reproduce and self._config.stash[SESSION].start.child is None:
            yield self._pass(result)

    def _of_trace(self, check: TraceCheck, seed: int) -> Iterator[str]:
        if check.is_stored:
            yield f"gpudet: stored its trace (--seed={seed})."
        if check.parting is not None:
            yield f"gpudet: compared with {check.against}. {parting.describe(check.parting)}"

    def _pass(self, result: Result) -> str:
        """Says what was compared, or why that was nothing."""
        from pytest_gpudet._command.settings import settings

        [item], options = self._session.items, self._config.stash[SESSION].options
        assert isinstance(item, _Program)
        self._proves_nothing = True
        if not result.compared:
            return _NO_VALUES.format("")
        kept = {Key(each.name, each.occurrence) for each in result.values}
        values = {key: leaf for key, leaf in item.values.items() if key in kept}
        constants = settings(values, dict.fromkeys(item.ran.sources), self._config.option.program)
        results = {key: leaf for key, leaf in values.items() if key not in constants}
        if values and not results:
            return _NO_VALUES.format(
                f" but settings and constants: {compared.describe(values, {})}"
            )
        if result.runs == 1 and not (options.baseline or options.lists_tests):
            return _ONE_RUN
        self._proves_nothing = False
        runs = counted(result.runs or 0, "run")
        what = compared.describe(results, item.ran.saved) if results else "what it recorded"
        return f"gpudet: {runs} gave the same bits in {what} (--seed={result.base_seed})."

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._proves_nothing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = NOT_CHECKED

    def pytest_unconfigure(self) -> None:
        for line in self._lines:
            # Our flags have shorter names here. The command has the user's own words.
            text = line if line.startswith("Reproduce: ") else line.replace("--gpudet-", "--")
            print(text)


def _without_rules(text: str) -> list[str]:
    return [re.sub(r"^-+ gpudet -+$", "", line) for line in text.split("\n")]
