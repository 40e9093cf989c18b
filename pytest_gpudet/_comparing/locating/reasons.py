"""Say in words why two runs differ at the place where they part."""

import math

from pytest_gpudet._comparing.locating.frontier import Finding
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._libraries.nodes import GENERATOR
from pytest_gpudet._libraries.sketches import LENGTH, ODD, gap
from pytest_gpudet._recording.graph import Graph


def why(here: Graph, there: Graph, finding: Finding, *, is_rounding: bool) -> str | None:
    """Says in one clause what differs. "Was" is of the other run."""
    if unseen := _unseen(here, there, finding):
        return unseen
    if not finding.there:
        return f"only this run has {_ops(here, finding.here)}"
    if not finding.here:
        return f"only the other run has {_ops(there, finding.there)}"
    node, other = finding.here[-1], finding.there[-1]
    mine, theirs = here.site_of(node), there.site_of(other)
    if mine.role in ("weight", "given") and len(finding.here) == 1:
        if is_rounding and here.detail_of(node).dtype != (dtype := there.detail_of(other).dtype):
            return f"its input is {here.detail_of(node).dtype}, and was {dtype}"
        name = mine.on or (mine.names[0] if mine.names else "")
        return f"{_sizes(f'its input {name}'.strip(), here, node, there, other)}, and nothing " + (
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
    if finding.input is not None:
        return _input(here, node, there, other, finding.input)
    return _same_op(here, node, there, other, is_rounding)


def _unseen(here: Graph, there: Graph, finding: Finding) -> str | None:
    sides = ("this run", here, finding.here), ("the other run", there, finding.there)
    names = [name for name, x, nodes in sides if nodes and x.site_of(nodes[-1]).role == "unseen"]
    if not names:
        return None
    what = "code that shows no ops, such as a custom kernel,"
    if len(names) == 2:
        return f"{what} writes other values here"
    return f"in {names[0]}, {what} writes this array"


def _ops(graph: Graph, stretch: tuple[int, ...]) -> str:
    sites = [graph.site_of(each) for each in stretch]
    if sites[0].role == "line":
        return f"new numbers from {'this line' if len(sites) == 1 else 'some further lines'}"
    names = list(dict.fromkeys(each.place.op or "an array" for each in sites))
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")


def _input(here: Graph, node: int, there: Graph, other: int, position: int) -> str:
    names = here.site_of(node).names
    label = f"its input {names[position] if position < len(names) else position}"
    x, y = here.inputs(node)[position], there.inputs(other)[position]
    views = here.views_of(node)[position], there.views_of(other)[position]
    if views[0] != views[1] and _distance(here, x, there, y) < 0.01:
        return f"{label} is another part of the same array, or is laid out in another order"
    is_piece = here.detail_of(x).shape[1:] == there.detail_of(y).shape[1:] != ()
    if (any(views) or is_piece) and here.size[x] != there.size[y]:  # its shape is not the fault
        return f"{label} differs"
    return _sizes(label, here, x, there, y)


def _sizes(label: str, here: Graph, node: int, there: Graph, other: int) -> str:
    mine, theirs = here.exact[node], there.exact[other]
    if here.size[node] != there.size[other]:
        shapes = list(here.detail_of(node).shape), list(there.detail_of(other).shape)
        return "{} has the shape {}, and had {}".format(label, *shapes)
    if mine[LENGTH] == 0 and theirs[LENGTH]:
        return f"{label} is all zeros here, and had a size of {there.root_mean_square(other):.2g}"
    if theirs[LENGTH] == 0 and mine[LENGTH]:
        return f"{label} has a size of {here.root_mean_square(node):.2g} here, and was all zeros"
    apart = _distance(here, node, there, other)
    return f"{label} differs" + (f" by {apart:.2g}" if math.isfinite(apart) else "")


def _same_op(here: Graph, node: int, there: Graph, other: int, is_rounding: bool) -> str:
    mine, theirs = here.detail_of(node), there.detail_of(other)
    given = (
        [graph.digest[x] for x in graph.inputs(n)] for graph, n in ((here, node), (there, other))
    )
    inputs = "equal inputs" if next(given) == next(given) else "inputs that agree but for rounding"
    clauses = []
    for (name, x), (its, y) in zip(mine.arguments, theirs.arguments, strict=False):
        if name == its == GENERATOR and x != y:
            return "its generator is in another state"
        if name == its and x != y and x == x:
            label = (
                "a constant"
                if name == "constant"
                else f"its argument {name}".replace("argument argument", "argument")
            )
            clauses.append(f"{label} is {_spelled(x)}, and was {_spelled(y)}")
    if mine.dtype != theirs.dtype and (is_rounding or not clauses):
        clauses.append(f"its dtype is {mine.dtype}, and was {theirs.dtype}")
    if here.size[node] != there.size[other]:
        clauses.append(_sizes("its result", here, node, there, other))
    elif here.exact[node, ODD] != there.exact[other, ODD]:
        clauses.append("it gives NaNs or infinities in other places")
    if here.site_of(node).role == "received":
        clauses.append("what the other ranks send differs")
    if not clauses:
        what = "something else that it reads" if here.site_of(node).role == "line" else "its kernel"
        does = "rounds in another way" if is_rounding else "gives another result"
        clauses.append(f"its arguments match too, so {what} {does}")
    return "; ".join([inputs, *clauses[:3]] if here.inputs(node) else clauses[:3])


def _distance(here: Graph, node: int, there: Graph, other: int) -> float:
    mine, theirs = here.exact[node].tolist(), there.exact[other].tolist()
    return gap(mine, theirs) / float(max(mine[LENGTH], theirs[LENGTH]) or 1.0)


def _spelled(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    return value if isinstance(value, str) and value[:1] in "[(<" else repr(value)
