"""Run a test under compute-sanitizer, in fresh processes, and make a diagnosis of what it finds."""

import linecache
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._devices import sanitizer
from pytest_gpudet._devices.sanitizer import Access, Finding
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._diagnosis.diagnosis import Diagnosis, Source
from pytest_gpudet._diagnosis.evidence import Fact
from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import problems
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.ownership import Owner, file_of, is_own, owner
from pytest_gpudet._runs.findings import Findings
from pytest_gpudet._runs.trials import Halt, Process

_MOST_SHOWN = 8


def sanitized(case: Case, findings: Findings, known: Diagnosis, program: str) -> Diagnosis:
    """Run the test under the sanitizer. Its findings take precedence over the diagnosis."""
    found: list[tuple[Finding, str | None]] = []
    case.begin_stage(sanitizer.NAME, len(sanitizer.TOOLS))
    case.was_sanitized = True
    for tool in sanitizer.TOOLS:
        case.allow(0.92 if findings.failed else 1)
        found += _run(case, findings, program, tool)
        if found:  # a bad access ends the kernel, and with it what racecheck could see
            break
    if not found:
        return known
    case.sanitizer_found_fault = True
    first, sources = found[0][0], tuple(_source(*each) for each in found[:_MOST_SHOWN])
    cause = Cause.RACE if first.tool == "racecheck" else Cause.OUT_OF_BOUNDS
    if cause == known.cause and known.sources:  # which know the line that launched it
        head, *rest = known.sources
        more = (each for source in sources for each in source.evidence)
        return replace(known, sources=(head._replace(evidence=(*head.evidence, *more)), *rest))
    if first.tool == "memcheck" and not first.is_out_of_bounds:
        cause = Cause.INCONCLUSIVE
        sources = tuple(each._replace(remedy=(Fact.BAD_ACCESS(),)) for each in sources)
    evidence = (Fact.SANITIZED(tool=first.tool),)
    return Diagnosis(cause, sources, evidence=evidence, recipe=known.recipe)


def _run(
    case: Case, findings: Findings, program: str, tool: str
) -> list[tuple[Finding, str | None]]:
    """Run one of the sanitizer's tools. Returns each finding, with its line in the user's files."""
    fresh, problem = case.fresh, None
    with tempfile.TemporaryDirectory(prefix="gpudet-", ignore_cleanup_errors=True) as name:
        report = Path(name, "report.xml")
        under = sanitizer.command(program, tool, report)
        process = Process(fresh.hash_seed, sanitizer.UNPOOLED, under=under, kernels_to=name)
        try:
            [trial] = fresh(process, [Conditions(findings.seed)])
            if trial.skipped or (trial.error and not findings.failed):
                reason = (trial.error or trial.skipped or "").strip().splitlines()[-1:]
                problem = f"It did not pass there: {''.join(reason)}"
        except Halt as halt:
            problem = str(halt)
        sources = [each.read_text("utf-8", "replace") for each in sorted(Path(name).glob("*.cu"))]
        found = sanitizer.read(report.read_bytes(), tool, sources) if report.exists() else []
        problem = " ".join(filter(None, [sanitizer.failure(report), problem]))
    if problem and not found:
        case.was_sanitized = False
        problems.listener(f"gpudet could not finish {sanitizer.NAME}'s {tool}. {problem}")
    return [(each, _own_line(each.accesses[-1:], sources)) for each in found]


def _source(finding: Finding, where: str | None) -> Source:
    lines = [
        Fact.KERNEL_LINE(
            direction=each.direction or "access",
            line=f"line {each.line}" if each.line else "an unknown line",
            text=f": {each.text}" if each.text else "",
        )
        for each in finding.accesses
    ]
    place = Place(where, op=next((each.kernel for each in finding.accesses), None) or None)
    return Source(place, evidence=(Fact.ADVICE(text=f"{finding.what}."), *lines))


def _own_line(accesses: Sequence[Access], sources: Sequence[str]) -> str | None:
    """Find a finding's line in the kernel's own file, or in a module that holds its source."""
    for access in (each for each in accesses if each.line):
        if os.path.isfile(access.path):
            return f"{access.path}:{access.line}" if owner(access.path) is Owner.USER else None
        for file in map(file_of, filter(is_own, list(sys.modules))):
            text = "".join(linecache.getlines(file))
            for source in sanitizer.source_of(access, sources):
                if (start := text.find(source)) >= 0:
                    return f"{file}:{text.count(chr(10), 0, start) + (access.line or 0)}"
    return None
