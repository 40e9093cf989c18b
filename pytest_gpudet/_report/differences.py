"""Describe how the values of two runs differ."""

import math
import textwrap
from collections.abc import Sequence

from pytest_gpudet._values.difference import Comparison, Difference, Kind
from pytest_gpudet._values.phrases import counted, some

_MOST_ULPS = 10**6  # a larger count tells a reader nothing


def describe(comparison: Comparison, *, brief: bool = False) -> str:
    """Describe the first few differences and the largest, indented.

    With `brief`, the others are only named, since the cause that follows matters more.
    """
    first, *others = comparison.first
    if brief and others:
        more = f" and {comparison.more:,} more" if comparison.more else ""
        names = ", ".join(str(each.key) for each in others)
        return f"{_paragraph(first)}\n  Other values that differ: {names}{more}"
    paragraphs = [_paragraph(each) for each in comparison.first]
    if comparison.more:
        paragraphs.append(f"  and {comparison.more:,} more")
    if (largest := comparison.largest) and largest != first:
        if largest in comparison.first:
            paragraphs.append(f"  The largest difference is in {largest.key}.")
        else:
            paragraphs += ["  The largest difference:", _paragraph(largest)]
    return "\n".join(paragraphs)


def type_of(difference: Difference) -> str:
    return f"{difference.dtype}{list(difference.shape) or ''}"


def _paragraph(difference: Difference) -> str:
    first, *rest = lines(difference)
    if difference.kind is Kind.STEP:
        line = f" ({difference.where})" if difference.where else ""
        return f"  The first difference is after {difference.key}{line}, in {first}"
    indent = " " * min(len(str(difference.key)) + 4, 12)
    line = f" ({difference.where})" if difference.is_named else ""
    head = f"  {difference.key}{line}  {type_of(difference)}  {first}"
    return "\n".join([head, *(textwrap.indent(line, indent) for line in rest)])


def parameters(names: Sequence[str], total: int, model: str) -> str:
    """Say which of a model's parameters differ."""
    of_model = f" of {model}" if model else ""
    if not names:
        return f"the parameters{of_model}"
    if total == 1:
        return f"{names[0]}{of_model}"
    share = "" if len(names) == total else f"{len(names):,} of "
    return f"{share}the {counted(total, 'parameter')}{of_model}: {some([*names], 4)}"


def lines(difference: Difference) -> list[str]:
    pair = " vs ".join(difference.pair)
    match difference.kind:
        case Kind.ONLY_IN_FIRST:
            return ["exists only in the first"]
        case Kind.ONLY_IN_SECOND:
            return ["exists only in the second"]
        case Kind.TYPE:
            return [f"became {difference.pair[1]}"]
        case Kind.DIGEST:
            return [f"differs; only its digests were kept: {pair}"]
        case Kind.STEP:
            return [parameters(difference.parameters, difference.shape[0], difference.model)]
        case Kind.TEXT:
            return [f"differs from position {difference.position:,}: {pair}"]
    count, ulps, errors = difference.count or 0, "", []
    if difference.max_ulps is not None and difference.max_ulps <= _MOST_ULPS:
        ulps = f", by {'at most ' * (count > 1)}{difference.max_ulps:,} ULP"
    if difference.max_abs is not None:
        label = "max difference" if count > 1 else "difference"
        errors = [f"{label}: {difference.max_abs:.3g} absolute, {difference.max_rel:.3g} relative"]
    if not difference.shape:
        return [f"{pair}{ulps}", *errors]
    size = math.prod(difference.shape)
    head = f"{count:,} of {counted(size, 'element')} differ{'s' * (count == 1)}{ulps}"
    return [head, f"first at {list(difference.first_index or ())}: {pair}", *errors]
