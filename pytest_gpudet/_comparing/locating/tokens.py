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
        nodes = (each.node for each in first.pair)
        keys = [
            graph.rows_of(x) for graph, x in zip((here, there), nodes, strict=True) if x is not None
        ]
        is_known = first.has_exact_values and [len(each) for each in keys] == [math.prod(shape)] * 2
        flags = keys[0] != keys[1] if is_known else np.zeros(0, bool)
    return tuple(map(int, np.unravel_index(flags.argmax(), shape))) if flags.any() else None


def by_module(search: Search) -> tuple[LayerRows, ...]:
    """Describes the run that calls each module less often, and so has more rows in one array."""
    run, outputs = min(((x, _outputs(x)) for x in (search.a, search.b)), key=lambda x: x[1][1])
    found, cells = [], 0
    for module, node in outputs[0].items():
        if (cells := cells + rows.count(run.graph, node)) > _MOST_CELLS:
            break
        states = np.where(run.rows.is_shared(node), "=", "." if run.is_matched[node] else "x")
        states[run.graph.rows_of(node) == NO_KEY] = "."
        found.append(LayerRows(module, run.graph.detail_of(node).shape[:-1], "".join(states)))
    return tuple(found) if any("=" in each.states for each in found) else ()


def _outputs(run: Suspects) -> tuple[dict[str, int], int]:
    """Returns the last array of each module's first forward call, and the number of their ops."""
    graph, found, count = run.graph, dict[str, int](), 0
    seen: set[int] = set()
    for node in run.side.live:
        site = graph.site_of(node)
        is_data = site.role == "op" and not site.output and not run.side.is_constant[node]
        if not (is_data and site.place.module and site.place.phase == "forward"):
            continue
        count += 1
        has_rows = len(graph.detail_of(node).shape) > 1 and rows.is_complete(graph, node)
        if has_rows and graph.site[node] not in seen and not run.is_harmless[node]:
            found.pop(site.place.module, None)
            found[site.place.module] = node
        seen.add(graph.site[node])
    return found, count
