"""Find where a run that has computed the right rows takes others, as an index that is off does."""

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
