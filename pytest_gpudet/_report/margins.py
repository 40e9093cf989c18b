"""Report how close the checks came to failing, in the summary and in the JSON report."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_gpudet._margins.margin import BEYOND, Margin, Margins
from pytest_gpudet._report.result import Result
from pytest_gpudet._values.phrases import counted, some

_AT_RISK_SHOWN, _FEWEST_SHOWN, _NAMES_SHOWN = 10, 3, 10
_FULL_SWEEP = 1000  # seeds


def entries(result: Result) -> list[dict[str, Any]]:
    """Return a test's `margins` for the JSON report."""
    keys = ("where", "check", "worst", "seed", "seeds", "advice")
    return [
        {**{key: getattr(each, key) for key in keys}, "note": " ".join(_notes(each)) or None}
        for each in (result.margins.checks if result.margins else ())
    ]


def closest(results: Sequence[Result]) -> list[tuple[Result, Margin]]:
    """Return every check that used any of its tolerance: those at risk, and then the others."""
    wanted = (each for each in results if each.outcome != "xfailed" or each.differed)
    pairs = [(x, y) for x in wanted if x.margins for y in x.margins.checks if y.worst]
    return sorted(pairs, key=lambda pair: (not pair[1].at_risk, -pair[1].worst, pair[0].nodeid))


def summary(results: Sequence[Result], *, asked: bool, verbose: bool) -> Iterator[str]:
    """Yield the summary's lines. Unless margins were `asked` for, only checks at risk get any."""
    pairs = closest(results)
    at_risk = sum(margin.at_risk for _, margin in pairs)
    if not (asked or at_risk):
        return
    yield f"gpudet: {totals(results)}"
    count = at_risk if verbose else min(at_risk, _AT_RISK_SHOWN)
    if asked:
        count = max(count, _AT_RISK_SHOWN if verbose else _FEWEST_SHOWN)
    for result, margin in pairs[:count]:
        indent = " " * 11
        yield f"  {share(margin):>7}  {place(margin)}, {margin.check}"
        yield f"{indent}in {result.nodeid}"
        text = " ".join(sentences(margin))
        yield from textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent)
        if margin.at_risk:
            yield f"{indent}{worst_run(result, margin)}"
    if at_risk > count:
        yield f"  and {at_risk - count:,} more at risk; -v shows them"
    for what, names in remarks(results) if asked else ():
        yield from textwrap.wrap(
            f"gpudet: {what}", 100, subsequent_indent="  ", break_on_hyphens=False
        )
        if verbose:
            yield f"  {some(names, _NAMES_SHOWN)}"


def totals(results: Sequence[Result]) -> str:
    measured = [each.margins for each in results if each.margins]
    checks = [check for each in measured for check in each.checks]
    return (
        f"margins (error / tolerance) of {counted(len(checks), 'check')} in "
        f"{counted(len(measured), 'test')}, "
        f"from {counted(sum(each.seeds for each in measured), 'seed')}: "
        f"{sum(margin.at_risk for _, margin in closest(results)):,} at risk"
    )


def remarks(results: Sequence[Result]) -> Iterator[tuple[str, list[str]]]:
    """Yield what the margins do not cover, each with the names of its tests or lines."""
    measured = {each.nodeid: each.margins for each in results if each.margins}
    kinds: dict[str, Callable[[Margins], bool]] = {
        "had the same data at every seed": lambda x: x.data == "fixed",
        "had data that vary at one seed; --gpudet-audit finds why": lambda x: x.data == "unseeded",
        "had no check with a tolerance": lambda x: not x.checks,
        "ran out of time, with seeds still to try": lambda x: x.cut_short,
    }
    for what, applies in kinds.items():
        if names := [name for name, margins in measured.items() if applies(margins)]:
            yield f"{counted(len(names), 'test')} {what}", names
    yield from _may_have_missed(results)
    if lines := sorted({line for each in measured.values() for line in each.unread}):
        yield f"could not read the operands of {counted(len(lines), 'check')}", lines


def _may_have_missed(results: Sequence[Result]) -> Iterator[tuple[str, list[str]]]:
    """Say how rare a failure can escape the passing tests whose search ended early."""
    seeds = {
        each.nodeid: each.margins.seeds
        for each in results
        if each.margins and each.margins.data != "fixed" and each.outcome == "passed"
    }
    if names := [name for name, count in seeds.items() if count < _FULL_SWEEP]:
        fewest = min(seeds.values())
        rate = 1 - 0.05 ** (1 / fewest)  # This is the upper bound at 95% confidence.
        what = (
            f"{counted(len(names), 'test')} passed after as few as {counted(fewest, 'seed')}. That "
            "can miss a sudden failure, such as a rare exception, that occurs at up to "
            f"{100 * rate:.2g}% of seeds. To try {_FULL_SWEEP:,} seeds in each test, use "
            f"--gpudet-sweep={_FULL_SWEEP} in place of --gpudet-margins."
        )
        yield what, names


def share(margin: Margin) -> str:
    if margin.worst >= BEYOND:
        return ">1e9"
    return f"{margin.worst:.3g}" if 0.99 < margin.worst < 1000 else f"{margin.worst:.2g}"


def place(margin: Margin) -> str:
    return f"{margin.where} (from {margin.via})" if margin.via else margin.where


def worst_run(result: Result, margin: Margin) -> str:
    flags = f"--gpudet-seed={result.base_seed} --gpudet-test-seed={margin.seed}"
    return f"To run the worst seed, pass {flags}"


def sentences(margin: Margin) -> Iterator[str]:
    if margin.at_risk:
        outcome = "It failed" if margin.worst > 1 else "It has not failed, but may"
        yield f"{outcome}. That margin is the worst of {counted(margin.seeds, 'seed')}."
    if margin.advice and "bound" in margin.advice:
        yield f"Use {margin.advice['bound']:g} as the bound."
    elif margin.advice:
        yield f"Use {', '.join(f'{name}={value:g}' for name, value in margin.advice.items())}."
    yield from _notes(margin)


def _notes(margin: Margin) -> Iterator[str]:
    if margin.note:
        yield margin.note
    if 0 < margin.spread < BEYOND / 2:
        yield f"Between runs at one seed, its margin moved by up to {margin.spread:.2g}."
