"""Store the trace of a test's first run, and compare it with one that was stored before."""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing import store
from pytest_gpudet._comparing.folders import Folder, own_rank
from pytest_gpudet._comparing.graph import Chunk
from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.recording import Recording, outputs_of
from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._devices import environment
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._patching.ownership import shorten
from pytest_gpudet._report.result import TraceCheck
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.trials import Halt, Trial
from pytest_gpudet._values.run import Run

_PROGRAM = "__main__"  # a program's trace has one name, so that it can be compared with another's


def with_trace(case: Case, noise: NoiseFilter, make_runs: Callable[[], Findings]) -> Findings:
    """Makes the planned runs, of which the first is traced, and sets the case's `trace_check`."""
    with ExitStack() as stack:
        tracer = _Tracer(case, stack)
        if case.plan.pinned_seed is None and (seed := tracer.stored_seed()) is not None:
            case.seed = seed
        case.around_call = tracer.recording
        findings = make_runs()
        if findings.first.error or findings.first.skipped or findings.interrupted:
            return findings
        check = tracer.check([*map(str, noise.dropped)])
        if check.parting and check.fails and _may_be_a_time(check.parting, findings.first):
            with suppress(Halt):
                noise.examine_all(findings.first)
            check = tracer.check([*map(str, noise.dropped)]) if noise.dropped else check
        case.trace_check = check
    return findings


def _may_be_a_time(parting: Parting, trial: Trial) -> bool:
    """Tells whether what differs may be no result, which only further runs can show."""
    names = (str(key) for key, x in trial.values.items() if x.is_doubtful and "64" in x.dtype)
    return parting.place.phase is None and parting.result.startswith(tuple(names))


class _Tracer:
    """Serves one test under --gpudet-trace or --gpudet-against."""

    def __init__(self, case: Case, stack: ExitStack) -> None:
        """Its temporary file, if it needs one, lasts until `stack` closes."""
        self._case, self._stack, self._rank = case, stack, own_rank() if case.is_program else None
        self._name = _PROGRAM if case.is_program else case.name.stable
        self._own: Path | None = None  # once it is written
        self._problem: str | None = None
        self._other: Path | None = None
        if (folder := case.session.traces.against) is not None:
            self._other = folder.file_for(self._name, self._rank)

    def stored_seed(self) -> int | None:
        try:
            return store.read_header(self._other).seed if self._other else None
        except store.TraceError:  # `check` will say so
            return None

    @contextmanager
    def recording(self, run: Run) -> Iterator[None]:
        """Writes the trace while the block calls the test. No failure to write stops the test."""
        __tracebackhide__ = True
        try:
            writer = self._open(run)
        except OSError as error:
            self._fail(error)
            yield
            return

        def write(chunk: Chunk) -> None:
            try:
                if self._problem is None:
                    writer.add(chunk)
            except OSError as error:
                self._fail(error)

        recording, has_returned = Recording(write), False
        try:
            with recording.watching(run.is_paused):
                yield
            has_returned = True
        finally:
            try:
                if self._problem is None and recording.is_ours():
                    outputs = outputs_of(run.values())
                    is_whole = has_returned and not run.steps.have_ended
                    writer.end(outputs, sorted(recording.hidden_by), is_whole=is_whole)
            except OSError as error:
                self._fail(error)
            writer.close()

    def _open(self, run: Run) -> store.Writer:
        session = self._case.session
        if (folder := session.traces.to_write) is None:
            temporary = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudet-"))
            folder = Folder(Path(temporary), session.base_seed)
        path, root = folder.file_for(self._name, self._rank), str(session.config.rootpath)
        machine = environment.flat(environment.machine(session.devices.discovery))
        versions = {name: str(x) for name, x in machine.items() if os.sep not in str(x)}
        name = re.sub(r"\[.*", "[...]", self._name)  # a parameter may be a secret, or a path
        header = store.Header(name, run.seed, session.base_seed, self._rank, versions)
        writer = store.Writer(path, header, lambda site: _relative(site, root))
        self._own = path
        return writer

    def _fail(self, error: OSError) -> None:
        self._problem = f"The trace could not be written: {error.strerror or error}."

    def check(self, left_out: Collection[str] = ()) -> TraceCheck:
        """Compares the traces, but for the results that `left_out` names."""
        if self._problem or self._own is None:
            return TraceCheck(problem=self._problem)
        is_stored = self._case.session.traces.to_write is not None
        if (other := self._other) is None:
            return TraceCheck(is_stored)
        folder = self._case.session.names.path_argument(other.parent)
        found = TraceCheck(is_stored, folder, is_exact=self._case.session.options.exact)
        if not other.exists():
            what = "test" if self._rank is None else "rank"
            what = "program" if self._case.is_program and self._rank is None else what
            return found._replace(problem=f"{folder} has no trace of this {what} to compare with.")
        try:
            parting = compare_files(self._own, other, left_out)
        except store.TraceError as error:
            return found._replace(problem=f"The stored trace cannot be used: {error}.")
        except Exception as error:
            why = problems.headline(error)
            return found._replace(problem=f"gpudet could not compare the traces: {why}")
        if parting is None:
            return found._replace(
                problem=f"Nothing was compared: this run and the one in {folder} have no result in "
                "common. Return or record what it computes, under the same names."
            )
        where = parting.place.where
        text = source_line(os.path.join(self._case.session.config.rootpath, where)) if where else ""
        return found._replace(parting=replace(parting, text=text))


def _relative(site: str, root: str) -> str:
    """Spells a `file:line` from the project's root or its package, or else by its name alone."""
    found = shorten(site, root)
    return os.path.basename(found) if os.path.isabs(found) else found
