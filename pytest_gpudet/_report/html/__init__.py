"""The report as one web page. All text goes through `_tag`, which escapes it."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from itertools import groupby
from typing import Any

import numpy as np

from pytest_gpudet._comparing.parting import LayerRows, Parting
from pytest_gpudet._devices.environment import flat
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._report import margins, summary, text
from pytest_gpudet._report import parting as parting_words
from pytest_gpudet._report.groups import Group, grouped
from pytest_gpudet._report.html.curves import distance_chart
from pytest_gpudet._report.html.pictures import heat_map, margin_bars, rate_bar, token_strip
from pytest_gpudet._report.result import Result
from pytest_gpudet._report.words import HIDDEN, ON_HIDDEN, printable
from pytest_gpudet._values.phrases import counted

_FEW_GROUPS = 3  # With more groups, each starts collapsed, so that all headings fit on a screen.
_MARGINS_DRAWN = 30  # Checks at risk are all drawn, even beyond this number.
_STRIPS_SHOWN = 24  # Further token strips start collapsed.
_STRIPS_BEFORE = 4  # This many are shown before the first strip in which a token differs.


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *parts: str, **attributes: str) -> _Markup:
    """Make an element, and escape its text. `name` may end in ".class"."""
    name, _, style = name.partition(".")
    attributes |= {"class": style} if style else {}
    head = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items())
    body = "".join(x if isinstance(x, _Markup) else html.escape(x) for x in parts)
    return _Markup(f"<{name}{head}>{body}</{name}>")


def page(base_seed: int, environment: Mapping[str, Any], results: Sequence[Result]) -> str:
    groups = grouped(results)
    failures = sum(len(each.results) for each in groups)
    title = f"{counted(failures, 'failure')} in {counted(len(groups), 'group')}"
    empty = [x.nodeid for x in results if x.repeated and not x.compared and x.outcome == "passed"]
    known = [x.nodeid for x in results if x.known and x.differed]
    left_out = [f"{x.nodeid}: {line}" for x in results for line in summary.left_out(x)]
    settings = {"base seed": base_seed, **flat(environment)}
    rows = (_tag("tr", _tag("th", x), _tag("td", str(y))) for x, y in settings.items())
    body = _tag(
        "main",
        _tag("p.brand", "pytest-gpudet"),
        _tag("h1", title if groups else "No failures"),
        _tag("p.quiet", " · ".join(_totals(results))),
        *(_group(each, is_open=len(groups) <= _FEW_GROUPS) for each in groups),
        *_rounded(results),
        *_margins(results),
        *_names("Known offenders that differed", known),
        *_names("Tests that recorded no values, so only pass or fail was compared", empty),
        *_names("Values that were left out", left_out),
        _tag("details.card", _tag("summary", "Environment"), _tag("table", *rows)),
    )
    frame = resources.files(__name__).joinpath("frame.html").read_text("utf-8")
    return printable(frame.replace("<main></main>", body))


def _totals(results: Sequence[Result]) -> Iterator[str]:
    yield from (f"{n:,} {name}" for name, n in Counter(x.outcome for x in results).most_common())
    if repeated := [each for each in results if each.repeated]:
        compared = sum(each.compared for each in repeated)
        yield f"values compared in {compared:,} of {counted(len(repeated), 'repeated test')}"


def _rounded(results: Sequence[Result]) -> Iterator[str]:
    tests = [
        _tag("details.test", _tag("summary", each.nodeid), _parting(each.parting))
        for each in results
        if each.outcome == "passed" and each.parting and each.parting.verdict == "rounding"
    ]
    if tests:
        title = _tag("span.count", f"{len(tests):,}"), "Tests whose runs differ only by rounding"
        yield _tag("details.card", _tag("summary", *title), *tests)


def _margins(results: Sequence[Result]) -> Iterator[str]:
    pairs, parts = margins.closest(results), []
    at_risk = sum(margin.at_risk for _, margin in pairs)
    for result, margin in pairs[: max(at_risk, _MARGINS_DRAWN)]:
        caption = f"Its worst margin of {counted(margin.seeds, 'seed')} is {margins.share(margin)}."
        figure = _tag("figure", _Markup(margin_bars(margin.histogram)), _tag("figcaption", caption))
        parts.append(_tag("h3", f"{margins.place(margin)}, {margin.check}"))
        parts += [_tag("p.quiet", result.nodeid), figure]
        worst = [margins.worst_run(result, margin)] if margin.at_risk else []
        parts.append(_tag("p", " ".join([*margins.sentences(margin), *worst])))
    if pairs:
        title = _tag("summary", margins.totals(results).capitalize())
        yield _tag("details.card", title, *parts, **{"open": ""} if at_risk else {})
        for what, names in margins.remarks(results):
            yield _tag("details.card", _tag("summary", what.capitalize()), _list("ul.names", names))


def _names(heading: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        title = _tag("summary", _tag("span.count", f"{len(names):,}"), heading)
        yield _tag("details.card", title, _list("ul.names", sorted(names)))


def _list(name: str, items: Iterable[str]) -> _Markup:
    return _tag(name, *(_tag("li", each) for each in items))


def _group(group: Group, *, is_open: bool) -> _Markup:
    example, count = group.example, len(group.results)
    others = [each for each in group.results if each is not example]
    parts: list[str] = [_tag("summary", _tag("span.count bad", f"{count:,}"), group.title)]
    if example.diagnosis and example.diagnosis.cause:
        parts.append(_tag("p", text.meaning(example.diagnosis.cause, example.diagnosis)))
    if group.remedy:
        parts.append(_tag("p.remedy", group.remedy))
    parts += [_tag("h3", example.nodeid), *_failure(example)]
    if others:
        tests = (_tag("details.test", _heading(each), *_failure(each)) for each in others)
        more = _tag("summary", counted(len(others), "more test"))
        parts.append(_tag("details.more", more, *tests))
    return _tag("details.card", *parts, **{"open": ""} if is_open else {})


def _heading(result: Result) -> _Markup:
    return _tag("summary", result.nodeid, _tag("span.quiet", f" {result.culprit or ''}"))


def _failure(result: Result) -> Iterator[str]:
    parting = result.parting if result.parting and result.parting.verdict != "same" else None
    is_ours = parting and (result.trace or parting_words.verdict(parting) in result.message)
    if (message := text.objection(result) or result.message) and not is_ours:
        yield _tag("pre", message)
    if parting:
        is_of_check = result.diagnosis and result.diagnosis.parting
        yield _parting(parting, parting_words.of_sides(parting) if is_of_check else None)
    yield _tag("div.figures", *_figures(result))
    if sentences := [*text.evidence(result), *filter(None, [result.halted]), *result.remarks]:
        yield _list("ul", dict.fromkeys(sentences))
    yield from map(_source, result.diagnosis.sources if result.diagnosis else ())
    if result.reproduce:
        yield _tag("div.command", _tag("code", result.reproduce), _tag("button", "Copy"))
        if HIDDEN in result.reproduce:
            yield _tag("p.quiet", ON_HIDDEN)


def _source(source: Source) -> _Markup:
    place = source.place
    heading = text.source_heading(source) + (f", in {place.module}" if place.module else "")
    lines = (_tag("b", each) if each == place.where else each for each in place.stack)
    evidence = (_tag("p", str(each)) for each in source.evidence)
    quote = [_tag("pre", source.text)] if source.text else []
    return _tag("div.source", _tag("h4", heading), *quote, _list("ol", lines), *evidence)


def _parting(parting: Parting, verdict: str | None = None) -> _Markup:
    """Show where two runs diverge: in words, token by token, as a curve, and as both stacks."""
    parts: list[str] = [_tag("p", verdict or parting_words.verdict(parting))]
    title, *details = parting_words.place_lines(parting) or [""]
    parts.append(_tag("h4", title))
    for line in map(str.strip, details):
        parts.append(_tag("pre", parting.text) if line == f"| {parting.text}" else _tag("p", line))
    parts += _tokens(parting.rows)
    if len(parting.curve) > 1:
        what = "parameters" if parting.axis == "step" else "op outputs"
        caption = (
            f"The relative L2 error between the two runs' {what}. Rounding can "
            "explain an error inside the shaded band."
        )
        parts.append(
            _tag("figure.wide", _Markup(distance_chart(parting)), _tag("figcaption", caption))
        )
    stacks = []
    for name, place in ("This run", parting.place), ("The other run", parting.other):
        if place.stack:
            lines = (_tag("b", each) if each == place.where else each for each in place.stack)
            stacks.append(
                _tag("div", _tag("h4", f"{name}: {place.op or 'no op'}"), _list("ol", lines))
            )
    return _tag("div.source", *parts, _tag("div.stacks", *stacks))


def _tokens(layers: Sequence[LayerRows]) -> Iterator[str]:
    """Draw which tokens differ after each module. Consecutive modules that match share a strip."""
    alike = groupby((x for x in layers if x.states), key=lambda each: each.states)
    groups = [list(group) for _, group in alike]
    if not groups:
        return
    first = next((n for n, group in enumerate(groups) if "x" in group[0].states), 0)
    start = max(min(first - _STRIPS_BEFORE, len(groups) - _STRIPS_SHOWN), 0)
    strips, end = [_strip(group) for group in groups], start + _STRIPS_SHOWN
    parts = [*_folded("Earlier modules", strips[:start]), *strips[start:end]]
    parts += _folded("Later modules", strips[end:])
    caption = (
        "The tokens of each module's output, sample after sample, in the order in which the "
        "modules ran. Red tokens differ from the other run, and grey ones agree. Blank ones, "
        "such as padding, were not compared."
    )
    yield _tag("figure.tokens", *parts, _tag("figcaption", caption))


def _folded(title: str, parts: Sequence[str]) -> list[str]:
    return [_tag("details.more", _tag("summary", title), *parts)] if parts else []


def _strip(layers: Sequence[LayerRows]) -> _Markup:
    (module, shape, states), *others = layers
    name = [module]
    if others:
        name.append(_tag("span.quiet", f" and {len(others):,} more", title=others[-1].module))
    differing, agreeing = states.count("x"), states.count("=")
    count = f"{agreeing:,} agree" if agreeing else "not compared"
    if differing:
        first = [int(each) for each in np.unravel_index(states.index("x"), shape or (1,))]
        count = f"{differing:,} of {differing + agreeing:,} differ, first {first}"
    picture = _Markup(token_strip(shape, states))
    return _tag("div.strip", _tag("code", *name), picture, _tag("span.quiet", count))


def _figures(result: Result) -> Iterator[str]:
    run = result.failed_run
    differences = run.comparison.first if run and run.comparison else ()
    arrays = (each for each in differences if each.cells and each.shape)
    if pictured := max(arrays, key=lambda each: min(len(each.shape), 2), default=None):
        caption = (
            f"Where {pictured.key} {list(pictured.shape)} differs. The last axis is horizontal. "
            "The stronger the colour, the more elements differ."
        )
        yield _tag("figure", _Markup(heat_map(pictured.cells)), _tag("figcaption", caption))
    same, others, rates = result.same_seed, result.other_seeds, []
    if same:
        rates.append((same.failures, same.runs, "reruns at this seed"))
    elif run and run.number > 1:
        rates.append((1, run.number - 1, "runs after the first"))
    if others and others.seeds:
        rates.append((len(others.failing_seeds), others.seeds, "other seeds"))
    yield _tag("div", *(_rate(*each) for each in rates))


def _rate(failures: int, runs: int, what: str) -> _Markup:
    caption = f"{failures:,} of {runs:,} {what} failed (95% confidence interval)"
    return _tag("figure", _Markup(rate_bar(failures, runs)), _tag("figcaption", caption))
