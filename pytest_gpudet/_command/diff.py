"""`gpudet --diff`: compare two folders of stored traces, and run nothing."""

import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._recording import store
from pytest_gpudet._recording.folders import Folder, files_of_ranks
from pytest_gpudet._report import json_report, text
from pytest_gpudet._report.parting import describe
from pytest_gpudet._report.result import Result, TraceCheck
from pytest_gpudet._report.summary import has_compared_nothing, traces
from pytest_gpudet._report.words import short_flags
from pytest_gpudet._values.files import write_json, write_text


def main(
    old: str,
    new: str,
    *,
    exact: bool,
    report: str | None,
    html: str | None,
    tolerance: float | None = None,
) -> int:
    """Return 0 if all traces agree, 1 if not, 2 if a file is unusable, and 3 if undecided."""
    asked = TraceCheck(against=old, is_exact=exact, tolerance=tolerance)
    try:
        there, here = Folder.open(Path(old)), Folder.open(Path(new))
        names = sorted({each.name for folder in (there, here) for each in folder.files()})
        results = [_compare(here.path / name, there.path / name, asked) for name in names]
        results = _numbered(results)
        if report:
            write_json(Path(report), json_report.document(here.base_seed, {}, results))
        if html:
            from pytest_gpudet._report.html import page

            write_text(Path(html), page(here.base_seed, {}, results))
    except (store.TraceError, OSError) as error:
        print(f"gpudet: {error}", file=sys.stderr)
        return 2
    for result in results:
        if result.outcome == "failed" or (len(results) == 1 and result.parting):
            words = text.objection(result) or (result.parting and describe(result.parting))
            print(short_flags(f"{result.nodeid}\n{words}\n"))
    print(short_flags("\n".join(traces(results))) or "gpudet: neither folder has a trace.")
    statuses = {each.trace.status for each in results if each.trace}
    return (
        1 if 1 in statuses else 3 if not results or has_compared_nothing(results) else max(statuses)
    )


def _compare(here: Path, there: Path, check: TraceCheck) -> Result:
    mine, theirs = files_of_ranks(here), files_of_ranks(there)
    if not (mine or theirs):
        raise store.TraceError(f"{here.name} has no trace of rank 0 in either folder")
    header = store.read_header((mine or theirs)[0])
    if not theirs:
        check = check._replace(lacks="no stored trace")
    elif not mine:
        problem = f"{here.parent} has no trace of it to compare with."
        check = check._replace(lacks="no new trace", problem=problem)
    else:
        parting = compare_files(mine, theirs)
        check = check._replace(parting=parting, lacks="" if parting else "no values")
    name = re.sub("^__main__$", "the program", header.name)
    outcome = "failed" if check.fails else "passed"
    return Result(
        name, header.base_seed, header.seed, outcome, runs=0, trace=check, parting=check.parting
    )


def _numbered(results: list[Result]) -> list[Result]:
    """Number the cases of a parametrized test, since traces do not store parameters."""
    counts = Counter(each.nodeid for each in results)
    turns: Counter[str] = Counter()
    found = []
    for result in results:
        turns[name := result.nodeid] += 1
        found.append(
            replace(result, nodeid=f"{name} #{turns[name]}") if counts[name] > 1 else result
        )
    return found
