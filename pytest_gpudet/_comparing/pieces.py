"""Put together what a run computes in pieces, such as half batches or a token at a time.

All the turns of a site become one node. Only sums that ignore the elements' order can be added up,
so this is coarse, and serves only to find a place.
"""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from pytest_gpudet._comparing.graph import NO_DIGEST, Detail, Graph
from pytest_gpudet._comparing.sketches import COLUMNS, FIRST_SUM, LENGTH, TOTAL


def pooled(graph: Graph, end: int) -> tuple[Graph, list[int]]:
    """Pools the nodes up to `end`, and returns with the result the first node of each pool."""
    members: dict[int, list[int]] = defaultdict(list)
    for node in range(end):
        members[graph.site[node]].append(node)
    numbers = {site: number for number, site in enumerate(members)}
    sketch = np.zeros((len(members), COLUMNS))
    details, digests, inputs = [], [], []
    for number, nodes in enumerate(members.values()):
        if len({graph.digest[each] for each in nodes}) == 1:  # as a weight that is cast each time
            nodes = nodes[:1]
        dtype, _, arguments = graph.detail_of(nodes[0])
        kept = tuple((name, x) for name, x in arguments if not str(x).startswith(("[", "(")))
        details.append(Detail(dtype, (sum(graph.size[each] for each in nodes),), kept))
        digests.append(graph.digest[nodes[0]] if len(nodes) == 1 else NO_DIGEST)
        given = (numbers[graph.site[each]] for each in graph.inputs(nodes[0]))
        inputs.append([each for each in given if each < number])
        rows = graph.sketch[nodes]
        length = sketch[number, LENGTH] = np.sqrt(np.square(rows[:, LENGTH]).sum())
        sketch[number, FIRST_SUM::2] = length * np.arcsinh(rows[:, TOTAL].sum() / (length or 1))
        sketch[number, FIRST_SUM + 1 :: 2] = length
        digests[-1] = digests[-1] or hash((length, *sketch[number, FIRST_SUM:])) % 2**64
    edges = [each for given in inputs for each in given]
    starts = [0, *accumulate(map(len, inputs))]
    count, first = len(members), [nodes[0] for nodes in members.values()]
    columns = list(members), list(range(count)), digests, sketch, starts, edges, [0] * len(edges)
    return Graph(graph.sites, details, *columns), first
