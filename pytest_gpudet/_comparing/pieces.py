"""Put together what a run computes in pieces, such as half batches or a token at a time.

All the turns of a site become one node. Only sums that ignore the elements' order can be added up,
so this is coarse, and serves only to find a place.
"""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from pytest_gpudet._comparing.graph import NO_DIGEST, Detail, Graph
from pytest_gpudet._comparing.sketches import COLUMNS, FIRST_SUM, LENGTH, TOTAL, significand_bits


def pooled(graph: Graph, end: int) -> tuple[Graph, list[int]]:
    """Pools the nodes up to `end`, and returns with the result the first node of each pool."""
    numbers: dict[object, int] = {}
    pool_of: list[int] = []
    members: dict[int, list[int]] = defaultdict(list)
    weight = ""  # the last that was used, which tells apart the layers that share a function
    for node in range(end):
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
