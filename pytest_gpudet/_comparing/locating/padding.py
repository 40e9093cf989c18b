"""Tell the nodes whose rows the other run has too, apart from padding, from those that lose rows.

Padding enters with the data, and keeps its share of the rows from op to op. So a node has lost rows
only if a larger share of them is missing from the other run than was of its inputs.
"""

from collections.abc import Container, Sequence

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.locating import rows
from pytest_gpudet._comparing.locating.flow import Flow
from pytest_gpudet._comparing.locating.rows import Rows
from pytest_gpudet._libraries.sketches import ODD
from pytest_gpudet._recording.graph import Graph


def is_cut(run: Flow, table: Rows, pairing: Pairing) -> bool:
    """Tells whether the other run computes some of the same rows, in another batch or order."""
    graph, other = run.graph, pairing.b
    if any(
        is_reshaped(run, pairing, each)
        for each in {graph.call_site[x]: x for x in run.side.live}.values()
    ):
        return True
    partial = [x for x in run.side.live if pairing.partner[x] == NONE and table.shared[x]]
    for node in {graph.call_site[each]: each for each in reversed(partial)}.values():
        is_data = not run.side.is_constant[node] and graph.site_of(node).role != "part"
        if not is_data or run.is_copy(node):
            continue
        # Attention gives its first token a row of its input too, but makes others anew.
        only_moves = table.has_moved(node) if table.missing[node] else table.is_rearranged(node)
        if only_moves and not _looks_up_another_batch(run, pairing, node):
            continue
        for each in table.holders(node):
            if not _is_same_work(run, pairing, node, each) or _reads_alike(pairing, node, each):
                continue
            if _has_other_batch(graph, node, other.graph, each):
                return True
            if run.weights(node) and table.has_displaced(node, other.graph.rows_of(each)):
                return True
    return False


def _has_other_batch(here: Graph, node: int, there: Graph, other: int) -> bool:
    """Two documents of one length are as large packed as side by side, but have other axes."""
    mine, theirs = here.detail_of(node).shape, there.detail_of(other).shape
    has_other_axes = len(mine) == len(theirs) and sorted(mine) != sorted(theirs)
    return here.size[node] != there.size[other] or has_other_axes


def _is_same_work(run: Flow, pairing: Pairing, node: int, other: int) -> bool:
    """Tells whether two nodes come from one op, or from the same arrays, as `mm` and `mv` may."""
    if run.side.op[node] == pairing.b.op[other]:
        return True
    mine, theirs = run.graph.inputs(node), pairing.b.graph.inputs(other)
    is_shared = (any(pairing.agree(x, y) for y in theirs) for x in mine)
    return len(mine) == len(theirs) > 1 and all(is_shared)


def _looks_up_another_batch(run: Flow, pairing: Pairing, node: int) -> bool:
    """Tells whether a node is an embedding, and none of the other run's has its size.

    If the positions are wrong, as left padding makes them, no later array has a row in common.
    """
    side, other = run.side, pairing.b
    given = [each for each in run.graph.inputs(node) if not side.is_constant[each]]
    if not (run.weights(node) and _is_entry(run, node, given)):
        return False
    sizes = (other.graph.size[each] for each in other.live if other.op[each] == side.op[node])
    return run.graph.size[node] not in sizes


def _reads_alike(pairing: Pairing, node: int, other: int) -> bool:
    """Tells whether two ops are given the same arrays, so that only their arguments can differ."""
    mine, theirs = pairing.a.graph.edges_of(node), pairing.b.graph.edges_of(other)
    pairs = zip(mine, theirs, strict=False)
    return len(mine) == len(theirs) and all(
        v == w and pairing.agree(x, y) for (x, v), (y, w) in pairs
    )


def is_reshaped(run: Flow, pairing: Pairing, node: int) -> bool:
    """Tells whether the same op gives the other run the same rows, in samples of other lengths."""
    if (other := pairing.partner[node]) == NONE or run.side.is_constant[node]:
        return False
    mine, theirs = run.graph.detail_of(node).shape, pairing.b.graph.detail_of(other).shape
    places = run.graph.site_of(node).place, pairing.b.graph.site_of(other).place
    is_one_op = places[0].origin == places[1].origin and run.graph.site_of(node).role == "op"
    return is_one_op and mine != theirs and mine[-1:] == theirs[-1:] and len(mine) == len(theirs)


def matched(run: Flow, table: Rows, partner: Sequence[int], excused: Container[int]) -> list[bool]:
    """Returns a flag for each node. All the missing rows of the `excused` ones are padding."""
    graph, is_constant = run.graph, run.side.is_constant
    found, padding = [each != NONE for each in partner], [0.0] * len(graph)
    is_odd = (graph.exact[:, ODD] != 0).tolist()
    has_masks = graph.largest_input(np.array(is_constant, bool) & (graph.sizes > 1)).tolist()
    for node in [each for each in run.side.live if not (found[each] or is_constant[each])]:
        inputs, has_right_inputs, has_padding = [], True, False
        for each in graph.all_inputs[node]:
            if not is_constant[each]:
                inputs.append(each)
                has_right_inputs &= found[each]
                has_padding |= padding[each] > 0
        if has_padding:
            padding[node] = max(padding[each] for each in _alike(run, node, inputs))
        if is_odd[node] or (has_masks[node] and _has_rows_of_mask(run, node)):
            continue  # a mask has taken over the keys of its rows
        if not table.shared[node] and not table.missing[node]:  # so it goes with its inputs
            is_piece = any(partner[each] == NONE for each in inputs)
            found[node] = has_right_inputs and is_piece and not _is_total(run, node)
        elif (
            not table.missing[node]
            or node in excused
            or (table.shared[node] and _is_entry(run, node, inputs))
            or (padding[node] and table.has_lost_at_most(node, padding[node]))
            or (has_right_inputs and table.has_moved(node))
        ):
            found[node], padding[node] = True, table.lost_share(node)
    return found


def _has_rows_of_mask(run: Flow, node: int) -> bool:
    graph = run.graph
    masks = (x for x in graph.inputs(node) if run.side.is_constant[x] and graph.size[x] > 1)
    return any(rows.have_common(graph, node, graph, each) for each in masks)


def _alike(run: Flow, node: int, inputs: list[int]) -> list[int]:
    """Returns the inputs that have a row for each of a node's, or all of them if none has."""
    graph = run.graph
    size, count = graph.size[node], rows.count(graph, node)
    return [x for x in inputs if graph.size[x] == size or rows.count(graph, x) == count] or inputs


def _is_total(run: Flow, node: int) -> bool:
    is_number = run.side.unit[node] > 0 and run.graph.size[node] == 1
    return is_number and run.graph.site_of(node).role != "write"


def _is_entry(run: Flow, node: int, inputs: list[int]) -> bool:
    """Tells whether rows begin at a node, as at an embedding. Any of them may be padding."""
    if not inputs:
        return run.graph.site_of(node).role == "given"
    is_lookup = any(not run.side.unit[each] for each in run.graph.inputs(node))
    return is_lookup and all(run.side.is_input[run.source(each)] for each in inputs)
