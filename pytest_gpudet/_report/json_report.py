"""Build the JSON report. Keys may be added, but existing keys must not change."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pytest_gpudet._report import atomics, margins, parting, text
from pytest_gpudet._report.result import FailedRun, Result

FORMAT = 1


def document(
    base_seed: int, environment: Mapping[str, Any], results: Sequence[Result]
) -> dict[str, Any]:
    tests = [_test(result) for result in results]
    return {"format": FORMAT, "seed": base_seed, "environment": environment, "tests": tests}


def _test(result: Result) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "nodeid": result.nodeid,
        "outcome": result.outcome,
        "seed": result.seed,
        "devices": result.devices,
        "runs": result.runs,
        "values": [value._asdict() for value in result.values],
        "left_out": [{"name": name, "why": why} for name, why in result.left_out.items()],
        "difference": result.failed_run and _difference(result.failed_run),
        "same_seed": result.same_seed and asdict(result.same_seed),
        "other_seeds": result.other_seeds and asdict(result.other_seeds),
        "margins": margins.entries(result),
        "cause": result.cause,
        "culprit": result.culprit,
        "parting": result.parting and parting.as_json(result.parting),
        "reproduce": result.reproduce,
        **atomics.as_json(result),
    }
    if result.outcome in ("failed", "error"):
        sources = result.diagnosis.sources if result.diagnosis else ()
        own = (str(fact) for each in sources for fact in each.evidence)
        more = (
            {"stack": x.place.stack or None, "remedy": text.remedy(x, result), "script": x.script}
            for x in sources
        )
        entry |= {
            "evidence": [*text.evidence(result), *own],
            "sources": [x.place._asdict() | y for x, y in zip(sources, more, strict=True)],
            "halted": result.halted,
            "verified": result.verified and asdict(result.verified),
        }
    return entry


def _difference(run: FailedRun) -> dict[str, Any] | None:
    if run.comparison is None:
        return None
    first = run.comparison.first[0]
    measures = ("count", "first_index", "max_ulps", "max_abs", "max_rel")
    return {
        **first.key._asdict(),
        **({"where": first.where} if first.is_named else {}),
        "run": run.number,
        "device": run.device,
        **{name: getattr(first, name) for name in measures},
    }
