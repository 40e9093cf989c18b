"""Describe how two different runs compare, as text and as JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._values.phrases import counted

_KEYS = (
    *("verdict", "op", "phase", "module", "where", "stack", "other_stack", "step", "distance"),
    *("why", "exact_distance", "errors", "resolution", "costly_lines", "index", "rank"),
)


def _figure(number: float, digits: int = 1) -> str:
    """Format 0.003 as 3.0e-3."""
    return re.sub(r"e(-?)\+?0*(\d)", r"e\1\2", f"{number:.{digits}e}").removesuffix("e0")


def verdict(parting: Parting) -> str:
    """Say how the results compare."""
    apart, exact, allowance = parting.result_distance, parting.exact_distance, parting.allowance
    name = f" ({parting.result})" if parting.compared > 1 and parting.result else ""
    if parting.verdict == "same":
        return f"The runs gave the same bits in {counted(parting.compared, 'result')}."
    if parting.verdict == "undecided":
        return f"The comparison is undecided: {parting.doubt}."
    distance = "" if apart is None else f": their relative L2 error is {_figure(apart)}"
    if parting.loses_digits:
        return (
            f"The results differ{distance}{name}. In float64 they agree, but one run loses digits."
        )
    if parting.verdict == "rounding":
        seen = _figure(parting.resolution or 0, 0)
        proof = "In float64 they agree, and"
        if exact is None:
            proof = "They were not compared in float64, but"
        proof += f" a change of {seen} would have shown"
        return f"The results differ only by rounding{distance}{name}. {proof}."
    is_beyond = allowance is not None and (exact if exact is not None else apart or 0) > allowance
    limit = f" Rounding alone would leave under {_figure(allowance or 0, 0)}." if is_beyond else ""
    if exact:
        error = f"their relative L2 error is {_figure(exact)}{name}"
        if parting.has_same_bits:
            return f"The results have the same bits only by chance: in float64 {error}.{limit}"
        precision = "in float64 " if any(parting.errors or ()) else ""  # or nothing was rounded
        return f"The results differ: {precision}{error}.{limit}"
    return f"The results differ by more than rounding{distance}{name}.{limit}"


def of_sides(parting: Parting) -> str:
    """Say how the two sides of a failed check compare."""
    if parting.verdict == "differs":
        return "The two sides of its check differ by more than rounding."
    if parting.verdict == "undecided":
        return (
            f"Whether the two sides of its check differ by rounding is undecided: {parting.doubt}."
        )
    return "The two sides of its check differ only by rounding, so its tolerance is too tight."


def heading(parting: Parting) -> str | None:
    """Name the step, the op and the line, as far as they are known."""
    place, words = parting.place, []
    if parting.step:
        words.append(f"at optimizer step {parting.step:,}")
    if place.op and not parting.lacks_op:
        is_backward = place.phase == "backward" and "backward" not in place.op
        words.append(f"in {place.op}{' in backward' if is_backward else ''}")
    if place.where:
        link = "at" if place.stack[-1:] == (place.where,) or not words else "called from"
        words.append(f"{link} {place.where}")
    elif parting.lines and not parting.is_confirmed:
        words.append(f"in a formula of {len(parting.lines)} lines")
    elif place.stack:
        words.append(f"within the call at {place.stack[-1]}")
    elif not words and place.module:
        words.append(f"in {place.module}")
    if words and parting.rank is not None:
        words.append(f"on rank {parting.rank}")
    start = "The runs diverge" if parting.is_confirmed else "The difference first shows"
    if parting.shows.op and not parting.is_confirmed:
        start = "The likeliest cause is"
    start = "The first bit differs" if parting.verdict == "rounding" else start
    return f"{start} {', '.join(words)}" if words else None


def details(parting: Parting) -> Iterator[str]:
    """Yield the lines that follow the heading."""
    place, other = parting.place, parting.other
    if parting.text:
        yield f"| {parting.text}"
    frames = [deepest_line(place), *place.stack[-1:]] if place.where else []
    words = [f"in {place.module}"] if place.module else []
    if parting.on:
        words.append(f"on {parting.on}")
    if inner := [x for x in dict.fromkeys(frames) if x and x != place.where]:
        words.append(f"within a library at {' > '.join(inner)}")
    if words:
        yield ", ".join(words)
    if parting.why:
        yield f"{parting.why[0].upper()}{parting.why[1:]}."
    if parting.shows.op:
        yield _shown(parting)
    yield from candidates(parting)
    if parting.hint:
        yield parting.hint
    if other.stack and other.stack[-1:] != place.stack[-1:]:
        yield f"In the other run, that is {_line(other.where, other.stack[-1])}."
    if parting.distance:
        yield f"The relative L2 error there is {_figure(parting.distance)}."
    if parting.same_ops:
        rounded = (
            f", and {parting.rounded_ops:,} differed by rounding" if parting.rounded_ops else ""
        )
        yield f"Up to there, {counted(parting.same_ops, 'op')} gave the same bits{rounded}."
    elif parting.rounded_ops:
        yield f"Up to there, {counted(parting.rounded_ops, 'op')} differed only by rounding."


def candidates(parting: Parting) -> Iterator[str]:
    if parting.lines:
        yield f"The cause is probably on one of these lines: {_listed(parting.lines)}."
    if parting.views and not parting.is_confirmed:
        yield f"Also check how its inputs are sliced or reshaped, at {_listed(parting.views)}."


def _line(own: str | None, innermost: str | None) -> str:
    """Name the user's line first, and then the library's line that it leads to."""
    if own is None:
        return f"within the call at {innermost}"
    return (
        f"at {own}" if innermost in (None, own) else f"at {own} (within a library at {innermost})"
    )


def _shown(parting: Parting) -> str:
    """Say where a mask, positions, a cache or a missing op first have an effect."""
    place = parting.shows
    what = f"the input `{parting.shows_input}`" if parting.shows_input else "an input"
    line = f" {_line(place.where, deepest_line(place))}" if place.stack else ""
    return f"Its effect first shows in {what} of {place.op}{line}."


def _listed(lines: Sequence[str]) -> str:
    """List source lines, naming each file only once."""
    numbers: dict[str, list[str]] = {}
    for file, _, number in (each.rpartition(":") for each in lines):
        numbers.setdefault(file, []).append(number)
    return "; ".join(f"{file}:{', '.join(sorted(each, key=int))}" for file, each in numbers.items())


def _first_row(parting: Parting) -> list[str]:
    """Name the first row that differs, unless it is row 0, when usually all rows differ."""
    if not parting.index or not any(parting.index):
        return []
    name = parting.first_result or "the result"
    return [f"The first row that differs is {list(parting.index)} of {name}."]


def _errors(parting: Parting) -> Iterator[str]:
    """Report each run's error against float64, if rounding explains the difference."""
    if parting.errors is None or (parting.verdict == "differs" and not parting.loses_digits):
        return
    mine, theirs = ("not known" if x is None else _figure(x) for x in parting.errors)
    yield f"Against float64, this run's own error is {mine}, and the other's is {theirs}."
    if parting.costly_lines:
        yield f"The larger one arises mostly at {', '.join(parting.costly_lines)}."
    if parting.cure:
        yield parting.cure


def place_lines(parting: Parting) -> list[str]:
    if parting.verdict == "same" or (parting.verdict == "undecided" and not heading(parting)):
        return list(parting.remarks)
    if parting.verdict == "rounding" and not heading(parting):
        return [*_errors(parting), *parting.remarks]
    title = heading(parting) or "No op or line can be named with certainty."
    lines = (f"  {line}" for line in details(parting))
    return [title, *lines, *_first_row(parting), *_errors(parting), *parting.remarks]


def beyond(parting: Parting, tolerance: float | None, *, exact: bool) -> list[str]:
    """Return a sentence if the results differ by more than the user allows."""
    if exact and parting.verdict == "rounding":
        return ["The bits differ, and you asked for an exact comparison."]
    apart = parting.largest_distance
    if tolerance is None or apart is None or apart <= tolerance:
        return []
    return [
        f"A result has a relative L2 error of {_figure(apart)}, and the tolerance is {tolerance:g}."
    ]


def describe(parting: Parting, tolerance: float | None = None, *, exact: bool = False) -> str:
    excess = beyond(parting, tolerance, exact=exact)
    return "\n".join([*excess, verdict(parting), *place_lines(parting)])


def as_json(parting: Parting) -> dict[str, Any]:
    return {key: getattr(parting, key) for key in _KEYS}
