"""Group the failures that have the same cause and source line, since one fix cures them all."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_gpudet._report import text
from pytest_gpudet._report.parting import heading
from pytest_gpudet._report.result import Result


class Group(NamedTuple):
    results: list[Result]

    @property
    def example(self) -> Result:
        """A failure of the group that was diagnosed in full, if there is one."""
        return min(self.results, key=lambda each: bool(each.diagnosis and each.diagnosis.like))

    @property
    def culprits(self) -> list[str]:
        """The user's lines. There are several if they all call one line of a library."""
        return list(dict.fromkeys(each.culprit for each in self.results if each.culprit))

    @property
    def title(self) -> str:
        example = self.example
        if example.parting and example.cause is None and (title := heading(example.parting)):
            return title
        if example.diagnosis is None or example.cause is None:
            return f"not diagnosed{_raised(example)}"
        if not (sources := example.diagnosis.sources):
            return text.cause_and_culprit(example) + _raised(example)
        origins = dict.fromkeys(
            each.place.origin if len(self.culprits) > 1 else (each.place.op, each.place.where)
            for each in sources
        )
        places = (f"in {op} at {at}" if op and at else f"from {at or op}" for op, at in origins)
        return f"{example.cause}, {' and '.join(places)}"

    @property
    def remedy(self) -> str:
        example, diagnosis = self.example, self.example.diagnosis
        if diagnosis is None or diagnosis.cause is None or diagnosis.parting:
            return ""
        remedies = dict.fromkeys(text.remedy(each, example) for each in diagnosis.sources)
        return " ".join(remedies) or text.general_remedy(diagnosis.cause, diagnosis)


def grouped(results: Iterable[Result]) -> list[Group]:
    """Group the failed results, with the largest group first."""
    groups: dict[object, Group] = {}
    for each in sorted(results, key=lambda each: each.nodeid):
        if each.outcome in ("failed", "error"):
            sources = each.diagnosis.sources if each.diagnosis else ()
            origins = frozenset(source.place.origin for source in sources)
            key = each.cause, origins or each.culprit or _raised(each)
            groups.setdefault(key, Group([])).results.append(each)
    return sorted(groups.values(), key=lambda x: (x.example.cause is None, -len(x.results)))


def _raised(result: Result) -> str:
    """Say where a test raised. Failures without a culprit are grouped by this text."""
    is_its_own = result.raised_at and not (result.culprit or text.objection(result))
    return f", raised at {result.raised_at}" if is_its_own else ""
