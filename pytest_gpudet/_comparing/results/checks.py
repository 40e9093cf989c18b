"""Pair the operands of two runs' checks, which a loop may have made in another order or number."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pytest_gpudet._comparing.results.pairs import Pair
from pytest_gpudet._libraries.sketches import LENGTH
from pytest_gpudet._recording.graph import Graph, Output
from pytest_gpudet._recording.outputs import UNNAMED

_Key = Callable[[Graph, Output], object]


def paired(here: Graph, there: Graph) -> list[Pair]:
    """Pairs all the results by name, except that equal operands of one check go together."""
    theirs = {each.name: each for each in there.outputs}
    checks = _by_check(here), _by_check(there)
    for name, mine in checks[0].items():
        others = checks[1].get(name, [])
        keys: list[_Key] = [lambda graph, x: (x.name, _value(graph, x)), _value]
        if name == UNNAMED or not here.ending == there.ending == "returned":
            keys.append(lambda _, x: x.name)
        else:
            keys.append(lambda _, x: x.shape)
            keys += [lambda *_: None] if len(mine) == len(others) else []
        for each in others:
            del theirs[each.name]
        theirs |= {x.name: y for x, y in _matched(here, mine, there, others, keys)}
    return [Pair(each, theirs[each.name]) for each in here.outputs if each.name in theirs]


def without_number(name: str) -> str:
    return re.sub(r" #\d+$", "", name)


def _by_check(graph: Graph) -> dict[str, list[Output]]:
    found = defaultdict(list)
    for each in (x for x in graph.outputs if x.standing == "checked"):
        found[UNNAMED if each.name.startswith(UNNAMED) else without_number(each.name)].append(each)
    return found


def _value(graph: Graph, output: Output) -> object:
    return output.digest if output.node is None else np.float32(graph.exact[output.node, LENGTH])


def _matched(
    here: Graph, mine: list[Output], there: Graph, others: list[Output], keys: Sequence[_Key]
) -> Iterator[Pair]:
    """Pairs in their order the operands that have the same first key, and the rest by the next."""
    for key in keys:
        waiting = defaultdict[object, deque[Output]](deque)
        for each in others:
            waiting[key(there, each)].append(each)
        left = []
        for each in mine:
            if queue := waiting.get(key(here, each)):
                yield Pair(each, queue.popleft())
            else:
                left.append(each)
        names = {each.name for queue in waiting.values() for each in queue}
        mine, others = left, [each for each in others if each.name in names]
