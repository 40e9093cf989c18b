"""Where two different runs part, in words and as JSON."""

from collections.abc import Iterator
from typing import Any

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._report.words import counted


def verdict(parting: Parting) -> str:
    """Says in one sentence how the results compare."""
    if parting.verdict == "same":
        return f"The runs gave the same bits in {counted(parting.compared, 'result')}."
    words = "by more than rounding" if parting.verdict == "differs" else "only by rounding"
    if parting.result_distance is None:
        return f"The results differ {words}{f', in {parting.result}' if parting.result else ''}."
    size = f"{parting.result_distance:.2g} of its size"
    return f"The results differ {words}: {parting.result}, by {size}."


def of_sides(parting: Parting) -> str:
    """Says how the two sides of a failed check compare."""
    if parting.verdict == "differs":
        return "The two sides of its check differ by more than rounding."
    return "The two sides of its check differ only by rounding, so it asks for too many digits."


def heading(parting: Parting) -> str | None:
    """Names the step, the op and the line, as far as those are known."""
    place, words = parting.place, []
    if parting.step:
        words.append(f"at optimizer step {parting.step:,}")
    if place.op:
        is_backward = place.phase == "backward" and "backward" not in place.op
        words.append(f"in {place.op}{' in backward' if is_backward else ''}")
    if place.where:
        words.append(f"{'at' if place.stack[-1:] == (place.where,) else 'for'} {place.where}")
    elif place.stack:
        words.append(f"below {place.stack[-1]}")
    elif not words and place.module:
        words.append(f"in {place.module}")
    start = "The runs part" if parting.verdict == "differs" else "The first bit differs"
    return f"{start} {', '.join(words)}" if words else None


def details(parting: Parting) -> Iterator[str]:
    """Yields the lines under the heading."""
    place, other = parting.place, parting.other
    if parting.text:
        yield f"| {parting.text}"
    within = [place.module, place.stack[-1] if place.where and place.stack else None]
    words = [f"in {each}" for each in within if each and each != place.where]
    if parting.on:
        words.append(f"on {parting.on}")
    if words:
        yield ", ".join(words)
    if parting.why:
        yield f"{parting.why[0].upper()}{parting.why[1:]}."
    if other.stack and other.stack[-1:] != place.stack[-1:]:
        yield f"In the other run, that is {'at' if other.where else 'below'} {other.stack[-1]}."
    if parting.distance is not None:
        yield f"The distance there is {parting.distance:.2g}."
    if parting.same_ops or parting.rounded_ops:
        rounded = (
            f", and {parting.rounded_ops:,} differed by rounding" if parting.rounded_ops else ""
        )
        yield f"Up to there, {counted(parting.same_ops, 'op')} gave the same bits{rounded}."


def place_lines(parting: Parting) -> list[str]:
    if parting.verdict == "same":
        return list(parting.remarks)
    title = heading(parting) or "No op or line can be named with certainty."
    return [title, *(f"  {line}" for line in details(parting)), *parting.remarks]


def describe(parting: Parting) -> str:
    return "\n".join([verdict(parting), *place_lines(parting)])


def as_json(parting: Parting) -> dict[str, Any]:
    place = parting.place
    return {
        "verdict": parting.verdict,
        "op": place.op,
        "phase": place.phase,
        "module": place.module,
        "where": place.where,
        "stack": place.stack or None,
        "other_stack": parting.other.stack or None,
        "step": parting.step,
        "distance": parting.distance,
        "why": parting.why,
    }
