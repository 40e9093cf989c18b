"""The summary at the end of a session."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_gpudet._report.groups import Group
from pytest_gpudet._report.parting import candidates, heading
from pytest_gpudet._report.result import Result
from pytest_gpudet._report.words import footer, reproduce
from pytest_gpudet._values.phrases import counted, some

_NEW_SHOWN, _GROUPS_SHOWN, _NAMES_SHOWN = 10, 6, 2
_VERDICTS = {
    "same": "bitwise identical",
    "rounding": "within rounding",
    "differs": "beyond rounding",
    "undecided": "undecided",
}
_UNGUARDED = {
    "no values": "Return or record the results, in both runs.",
    "no stored trace": "Store a trace with --gpudet-trace.",
}


def coverage(results: Sequence[Result]) -> Iterator[str]:
    """Say how many of the tests that repeated had anything to compare."""
    if repeated := [each for each in results if each.repeated]:
        compared = sum(each.compared for each in repeated)
        share = 100 * compared // len(repeated)
        yield f"gpudet: compared the values of {compared:,} of {_tests(len(repeated))} ({share}%)"


def counts(results: Sequence[Result], *, verbose: bool) -> Iterator[str]:
    """Say where the tests ran, and what was compared."""
    for machine, count in Counter(each.machine for each in results if each.machine).items():
        yield f"gpudet: {_tests(count)} ran on {machine}"
    if repeated := [each for each in results if each.repeated]:
        runs = counted(sum(each.runs or 0 for each in repeated), "run")
        yield f"gpudet: {_tests(len(repeated))} repeated, in {runs}"
    if sanitized := sum(each.sanitized for each in results):
        yield f"gpudet: {_tests(sanitized)} ran under compute-sanitizer"
    if empty := [each for each in repeated if not each.compared and each.outcome == "passed"]:
        yield f"gpudet: {_tests(len(empty))} had no values, so only pass or fail was compared"
        yield from (f"  no values: {each.nodeid}" for each in empty if verbose)
    yield from _left_out(results, verbose=verbose)
    if alone := [each for each in results if each.not_run_elsewhere]:
        tests = _tests(len(alone))
        yield f"gpudet: {tests} could not run in the audit's second process{_hint(verbose)}"
        yield from (f"  {x.nodeid}: {x.not_run_elsewhere}" for x in alone if verbose)
    if unswept := sum(each.swept and bool(each.base_seed_consumers) for each in results):
        yield (
            f"gpudet: {_tests(unswept)} used random numbers from a shared fixture or an import. "
            "A sweep does not vary those, but --gpudet-seed does"
        )
    yield from traces(results)
    if skipped := sum(each.skipped_values for each in results):
        yield f"gpudet: assertions whose arguments could not be compared: {skipped:,}"


def has_compared_nothing(results: Sequence[Result]) -> bool:
    """Return True if, under --gpudet-against, every test was new or had no values."""
    checks = [each.trace for each in results if each.trace and each.trace.against]
    return bool(checks) and all(each.lacks and not each.problem for each in checks)


def traces(results: Sequence[Result]) -> Iterator[str]:
    """Count the traces that were stored, and the verdicts of those that were compared."""
    checks = [each.trace for each in results if each.trace]
    if stored := sum(each.is_stored for each in checks):
        yield f"gpudet: stored {counted(stored, 'trace')}"
    found = Counter(
        _VERDICTS[each.parting.verdict] if each.parting else f"with {each.lacks or 'an error'}"
        for each in checks
        if each.against
    )
    if found:
        verdicts = ", ".join(f"{count:,} {words}" for words, count in found.items())
        yield f"gpudet: compared with the stored traces: {verdicts}"
    for lack, remedy in _UNGUARDED.items():
        names = [
            x.nodeid for x in results if x.trace and x.trace.lacks == lack and not x.trace.fails
        ]
        if names:
            yield f"  Not guarded, with {lack}: {some(names, _NEW_SHOWN)}"
            yield f"    Nothing was compared there, so any change passes. {remedy}"
    passed = (each.parting for each in checks if each.parting and not each.fails)
    notes = Counter(remark for each in passed for remark in each.remarks)
    yield from (f"  {remark} ({_tests(n)})" for remark, n in notes.most_common(_GROUPS_SHOWN))


def _left_out(results: Sequence[Result], *, verbose: bool) -> Iterator[str]:
    if not (tests := [each for each in results if each.left_out]):
        return
    values = counted(sum(len(each.left_out) for each in tests), "value")
    yield f"gpudet: left out {values} of {_tests(len(tests))}{_hint(verbose)}"
    for result in tests if verbose else ():
        yield from (f"  {result.nodeid}: {line}" for line in left_out(result))


def left_out(result: Result) -> Iterator[str]:
    """Return a line for each reason that values were left out, with their names."""
    names: dict[str, list[str]] = {}
    for name, why in result.left_out.items():
        names.setdefault(why, []).append(name)
    return (f"{some(each, _NEW_SHOWN)} ({why})" for why, each in names.items())


def _hint(verbose: bool) -> str:
    return ":" if verbose else " (-v says which, and why)"


def baseline(results: Sequence[Result], *, updating: bool, written: bool) -> Iterator[str]:
    count = Counter(each.baseline.state for each in results if each.baseline)
    yield (
        f"gpudet: {'baseline updated' if written else 'baseline'}: {count['same']:,} same, "
        f"{count['changed']:,} changed, {count['new']:,} new, {count['empty']:,} without values"
    )
    if count["empty"]:
        yield (
            "  A test without values is not guarded. Return or record its results, or store the "
            "baseline with --gpudet-values=all."
        )
    if not updating:
        new = [each.nodeid for each in results if each.baseline and each.baseline.state == "new"]
        yield from (f"  new: {nodeid}" for nodeid in new[:_NEW_SHOWN])
        if len(new) > _NEW_SHOWN:
            yield f"  and {len(new) - _NEW_SHOWN:,} more"


def known(results: Sequence[Result], added: int | None) -> Iterator[str]:
    listed = [each for each in results if each.known]
    if count := sum(each.differed for each in listed):
        yield f"gpudet: {counted(count, 'known offender')} differed"
    if steady := [x for x in listed if x.outcome == "passed" and (x.runs or 0) > 1]:
        yield f"gpudet: {counted(len(steady), 'known offender')} no longer differed:"
        yield from (f"  {x.nodeid}{'' if x.compared else ' (it had no values)'}" for x in steady)
    if added is not None:
        yield f"gpudet: added {_tests(added)} to the known offenders"


def failures(groups: Sequence[Group], *, verbose: bool) -> Iterator[str]:
    """Write one paragraph for each thing to fix."""
    total = sum(len(each.results) for each in groups)
    yield f"gpudet: {counted(total, 'failure')} in {counted(len(groups), 'group')}"
    shown = groups if verbose else groups[:_GROUPS_SHOWN]
    most = None if verbose else _NAMES_SHOWN
    for group in shown:
        yield f"\n  {_tests(len(group.results))}: {group.title}"
        if len(group.culprits) > 1:
            yield f"    Called from {some(group.culprits, most)}"
        yield f"    In {some([each.nodeid for each in group.results], most)}"
        if group.remedy:
            yield f"    {group.remedy}"
        elif group.example.parting and (where := heading(group.example.parting)):
            yield " ".join([f"    {where}.", *candidates(group.example.parting)])
        if group.example.reproduce:
            yield textwrap.indent(reproduce(group.example.reproduce), "    ")
    if len(groups) > len(shown):
        yield f"\n  and {counted(len(groups) - len(shown), 'more group')}; -v shows them"
    yield ""


def commands(results: Sequence[Result]) -> Iterator[str]:
    """List the reproduce commands, for traceback styles that omit gpudet's section."""
    for each in results:
        if each.reproduce:
            yield f"gpudet: {each.nodeid}" + (f" ({each.cause})" if each.cause else "")
            yield from footer(each.seed, each.base_seed, each.reproduce).split("\n")


def environment(described: Mapping[str, Any]) -> Iterator[str]:
    from pytest_gpudet._devices.environment import flat

    machine = dict(described)
    groups = {name: machine.pop(name) for name in ("packages", "settings")}
    for title, group in {"environment": machine, **groups}.items():
        # No-break spaces keep an entry from being split across lines.
        entries = (f"{name}={value}".replace(" ", "\xa0") for name, value in flat(group).items())
        text = f"gpudet {title}: {', '.join(entries)}"
        lines = textwrap.wrap(text, 100, subsequent_indent="  ", break_on_hyphens=False)
        yield from (line.replace("\xa0", " ") for line in lines)


def _tests(count: int) -> str:
    return counted(count, "test")
