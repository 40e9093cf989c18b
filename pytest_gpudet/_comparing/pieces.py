"""Put together what a run computes in pieces, such as half batches or a token at a time.

All the turns of a site become one node. Only sums that ignore the elements' order can be added up,
so this is coarse, and serves only to find a place.
"""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from pytest_gpudet._comparing.changes import Way
from pytest_gpudet._comparing.explaining import Finding, traced_back
from pytest_gpudet._comparing.graph import NO_DIGEST, Detail, Graph
from pytest_gpudet._comparing.index import NONE
from pytest_gpudet._comparing.matching import Matching
from pytest_gpudet._comparing.rounding import Rounding
from pytest_gpudet._comparing.sketches import COLUMNS, FIRST_SUM, LENGTH, TOTAL, significand_bits

_IN_PIECES = 0.25  # the share of a run's ops whose size the other lacks, if one works in pieces


def is_in_pieces(matching: Matching) -> bool:
    """Tells whether one run works in smaller pieces than the other."""
    a, b = matching.a.graph, matching.b.graph
    sides = _ops_of_other_sizes(a, b), _ops_of_other_sizes(b, a)
    is_mutual = all(ops for ops, _ in sides)
    # A few ops that one run alone applies to a slice, once each, are no pieces.
    if any(x > _IN_PIECES and (is_mutual or len(set(ops)) < len(ops)) for ops, x in sides):
        return True
    few, many = sorted(map(_calls_of_each_layer, (a, b)))
    return few > 0 and many >= 1.9 * few and sum(matching.is_met) < len(a) / 2


def is_whole(matching: Matching, node: int) -> bool:
    """Tells whether a node's inputs have twins, and the other run has the op that reads it too."""
    a, b, twins = matching.a, matching.b, matching.twin
    inputs = a.graph.inputs(node)
    if not inputs or not all(matching.is_met[each] for each in inputs):
        return False
    return any(twins[x] != NONE and a.call(x) == b.call(twins[x]) for x in a.graph.readers(node))


def _first_step(graph: Graph) -> range:
    return range(min(graph.ends[:1] or [len(graph)]))


def _ops_of_other_sizes(graph: Graph, other: Graph) -> tuple[list[str | None], float]:
    """Returns the first forward pass's ops whose size the other run lacks, and their share."""
    sizes = set(other.size)
    nodes = [n for n in _first_step(graph) if graph.site_of(n).place.phase in ("forward", None)]
    nodes = [n for n in nodes if graph.size[n] > 1 and graph.inputs(n)]
    ops = [graph.site_of(n).place.op for n in nodes if graph.size[n] not in sizes]
    return ops, len(ops) / max(len(nodes), 1)


def _calls_of_each_layer(graph: Graph) -> float:
    sites = map(graph.site_of, _first_step(graph))
    used = [x.on for x in sites if x.on and x.role == "op" and x.place.phase == "forward"]
    return len(used) / max(len(set(used)), 1)


def sure_changes(here: Graph, there: Graph) -> list[Finding]:
    """Compares the first step with its pieces put together, and trusts only a sure change."""
    (a, mine), (b, theirs) = _pooled(here), _pooled(there)
    matching = Matching(Rounding(a), Rounding(b), trusts_ops=False)
    forward = [n for n in range(len(a)) if a.site_of(n).place.phase in ("forward", None)]
    causes = {matching.cause[n] for n in forward[-max(len(forward) // 8, 1) :]} - {NONE}
    if not causes:
        return []
    found = traced_back(matching, matching.changes[min(causes)])
    if len(found.here) != 1 or len(found.there) != 1:
        return []
    one, another = matching.a.traits[found.here[0]], matching.b.traits[found.there[0]]
    is_swap = one.is_activation and another.is_activation and one.name != another.name
    if found.way is not Way.ARGUMENT and not is_swap:
        return []
    own, other = (mine[found.here[0]],), (theirs[found.there[0]],)
    return [found._replace(here=own, there=other, way=Way.ARGUMENT)]


def _pooled(graph: Graph) -> tuple[Graph, list[int]]:
    """Pools the nodes of the first step, and also returns the first node of each pool."""
    numbers: dict[object, int] = {}
    pool_of: list[int] = []
    members: dict[int, list[int]] = defaultdict(list)
    weight = ""  # the last that was used, which tells apart the layers that share a function
    for node in _first_step(graph):
        weight = graph.site_of(node).on or weight
        module = graph.site_of(node).place.module or "("
        has_path = (
            "(" in module or graph.size[node] < 2 or not graph.detail_of(node).dtype.count("float")
        )
        key = graph.site[node], "" if has_path else weight
        pool_of.append(numbers.setdefault(key, len(numbers)))
        members[pool_of[-1]].append(node)
    sketch = np.zeros((len(members), COLUMNS))
    details, digests, inputs = [], [], []
    for number, nodes in enumerate(members.values()):
        if len({graph.digest[each] for each in nodes}) == 1:  # as a weight that is cast each time
            nodes = nodes[:1]
        dtype, _, arguments = graph.detail_of(nodes[0])
        kept = tuple((name, x) for name, x in arguments if not str(x).startswith(("[", "(")))
        dtype = dtype if significand_bits(dtype) else "float32"  # these sums are not exact
        details.append(Detail(dtype, (sum(graph.size[each] for each in nodes),), kept))
        digests.append(graph.digest[nodes[0]] if len(nodes) == 1 else NO_DIGEST)
        given = (pool_of[each] for each in graph.inputs(nodes[0]))
        inputs.append([each for each in given if each < number])
        rows = graph.sketch[nodes]
        length = sketch[number, LENGTH] = np.sqrt(np.square(rows[:, LENGTH]).sum())
        sketch[number, FIRST_SUM::2] = length * np.arcsinh(rows[:, TOTAL].sum() / (length or 1))
        sketch[number, FIRST_SUM + 1 :: 2] = length
        digests[-1] = digests[-1] or hash((length, *sketch[number, FIRST_SUM:])) % 2**64
    edges = [each for given in inputs for each in given]
    starts = [0, *accumulate(map(len, inputs))]
    count, first = len(members), [nodes[0] for nodes in members.values()]
    columns = (
        [graph.site[each] for each in first],
        list(range(count)),
        digests,
        sketch,
        starts,
        edges,
        [0] * len(edges),
    )
    return Graph(graph.sites, details, *columns), first
