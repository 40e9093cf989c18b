"""Store the trace of a test's first run, and compare it with one that was stored before."""

import os
import re
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._devices import environment
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._recording import store
from pytest_gpudet._recording.folders import Folder, own_rank
from pytest_gpudet._recording.recording import STORED_ROWS
from pytest_gpudet._recording.tracer import Tracer
from pytest_gpudet._report.result import TraceCheck
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.trials import Halt, Trial

_PROGRAM = "__main__"  # a program's trace has one name, so that it can be compared with another's


def with_trace(case: Case, noise: NoiseFilter, make_runs: Callable[[], Findings]) -> Findings:
    """Makes the planned runs, of which the first is traced, and sets the case's `trace_check`."""
    with (
        tempfile.TemporaryDirectory(prefix="gpudet-", dir=case.session.traces.scratch) as scratch,
        _Traces(case, Path(scratch)) as traces,
    ):
        if case.plan.pinned_seed is None and (seed := traces.stored_seed()) is not None:
            case.seed = seed
        case.around_call = traces.tracer.recording
        findings = make_runs()
        has_crashed = case.is_program and findings.first.error not in (None, "AssertionError")
        if has_crashed or findings.first.skipped or findings.interrupted:
            return findings
        check = traces.check([*map(str, noise.dropped)])
        if (
            check.parting
            and check.fails
            and not findings.failed
            and _may_be_a_time(check.parting, findings.first)
        ):
            with suppress(Halt):
                noise.examine_all(findings.first)
            check = traces.check([*map(str, noise.dropped)]) if noise.dropped else check
        case.trace_check = check._replace(has_raised=findings.first.error is not None)
    return findings


def _may_be_a_time(parting: Parting, trial: Trial) -> bool:
    """Tells whether what differs may be no result, which only further runs can show."""
    names = (str(key) for key, x in trial.values.items() if x.is_doubtful and "64" in x.dtype)
    return parting.place.phase is None and parting.result.startswith(tuple(names))


class _Traces:
    """Serves one test under --gpudet-trace or --gpudet-against."""

    def __init__(self, case: Case, scratch: Path) -> None:
        session, self._case = case.session, case
        self._rank = own_rank() if case.is_program else None
        name = _PROGRAM if case.is_program else case.name.stable
        against = session.traces.against
        self._other = None if against is None else against.file_for(name, self._rank)
        machine = environment.flat(environment.machine(session.devices.discovery))
        header = store.Header(
            re.sub(r"\[.*", "[...]", name),  # a parameter may be a secret, or a path
            case.seed,
            session.base_seed,
            self._rank,
            {key: value for key, value in machine.items() if os.sep not in value},
            0 if session.options.exact else STORED_ROWS,
        )
        path = (session.traces.to_write or Folder(scratch, 0)).file_for(name, self._rank)
        draft, root = path.with_suffix(".draft"), str(session.config.rootpath)
        self.tracer = Tracer(path, draft, scratch / "note", header, root)
        self._found = _identity(path)

    def __enter__(self) -> "_Traces":
        self.__exit__()
        return self

    def __exit__(self, *exception: object) -> None:
        """A draft that is left is that of a run which crashed."""
        with suppress(OSError):
            self.tracer.draft.unlink()

    def stored_seed(self) -> int | None:
        try:
            return store.read_header(self._other).seed if self._other else None
        except store.TraceError:  # `check` will say so
            return None

    def check(self, left_out: Collection[str] = ()) -> TraceCheck:
        """Compares the traces, but for the results that `left_out` names."""
        session, tracer = self._case.session, self.tracer
        if tracer.note.exists():
            why = f"The trace could not be written: {tracer.note.read_text()}."
            return TraceCheck(problem=why)
        is_written = _identity(tracer.path) != self._found
        if not is_written and not tracer.draft.exists():
            return TraceCheck(problem="No trace of the run was written.")
        found = TraceCheck(is_stored=is_written and session.traces.to_write is not None)
        if (other := self._other) is None:
            return found
        folder, options = session.names.path_argument(other.parent), session.options
        found = found._replace(against=folder, is_exact=options.exact, tolerance=options.tolerance)
        if not other.exists():
            what = (
                "rank" if self._rank is not None else "program" if self._case.is_program else "test"
            )
            return self._without_comparison(
                found, "no stored trace", f"{folder} has no trace of this {what} to compare with."
            )
        try:
            parting = compare_files(tracer.path if is_written else tracer.draft, other, left_out)
        except store.TraceError as error:
            return found._replace(problem=f"The stored trace cannot be used: {error}.")
        except Exception as error:
            why = problems.headline(error)
            return found._replace(problem=f"gpudet could not compare the traces: {why}")
        if parting is None:
            why = (
                f"Nothing was compared: this run and the one in {folder} have no result in common. "
                "Return or record what it computes, under the same names."
            )
            return self._without_comparison(found, "no values", why)
        where = parting.place.where
        text = source_line(os.path.join(session.config.rootpath, where)) if where else ""
        return found._replace(parting=replace(parting, text=text))

    def _without_comparison(self, found: TraceCheck, words: str, problem: str) -> TraceCheck:
        """A test is then only counted. A program is all that there was to compare."""
        return found._replace(lacks=words, problem=problem if self._case.is_program else None)


def _identity(path: Path) -> int | None:
    """A trace is replaced by another file, and never written over."""
    return path.stat().st_ino if path.exists() else None
