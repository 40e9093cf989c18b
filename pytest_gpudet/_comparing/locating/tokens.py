"""Say which rows differ: the first of the results, and those of each module's output."""

import math

import numpy as np

from pytest_gpudet._comparing.judging import elements
from pytest_gpudet._comparing.judging.verdict import Judged
from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import Suspects
from pytest_gpudet._comparing.parting import LayerRows
from pytest_gpudet._libraries.sketches import NO_KEY
from pytest_gpudet._recording.graph import Graph
from pytest_gpudet._values.limits import CLOSE

_MOST_CELLS = 2**20  # of the whole picture


def first_row(first: Judged, here: Graph, there: Graph) -> tuple[int, ...] | None:
    """Returns the index of the first row that differs. The rows of a vector are its elements."""
    shape = first.pair.here.shape
    if not shape or not first.pair.has_one_shape:
        return None
    shape = shape[:-1] or shape
    if first.arrays is not None:
        flags = elements.differing_rows(*first.arrays, math.prod(shape), first.limit)
    else:
        nodes = zip((here, there), (each.node for each in first.pair), strict=True)
        keys = [graph.rows_of(node) for graph, node in nodes if node is not None]
        is_known = first.has_exact_values and [len(each) for each in keys] == [math.prod(shape)] * 2
        flags = keys[0] != keys[1] if is_known else np.zeros(0, bool)
    if not flags.any():
        return None
    index = tuple(map(int, np.unravel_index(flags.argmax(), shape)))
    if first.arrays is None or len(first.pair.here.shape) != 2 or not all(first.errors):
        return index
    # A table may have one number for each token, as log-probabilities do.
    x, y = (each.reshape(shape[0], -1)[index] for each in first.arrays)
    flags = (np.abs(x - y) > CLOSE * np.abs(x)).reshape(first.pair.here.shape[1], -1).any(1)
    node = first.pair.here.node
    is_of_tokens = not flags[0] or (node is not None and _is_from_columns(here, node))
    return (*index, int(flags.argmax())) if is_of_tokens else index


def _is_from_columns(graph: Graph, node: int) -> bool:
    """Tells whether a node was only put together from arrays with one element in each row."""
    inputs = graph.inputs(node)
    if rows.width(graph, node) == (1,):
        return True
    is_joined = sum(graph.size[each] for each in inputs) == graph.size[node]
    return is_joined and all(rows.width(graph, each) == (1,) for each in inputs)


def by_module(search: Search) -> tuple[LayerRows, ...]:
    """Describes the run with the fewer ops, which has more rows in each array."""
    side = min((0, 1), key=lambda each: len((search.a, search.b)[each].side.live))
    run, finding = (search.a, search.b)[side], search.findings[0]
    end = (finding.shows or finding.ends or (0, 0))[side]
    found, cells = [], 0
    for module, node in _outputs(run, end).items():
        if (cells := cells + rows.count(run.graph, node)) > _MOST_CELLS:
            break
        states = np.where(run.rows.is_shared(node), "=", "." if run.is_matched[node] else "x")
        states[run.graph.rows_of(node) == NO_KEY] = "."
        found.append(LayerRows(module, run.graph.detail_of(node).shape[:-1], "".join(states)))
    return tuple(found) if all(any(x in each.states for each in found) for x in "=x") else ()


def _outputs(run: Suspects, end: int) -> dict[str, int]:
    """Returns each module's last array, in the call of the model that has a given node."""
    graph, found = run.graph, dict[str, int]()
    turn = sum(each < end for each in run.spots.get(run.spot(end), ()))
    for node in sorted(nodes[min(turn, len(nodes) - 1)] for nodes in run.spots.values()):
        site = graph.site_of(node)
        is_data = site.role == "op" and not site.output and not run.side.is_constant[node]
        has_rows = len(graph.detail_of(node).shape) > 1 and rows.is_complete(graph, node)
        is_forward = site.place.phase == "forward" and not run.is_harmless[node]
        if site.place.module and is_data and has_rows and is_forward:
            found.pop(site.place.module, None)
            found[site.place.module] = node
    return found
