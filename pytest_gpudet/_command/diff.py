"""`gpudet --diff`: compare two folders of stored traces, and run nothing."""

import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._comparing import store
from pytest_gpudet._comparing.folders import Folder
from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._report import json_report, text
from pytest_gpudet._report.parting import describe
from pytest_gpudet._report.result import Result, TraceCheck
from pytest_gpudet._report.summary import traces
from pytest_gpudet._values.files import write_json, write_text


def main(old: str, new: str, *, exact: bool, report: str | None, html: str | None) -> int:
    """Returns 0 if all agree, 1 if not, and 2 if a folder or a file cannot be used."""
    try:
        there, here = Folder.open(Path(old)), Folder.open(Path(new))
        names = sorted({each.name for folder in (there, here) for each in folder.files()})
        results = [_compare(here.path / name, there.path / name, exact) for name in names]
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
        if result.outcome == "failed" or len(results) == 1:
            words = text.objection(result) or (result.parting and describe(result.parting))
            print(f"{result.nodeid}\n{words}\n")
    print(*traces(results) if results else ["gpudet: neither folder has a trace."], sep="\n")
    return 0 if results and all(each.outcome == "passed" for each in results) else 1


def _compare(here: Path, there: Path, exact: bool) -> Result:
    header = store.read_header(here if here.exists() else there)
    check = TraceCheck(against=str(there.parent), is_exact=exact)
    if missing := next((each for each in (here, there) if not each.exists()), None):
        check = check._replace(problem=f"{missing.parent} has no trace of it to compare with.")
    elif parting := compare_files(here, there):
        check = check._replace(parting=parting)
    else:
        check = check._replace(problem="Nothing was compared: they have no result in common.")
    name = re.sub("^__main__$", "the program", header.name)
    name += "" if header.rank is None else f", rank {header.rank}"
    outcome = "failed" if check.fails else "passed"
    return Result(
        name, header.base_seed, header.seed, outcome, runs=0, trace=check, parting=check.parting
    )


def _numbered(results: list[Result]) -> list[Result]:
    """Tells apart the tests of one function, whose parameters are not stored."""
    counts: Counter[str] = Counter()
    for result in results:
        counts[result.nodeid] += 1
    turns: Counter[str] = Counter()
    found = []
    for result in results:
        turns[name := result.nodeid] += 1
        found.append(
            replace(result, nodeid=f"{name} #{turns[name]}") if counts[name] > 1 else result
        )
    return found
