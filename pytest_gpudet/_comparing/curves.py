"""Follow the distance between two runs along their steps or their ops, and say how it grows."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Literal

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import Pairing
from pytest_gpudet._comparing.parting import Point
from pytest_gpudet._libraries.sketches import gaps
from pytest_gpudet._values.limits import MARGIN

_MOST_POINTS = 200
_FEWEST_STEPS = 4  # for a curve by the step
_FEWEST_POSITIONS = 16
_GROWTH = 100  # less is not worth a word


def curve(
    pairing: Pairing, offsets: tuple[int, int]
) -> tuple[tuple[Point, ...], Literal["op", "step"]]:
    """Returns the largest distance between the real values in each part of the run."""
    is_by_step = len(pairing.a.graph.updates) >= _FEWEST_STEPS
    points = list(_by_step(pairing, offsets) if is_by_step else _by_op(pairing))
    width = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[start : start + width] for start in range(0, len(points), width))
    return tuple(
        max(x, key=lambda each: each.distance) for x in groups
    ), "step" if is_by_step else "op"


def _measured(pairing: Pairing, pairs: list[tuple[int, int]]) -> tuple[list[float], ...]:
    """Returns each pair's norm, its gap, and the gap that its two own errors explain."""
    a, b = pairing.a, pairing.b
    norms = [max(a.norm[x], b.norm[y]) or 1.0 for x, y in pairs]
    found = gaps(a.graph.sketch[[x for x, _ in pairs]], b.graph.sketch[[y for _, y in pairs]])
    errors = (a.error[x] + b.error[y] + max(a.noise[x], b.noise[y]) for x, y in pairs)
    explained = [MARGIN * error * norm for error, norm in zip(errors, norms, strict=True)]
    return norms, np.fmin(found, 2 * np.array(norms)).tolist(), explained


def _by_step(pairing: Pairing, offsets: tuple[int, int]) -> Iterator[Point]:
    """All the parameters count as one array."""
    here, there = pairing.a.graph, pairing.b.graph
    for step, update in enumerate(here.updates, offsets[0]):
        if 0 <= step - offsets[1] < len(there.updates):
            nodes = zip(
                update.after.values(), there.updates[step - offsets[1]].after.values(), strict=False
            )
            if pairs := [(x, y) for x, y in nodes if here.size[x] == there.size[y]]:
                norm, apart, explained = (math.hypot(*each) for each in _measured(pairing, pairs))
                yield Point(step, apart / norm, min(explained / norm, 2))


def _by_op(pairing: Pairing) -> Iterator[Point]:
    """A node without a partner is set beside the other run's at the same place."""
    a, b = pairing.a, pairing.b
    waiting: dict[object, deque[int]] = defaultdict(deque)
    for node, spot in enumerate(_spots(b)):
        waiting[spot].append(node)
    pairs = []
    for node, (partner, spot) in enumerate(zip(pairing.partner, _spots(a), strict=True)):
        alike = queue.popleft() if (queue := waiting.get(spot)) else NONE
        if partner == NONE or (alike != NONE and pairing.agree(node, alike)):
            partner = alike
        if (
            partner != NONE
            and a.norm[node]
            and a.unit[node]
            and not (a.is_input[node] or a.is_constant[node])
        ):
            pairs.append((node, partner))
    for (node, _), norm, apart, explained in zip(pairs, *_measured(pairing, pairs), strict=True):
        yield Point(node, apart / norm, min(explained / norm, 2))


def _spots(side: Side) -> Iterator[object]:
    """Returns each node's op, module and size."""
    graph = side.graph
    modules = graph.by_site([each.place.module for each in graph.sites], object)
    return zip(side.op, modules.tolist(), graph.size, strict=True)


def growth(points: tuple[Point, ...], axis: str) -> str | None:
    """Says how fast rounding grew, from where it first showed to where it was largest."""
    if not (moved := [each for each in points if each.distance]):
        return None
    first, top = moved[0], max(moved, key=lambda each: each.distance)
    peak = next(each for each in moved if each.distance >= top.distance / 4)
    if peak.distance < _GROWTH * first.distance or moved[-1].distance < peak.distance / _GROWTH:
        return None
    if peak.position - first.position < _FEWEST_POSITIONS:  # a jump, which has no rate
        return None
    doubling = (peak.position - first.position) / math.log2(peak.distance / first.distance)
    return (
        f"It grew from {first.distance:.1g} at {axis} {first.position:,} to {peak.distance:.1g} at "
        f"{axis} {peak.position:,}, doubling about every {doubling:.3g} {axis}s."
    )
