"""Say in words why two runs differ at the place where they diverge."""

import math
from itertools import islice

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing, by_name
from pytest_gpudet._comparing.locating.findings import Finding, is_reordered
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH
from pytest_gpudet._libraries.nodes import EARLIER, GENERATOR, UNTOUCHED
from pytest_gpudet._libraries.sketches import LENGTH, ODD, TOTAL, gap
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE
from pytest_gpudet._values.phrases import some

_COMBINED = (
    "its inputs have the same rows in both runs, and its output does not. Check what selects or "
    "scales those rows, such as a mask, positions, a cache or a count"
)
_DRAWN = "Those ops use random numbers, as dropout does in training mode."
_CONVERTED = "The other run has nothing equal to {}. If that was converted, check how."
MOST_NAMED = 3  # weights in a sentence


def why(here: Graph, there: Graph, finding: Finding, *, is_rounding: bool) -> str | None:
    """Says in one clause what differs. "Was" is of the other run."""
    if unseen := _unseen(here, there, finding):
        return unseen
    if finding.selects:
        run = "this run" if finding.here else "the other run"
        return f"{run} computes the right rows, and then takes others. Check its index or slice"
    if finding.reason:
        return finding.reason
    if finding.is_cut and finding.shows and not finding.ends:
        return None  # the input that it makes says more
    if finding.is_cut and finding.input is not None:
        return f"the likeliest cause is {_label(here, finding.here[-1], finding.input)}"
    if _has_reordered(here, there, finding):
        return "the result has the same elements as in the other run, in another order"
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
        difference = of_arrays(f"its input {name}".strip(), here, node, there, other)
        return f"{difference}, and nothing that was traced made it"
    is_alike = len(finding.here) == len(finding.there) == 1 and mine.form == theirs.form
    if not is_alike or (mine.place.op or "").rstrip("_") != (theirs.place.op or "").rstrip("_"):
        if max(len(finding.here), len(finding.there)) > LONGEST_STRETCH:
            return None
        if mine.role == theirs.role == "line":
            does = "rounds differently" if is_rounding else "gives another value"
            return f"the other run has another formula for this array, which {does}"
        ops = _ops(here, finding.here), _ops(there, finding.there)
        return (
            _COMBINED
            if finding.is_cut and mine.place.origin == theirs.place.origin and ops[0] == ops[1]
            else "this run computes it with {}, and the other with {}".format(*ops)
        )
    states = (
        dict(x.detail_of(n).arguments).get(GENERATOR) for x, n in ((here, node), (there, other))
    )
    if finding.input is None and next(states) != next(states):
        return "its generator is in another state"
    if finding.input is not None:
        return _input(here, node, there, other, finding.input)
    if finding.is_cut:
        clauses = _arguments(here, node, there, other, numbers_only=len(here.inputs(node)) > 1)
        return "; ".join(clauses[:3]) or _combined(here, node, there, other)
    return _same_op(here, node, there, other, is_rounding)


def of_rates(finding: Finding, here: Graph, there: Graph) -> tuple[str, ...]:
    """An optimizer's ops are given numbers that follow from the learning rate, and hide it."""
    updates = [
        graph.updates[step]
        for graph, nodes in ((here, finding.here), (there, finding.there))
        if nodes and graph.site_of(nodes[-1]).place.phase == "optimizer"
        if (step := graph.step_of(nodes[-1])) < len(graph.updates)
    ]
    rates = zip(*(each.rates for each in updates), strict=False) if len(updates) == 2 else ()
    changed = (x for x in rates if not math.isclose(*x, rel_tol=CLOSE))
    words = "That step's learning rate is {:.6g}, and was {:.6g}. Check the rate and its schedule."
    return tuple(words.format(*each) for each in islice(changed, 1))


def of_sources(finding: Finding, pairing: Pairing) -> str:
    """Names what only one run's ops are given: random numbers, or a weight of its own."""
    graph, nodes = (pairing.a if finding.here else pairing.b).graph, finding.here or finding.there
    given = [x for node in nodes[:LONGEST_STRETCH] for x in graph.inputs(node)]
    if not all(finding[:2]):
        is_random = any(graph.site_of(x).generator and graph.size[x] > 1 for x in given[:2])
        return _DRAWN if is_random else ""
    lone = (graph.site_of(x) for x in given if pairing.partner[x] == NONE and len(nodes) > 1)
    names = list(dict.fromkeys(each.on for each in lone if each.role == "weight" and each.on))
    ranks = (x.rank for side in (pairing.a, pairing.b) for x in side.graph.sites)
    if not names or any(each is not None for each in ranks):  # a shard never equals the whole
        return ""
    return _CONVERTED.format(some(names, MOST_NAMED))


def _combined(here: Graph, node: int, there: Graph, other: int) -> str:
    """Words a change in one op on data that the runs batch differently."""
    if here.exact[node, ODD] and not there.exact[other, ODD]:
        return "it gives NaNs or infinities, and the other run's does not"
    if len(here.inputs(node)) == 1 and here.size[node] >= here.size[here.inputs(node)[0]]:
        return "it is given other rows. Check how they are computed and chosen"
    return _COMBINED


def _has_reordered(here: Graph, there: Graph, finding: Finding) -> bool:
    sides = (here, finding.here), (there, finding.there)
    if finding.ends is None or not any(x.site_of(n).role == "copy" for x, y in sides for n in y):
        return False
    return is_reordered(here, finding.ends[0], there, finding.ends[1])


def _unseen(here: Graph, there: Graph, finding: Finding) -> str | None:
    sides = ("this run", here, finding.here), ("the other run", there, finding.there)
    sites = {name: graph.site_of(nodes[-1]) for name, graph, nodes in sides if nodes}
    names = [name for name, site in sites.items() if site.role == "unseen"]
    if not names:
        return None
    if untouched := [name for name in names if sites[name].names == UNTOUCHED]:
        return f"in {untouched[0]}, nothing writes this array before it is read"
    what = "code that shows no ops, such as a custom kernel or NumPy,"
    is_late = sites[names[0]].names == EARLIER
    if len(names) == 2:
        return f"{what} writes other values {'before this line' if is_late else 'here'}"
    return f"in {names[0]}, {what} writes this array{' before this line reads it' * is_late}"


def _ops(graph: Graph, stretch: tuple[int, ...]) -> str:
    sites = [graph.site_of(each) for each in stretch]
    if sites[0].role == "line":
        return "a formula on one line" if len(sites) == 1 else "a formula on several lines"
    names = list(dict.fromkeys(each.place.op or "an array" for each in sites))
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")


def _label(graph: Graph, node: int, position: int) -> str:
    names = graph.site_of(node).names
    return f"its input `{names[position]}`" if position < len(names) else f"its input {position}"


def _input(here: Graph, node: int, there: Graph, other: int, position: int) -> str:
    label = _label(here, node, position)
    x, sizes = here.inputs(node)[position], [there.size[each] for each in there.inputs(other)]
    is_swapped = len(sizes) == 2 and sizes[position] != here.size[x] == sizes[not position]
    theirs = 1 - position if is_swapped else position  # as in `x * w` against `w * x`
    y = there.inputs(other)[theirs]
    views = here.views_of(node)[position], there.views_of(other)[theirs]
    if views[0] != views[1] and _distance(here, x, there, y) < 0.01:
        return f"{label} is another part of the same array, or is laid out in another order"
    is_piece = here.detail_of(x).shape[1:] == there.detail_of(y).shape[1:] != ()
    if (any(views) or is_piece) and here.size[x] != there.size[y]:  # its shape is not the fault
        return f"{label} differs"
    return of_arrays(label, here, x, there, y)


def of_arrays(label: str, here: Graph, node: int, there: Graph, other: int) -> str:
    """Says how an array differs from the other run's."""
    mine, theirs = here.exact[node], there.exact[other]
    if here.size[node] != there.size[other]:
        shapes = list(here.detail_of(node).shape), list(there.detail_of(other).shape)
        return "{} has the shape {}, and had {}".format(label, *shapes)
    size = max(here.root_mean_square(node), there.root_mean_square(other))
    if mine[LENGTH] == 0 and theirs[LENGTH]:
        return f"{label} is all zeros here, and had a root mean square of {size:.2g}"
    if theirs[LENGTH] == 0 and mine[LENGTH]:
        return f"{label} has a root mean square of {size:.2g} here, and was all zeros"
    if all(math.isclose(x, here.size[node]) for x in (mine[TOTAL], mine[LENGTH] ** 2)):
        return f"{label} is all ones here"
    apart = _distance(here, node, there, other)
    return f"{label} differs" + (f" by {apart:.2g}" if math.isfinite(apart) else "")


def _arguments(
    here: Graph, node: int, there: Graph, other: int, *, numbers_only: bool = False
) -> list[str]:
    """Describes each argument that differs. Sizes and axes follow from how a run is batched."""
    clauses = []
    pairs = by_name(here.detail_of(node).arguments, there.detail_of(other).arguments)
    for (name, x), (_, y) in pairs:
        if x == y or x != x or (numbers_only and float not in (type(x), type(y))):
            continue
        label = (
            "a constant"
            if name == "constant"
            else f"its argument `{name.removeprefix('argument ')}`"
        )
        clauses.append(f"{label} is {_spelled(x)}, and was {_spelled(y)}")
    return clauses


def _same_op(here: Graph, node: int, there: Graph, other: int, is_rounding: bool) -> str:
    mine, theirs = here.detail_of(node), there.detail_of(other)
    given = (
        [graph.digest[x] for x in graph.inputs(n)] for graph, n in ((here, node), (there, other))
    )
    inputs = (
        "the inputs are equal" if next(given) == next(given) else "the inputs agree within rounding"
    )
    clauses = _arguments(here, node, there, other)
    if mine.dtype != theirs.dtype and (is_rounding or not clauses):
        clauses.append(f"its dtype is {mine.dtype}, and was {theirs.dtype}")
    if here.size[node] != there.size[other]:
        clauses.append(of_arrays("its result", here, node, there, other))
    elif here.exact[node, ODD] != there.exact[other, ODD]:
        clauses.append("it gives NaNs or infinities in other places")
    if here.site_of(node).role == "received":
        clauses.append("what the other ranks send differs")
    if not clauses:
        does = "rounds differently" if is_rounding else "gives another result"
        is_line = here.site_of(node).role == "line"
        check = ". Check what else this line reads, such as globals" * is_line
        clauses.append(f"the {'line' if is_line else 'kernel'} {does}{check}")
    return f"{inputs}, but " * bool(here.inputs(node)) + "; ".join(clauses[:3])


def _distance(here: Graph, node: int, there: Graph, other: int) -> float:
    mine, theirs = here.exact[node].tolist(), there.exact[other].tolist()
    return gap(mine, theirs) / float(max(mine[LENGTH], theirs[LENGTH]) or 1.0)


def _spelled(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.9g}"
    return value if isinstance(value, str) and value[:1] in "[(<" else repr(value)
