"""Find where a run has computed the right rows, and then takes others or throws them away."""

from itertools import takewhile

import numpy as np

from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._libraries.sketches import NO_KEY


def wrong_selection(a: Suspects, result: int, b: Suspects, other: int) -> Finding | None:
    """Returns the op of `a` that drops rows of the other run's result, if `a` has all of those."""
    if b.rows.missing[other] or not a.rows.missing[result] or not rows.is_complete(a.graph, result):
        return None
    graph, node = a.graph, result
    lacking = np.setdiff1d(b.graph.rows_of(other), [*graph.rows_of(result), NO_KEY])
    while len(lacking) and a.rows.has_moved(node):
        inputs = [each for each in graph.inputs(node) if a.rows.missing[each]]
        if any(np.isin(lacking, graph.rows_of(each)).any() for each in inputs):
            return Finding((node,), (), ends=(result, other), is_cut=True, selects=True)
        node = inputs[0]
    return None


def discarded_pass(a: Suspects) -> Finding | None:
    """Returns the start of a backward pass that the other run needs, and that reaches no result."""
    graph, live = a.graph, set(a.side.live)
    is_backward = [phase == "backward" for _, phase in a.stage]
    starts = (n for n in range(a.first, len(graph) - 1) if is_backward[n + 1] > is_backward[n])
    # The first gradient is made from nothing, at the line that calls `backward`.
    for start in (x for x in starts if x not in live and not graph.inputs(x)):
        nodes = list(takewhile(is_backward.__getitem__, range(start + 1, len(graph))))
        needed = a.rows.shared_keys(x for x in nodes if not a.side.is_constant[x])
        if not rows.are_among(needed, a.rows.shared_keys(live)).all():
            return Finding((start,), (), is_cut=True, discards=True)
    return None
