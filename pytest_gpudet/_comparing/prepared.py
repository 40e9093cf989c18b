"""Find rows that one function is given and the other computes, as in a cache filled beforehand.

They were rounded before the trace began, so the two runs' exact values cannot agree.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pytest_gpudet._comparing.calls import Call
from pytest_gpudet._recording.graph import ERROR, Graph
from pytest_gpudet._values.limits import FEW, MARGIN, unit

_MOST_ELEMENTS = 2**25  # of the first arrays that are searched, which are kept in float64
_MOST_INPUTS = 4  # that are looked for. A cache has one or two for each layer
_SHORTEST_ROW = 4  # elements. Shorter rows are near each other by chance


def has_given_rows(given: Call, computes: Call, again: Callable[..., Call | None]) -> bool:
    graph, shared = computes.graph, {tuple(each.array.shape) for each in computes.plan.inputs}
    own = (x for x in given.plan.inputs if tuple(x.array.shape) not in shared)
    tables = [x for x in own if len(x.array.shape) > 1 and x.array.shape[-1] >= _SHORTEST_ROW]
    inputs = tables[:_MOST_INPUTS]
    samples = [_sample(x.elements().reshape(-1, x.array.shape[-1])) for x in inputs]
    nodes = list(_rounded(graph)) if any(map(len, samples)) else []
    if not nodes or (rerun := again(computes, wanted=set(nodes), last=nodes[-1])) is None:
        return False
    return any(
        _are_among(rows, value, MARGIN * graph.measures[node, ERROR])
        for node, value in rerun.plan.values.items()
        for rows, table in zip(samples, inputs, strict=True)
        if 2 * unit(graph.detail_of(node).dtype) == table.limits.eps
    )


def _sample(rows: Any) -> Any:
    """The unused part of a cache is zeros, or garbage at its end."""
    return rows[np.isfinite(rows).all(1) & rows.any(1)][:FEW]


def _rounded(graph: Graph) -> Iterator[int]:
    nodes = np.flatnonzero(graph.has_role("op") & (graph.measures[:, ERROR] > 0))
    for node in nodes[np.cumsum(graph.sizes[nodes]) <= _MOST_ELEMENTS].tolist():
        if "float" in graph.detail_of(node).dtype and graph.detail_of(node).shape:
            yield node


def _are_among(rows: Any, array: Any, tolerance: float) -> bool:
    """Tell whether most of the rows are in an array, whose own rows may hold several heads."""
    if not len(rows) or array.shape[-1] % rows.shape[1]:
        return False
    theirs, squares = array.reshape(-1, rows.shape[1]), np.square(rows).sum(1)
    with np.errstate(all="ignore"):
        apart = np.square(theirs).sum(1) - 2 * rows @ theirs.T + squares[:, None]
        return bool((apart < tolerance**2 * squares[:, None]).any(1).mean() > 1 / 2)
