"""Say in words why two runs differ at the place where they part."""

import math

from pytest_gpudet._comparing.changes import Way
from pytest_gpudet._comparing.explaining import LONGEST_STRETCH, Finding
from pytest_gpudet._comparing.graph import Graph
from pytest_gpudet._comparing.sketches import LENGTH, ODD, distance
from pytest_gpudet._libraries.nodes import GENERATOR


def why(here: Graph, there: Graph, finding: Finding, *, is_rounding: bool) -> str | None:
    """Says in one clause what differs. "Was" is of the other run."""
    if not finding.there:
        return f"only this run has {_ops(here, finding.here)}"
    if not finding.here:
        return f"only the other run has {_ops(there, finding.there)}"
    node, twin = finding.here[-1], finding.there[-1]
    mine, theirs = here.site_of(node), there.site_of(twin)
    if mine.role in ("weight", "given") and len(finding.here) == 1:
        name = mine.on or (mine.names[0] if mine.names else "")
        return f"{_sizes(f'its input {name}'.strip(), here, node, there, twin)}, and nothing " + (
            "that was traced made it"
        )
    is_alike = len(finding.here) == len(finding.there) == 1 and mine.form == theirs.form
    if not is_alike or (mine.place.op or "").rstrip("_") != (theirs.place.op or "").rstrip("_"):
        if max(len(finding.here), len(finding.there)) > LONGEST_STRETCH:
            return None
        if mine.role == theirs.role == "line":
            does = "rounds in another way" if is_rounding else "so does its result"
            return f"its code differs, and {does}"
        return (
            f"this run has {_ops(here, finding.here)}, and the other {_ops(there, finding.there)}"
        )
    if finding.way is Way.MAGNIFIED:
        apart = distance(here.row(here.inputs(node)[-1]), there.row(there.inputs(twin)[-1]))
        return f"its angles are too large for their precision, which has moved them by {apart:.2g}"
    if finding.input is not None:
        return _input(here, node, there, twin, finding.input)
    return _same_op(here, node, there, twin, is_rounding)


def _ops(graph: Graph, stretch: tuple[int, ...]) -> str:
    sites = [graph.site_of(each) for each in stretch]
    if sites[0].role == "line":
        return f"new numbers from {'this line' if len(sites) == 1 else 'some further lines'}"
    names = list(dict.fromkeys(each.place.op or "an array" for each in sites))
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")


def _input(here: Graph, node: int, there: Graph, twin: int, position: int) -> str:
    names = here.site_of(node).names
    label = f"its input {names[position] if position < len(names) else position}"
    x, y = here.inputs(node)[position], there.inputs(twin)[position]
    views = here.views_of(node)[position], there.views_of(twin)[position]
    is_one_array = here.digest[x] == there.digest[y] or distance(here.row(x), there.row(y)) < 0.05
    if views[0] != views[1] and is_one_array:
        return f"{label} is another part of the same array, or is laid out in another order"
    if any(views) and here.size[x] != there.size[y]:  # the shapes of the views are not known
        return f"{label} differs"
    return _sizes(label, here, x, there, y)


def _sizes(label: str, here: Graph, node: int, there: Graph, twin: int) -> str:
    mine, theirs = here.row(node), there.row(twin)
    if here.size[node] != there.size[twin]:
        shapes = list(here.detail_of(node).shape), list(there.detail_of(twin).shape)
        return "{} has the shape {}, and had {}".format(label, *shapes)
    if mine[LENGTH] == 0 and theirs[LENGTH]:
        return f"{label} is all zeros here, and had a size of {there.scale[twin]:.2g}"
    if theirs[LENGTH] == 0 and mine[LENGTH]:
        return f"{label} has a size of {here.scale[node]:.2g} here, and was all zeros"
    apart = distance(mine, theirs)
    return f"{label} differs" + (f" by {apart:.2g}" if math.isfinite(apart) else "")


def _same_op(here: Graph, node: int, there: Graph, twin: int, is_rounding: bool) -> str:
    mine, theirs = here.detail_of(node), there.detail_of(twin)
    given = (
        [graph.digest[x] for x in graph.inputs(n)] for graph, n in ((here, node), (there, twin))
    )
    inputs = "equal inputs" if next(given) == next(given) else "inputs that agree but for rounding"
    clauses = []
    for (name, x), (other, y) in zip(mine.arguments, theirs.arguments, strict=False):
        if name == other == GENERATOR and x != y:
            return "its generator is in another state"
        if name == other and x != y and x == x:
            label = "a constant" if name == "constant" else f"its argument {name}"
            clauses.append(f"{label} is {_spelled(x)}, and was {_spelled(y)}")
    if mine.dtype != theirs.dtype:
        clauses.append(f"its dtype is {mine.dtype}, and was {theirs.dtype}")
    if here.size[node] != there.size[twin]:
        clauses.append(_sizes("its result", here, node, there, twin))
    elif here.row(node)[ODD] != there.row(twin)[ODD]:
        clauses.append("it gives NaNs or infinities in other places")
    if here.site_of(node).role == "received":
        clauses.append("what the other ranks send differs")
    if not clauses:
        what = "something else that it uses" if here.site_of(node).role == "line" else "its kernel"
        does = "rounds in another way" if is_rounding else "gives another result"
        clauses.append(f"its arguments are the same too, so {what} {does}")
    return "; ".join([inputs, *clauses[:3]] if here.inputs(node) else clauses[:3])


def _spelled(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    return value if isinstance(value, str) and value[:1] in "[(<" else repr(value)
