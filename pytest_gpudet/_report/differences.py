"""Differences between values, in words."""

import math
import textwrap
from collections.abc import Sequence

from pytest_gpudet._report.words import counted, some
from pytest_gpudet._values.difference import Comparison, Difference, Kind


def describe(comparison: Comparison) -> str:
    """Describe the first few differences and the largest, indented."""
    paragraphs = [_paragraph(each) for each in comparison.first]
    if comparison.more:
        paragraphs.append(f"  and {comparison.more:,} more")
    if (largest := comparison.largest) and largest != comparison.first[0]:
        if largest in comparison.first:
            paragraphs.append(f"  The largest error is in {largest.key}.")
        else:
            paragraphs += ["  The largest error:", _paragraph(largest)]
    return "\n".join(paragraphs)


def type_of(difference: Difference) -> str:
    return f"{difference.dtype}{list(difference.shape) or ''}"


def _paragraph(difference: Difference) -> str:
    first, *rest = lines(difference)
    if difference.kind is Kind.STEP:
        line = f" ({difference.where})" if difference.where else ""
        return f"  The first to differ is {difference.key}{line}, in {first}"
    indent = " " * min(len(str(difference.key)) + 4, 12)
    line = f" ({difference.where})" if difference.is_named else ""
    head = f"  {difference.key}{line}  {type_of(difference)}  {first}"
    return "\n".join([head, *(textwrap.indent(line, indent) for line in rest)])


def parameters(names: Sequence[str], total: int, model: str) -> str:
    """Says which of a model's parameters differ."""
    of_model = f" of {model}" if model else ""
    if not names:
        return f"the parameters{of_model}"
    if total == 1:
        return f"{names[0]}{of_model}"
    share = "" if len(names) == total else f"{len(names):,} of "
    return f"{share}the {counted(total, 'parameter')}{of_model}: {some([*names], 4)}"


def lines(difference: Difference) -> list[str]:
    pair = " then ".join(difference.pair)
    match difference.kind:
        case Kind.ONLY_IN_FIRST:
            return ["is only in the first"]
        case Kind.ONLY_IN_SECOND:
            return ["is only in the second"]
        case Kind.TYPE:
            return [f"became {difference.pair[1]}"]
        case Kind.DIGEST:
            return [f"has digest {pair}"]
        case Kind.STEP:
            return [parameters(difference.parameters, difference.shape[0], difference.model)]
        case Kind.TEXT:
            return [f"differs from position {difference.position:,}: {pair}"]
    count, ulps, errors = difference.count or 0, "", []
    if difference.max_ulps is not None:
        ulps = f", by {'at most ' * (count > 1)}{difference.max_ulps:,} ULP"
    if difference.max_abs is not None:
        label = "largest error" if count > 1 else "error"
        errors = [f"{label} {difference.max_abs:.3g}, relative {difference.max_rel:.3g}"]
    if not difference.shape:
        return [f"{pair}{ulps}", *errors]
    size = math.prod(difference.shape)
    head = f"{count:,} of {counted(size, 'element')} differ{'s' * (count == 1)}{ulps}"
    return [head, f"first at {list(difference.first_index or ())}: {pair}", *errors]
