"""Store the trace of a test's first run, and compare it with one that was stored before."""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._devices import environment
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._harness.session.ranks import Ranks
from pytest_gpudet._harness.session.traces import PROGRAM_TRACE
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._recording import store
from pytest_gpudet._recording.folders import Folder, file_of_rank, files_of_ranks
from pytest_gpudet._recording.recording import STORED_ROWS
from pytest_gpudet._recording.tracer import Tracer
from pytest_gpudet._report.result import TraceCheck
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.noise import NoiseFilter
from pytest_gpudet._runs.trials import Halt, Trial
from pytest_gpudet._values.recorder import Origin

_APART = (
    "The run in {} had another number of ranks, and only the ranks of torchrun can compare their "
    "traces together. Store this run with --trace, and compare the folders with `gpudet --diff`."
)


def with_trace(case: Case, noise: NoiseFilter, make_runs: Callable[[], Findings]) -> Findings:
    """Makes the planned runs, of which the first is traced, and sets the case's `trace_check`."""
    with (
        tempfile.TemporaryDirectory(prefix="gpudet-", dir=case.session.traces.scratch) as scratch,
        _Traces(case, Path(scratch)) as traces,
    ):
        if case.plan.pinned_seed is None and traces.stored:
            case.seed = traces.stored.seed
        case.around_call = traces.tracer.recording
        findings = make_runs()
        has_crashed = case.is_program and findings.first.error not in (None, "AssertionError")
        if has_crashed or findings.first.skipped or findings.interrupted:
            traces.give_up()
            return findings
        check = traces.check(findings.first, [*map(str, noise.dropped)])
        if (
            check.parting
            and not traces.tracer.has_peers  # a further run would need them all
            and check.fails
            and not findings.failed
            and _may_be_noise(check.parting, findings.first)
        ):
            with suppress(Halt):
                noise.examine_all(findings.first)
            check = (
                traces.check(findings.first, [*map(str, noise.dropped)]) if noise.dropped else check
            )
        case.trace_check = check._replace(has_raised=findings.first.error is not None)
    return findings


def _may_be_noise(parting: Parting, trial: Trial) -> bool:
    """Tells whether what differs may be a time or scratch memory, as only further runs can show."""
    leaves = [x for key, x in trial.values.items() if parting.result.startswith(str(key))]
    is_time = parting.place.phase is None and any(x.is_doubtful and "64" in x.dtype for x in leaves)
    return is_time or any(each.origin is Origin.HELD for each in leaves)


class _Share(NamedTuple):
    """What each rank tells rank 0 of a test."""

    name: str
    problem: str | None
    has_crashed: bool
    trace: bytes


class _Traces:
    """Serves one test under --gpudet-trace or --gpudet-against."""

    def __init__(self, case: Case, scratch: Path) -> None:
        session, self._case = case.session, case
        self._ranks = ranks = session.traces.ranks or Ranks()
        self._rank = ranks.rank if case.is_program or ranks.can_meet else None
        self._name = name = PROGRAM_TRACE if case.is_program else case.name.stable
        against, self._scratch = session.traces.against, scratch
        self._other = None if against is None else against.file_for(name)
        self.stored = self._stored_header()
        machine = environment.flat(environment.machine(session.devices.discovery))
        header = store.Header(
            re.sub(r"\[.*", "[...]", name),  # a parameter may be a secret, or a path
            case.seed,
            session.base_seed,
            self._rank,
            {key: value for key, value in machine.items() if os.sep not in value},
            0 if session.options.exact else STORED_ROWS,
            1 if self._rank is None else ranks.count,
            # So that a GPU's run can be compared bit for bit with one from a machine that has none.
            on_host=bool(self.stored and self.stored.on_host) or not session.devices.discovery.gpus,
        )
        folder = session.traces.to_write or Folder(scratch, 0)
        path = file_of_rank(folder.file_for(name), self._rank or 0)
        draft, root = path.with_suffix(".draft"), str(session.config.rootpath)
        self.tracer = Tracer(path, draft, scratch / "note", header, root, ranks.can_meet)
        self._found = _identity(path)

    def __enter__(self) -> "_Traces":
        self.__exit__()
        return self

    def __exit__(self, *exception: object) -> None:
        """A draft that is left is that of a run which crashed."""
        with suppress(OSError):
            self.tracer.draft.unlink()

    def _stored_header(self) -> store.Header | None:
        try:
            files = files_of_ranks(self._other) if self._other else []
            return store.read_header(files[0]) if files else None
        except store.TraceError:  # `check` will say so
            return None

    def give_up(self) -> None:
        if self.tracer.has_peers:
            self._ranks.stay_away()

    def check(self, trial: Trial, left_out: Collection[str]) -> TraceCheck:
        """Compares the traces, but for the results that `left_out` names."""
        tracer, problem = self.tracer, None
        written = tracer.path if _identity(tracer.path) != self._found else tracer.draft
        if tracer.note.exists():
            problem = f"The trace could not be written: {tracer.note.read_text()}."
        elif not written.exists():
            problem = "No trace of the run was written."
        if tracer.has_peers:
            found = self._check_together(written, problem, trial.error, left_out)
        else:
            found = TraceCheck(problem=problem) if problem else self._compared([written], left_out)
        is_kept = _identity(tracer.path) != self._found and not problem
        return found._replace(is_stored=is_kept and self._case.session.traces.to_write is not None)

    def _check_together(
        self, written: Path, problem: str | None, error: str | None, left_out: Collection[str]
    ) -> TraceCheck:
        """Rank 0 compares the traces of all, and tells the others."""
        ranks, has_crashed = self._ranks, error not in (None, "AssertionError", "Failed")
        trace = written.read_bytes() if self._other and not problem else b""
        own = _Share(self._name, problem, has_crashed, trace)
        shares = ranks.gather(own, to_all=False, has_failed=error is not None)
        answers = shares is not None and ranks.gather(shares and self._answer(shares, left_out))
        if not answers:
            why = "Another rank crashed or did not run this, so nothing was stored or compared."
            return TraceCheck(problem=why, lacks="a rank missing")
        answer: tuple[TraceCheck, bool] = answers[0]
        found, may_replace = answer
        if may_replace and written != self.tracer.path:
            written.replace(self.tracer.path)
        ranks.is_silent = bool(ranks.rank) and error is None
        return found

    def _answer(
        self, shares: Sequence[_Share], left_out: Collection[str]
    ) -> tuple[TraceCheck, bool]:
        """Returns the check, and whether the new traces may replace stored ones."""
        if any(each.name != self._name for each in shares):
            return TraceCheck(
                problem="The ranks must run the same tests, in the same order."
            ), False
        files = []
        for rank, share in enumerate(shares):
            if share.problem:
                return TraceCheck(problem=f"On rank {rank}: {share.problem}"), False
            files.append(self._scratch / f"rank{rank}")
            files[-1].write_bytes(share.trace)
        return self._compared(files, left_out), not any(each.has_crashed for each in shares)

    def _compared(self, files: Sequence[Path], left_out: Collection[str]) -> TraceCheck:
        session, count = self._case.session, self.tracer.header.ranks
        if (other := self._other) is None:
            return TraceCheck()
        folder, options = session.names.path_argument(other.parent), session.options
        found = TraceCheck(against=folder, is_exact=options.exact, tolerance=options.tolerance)
        try:
            if not (others := files_of_ranks(other)):
                what = "program" if self._case.is_program else "test"
                why = f"{folder} has no trace of this {what} to compare with."
                return self._without_comparison(found, "no stored trace", why)
            if len(files) < count:
                if len(others) != count:
                    return found._replace(problem=_APART.format(folder))
                others = [others[self._rank or 0]]
            parting = compare_files(files, others, left_out)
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
