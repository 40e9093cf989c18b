"""Find the draws that differ between two traces and go nowhere, so that they get no blame."""

import re
from collections import defaultdict

from pytest_gpudet._libraries.nodes import OWN_GENERATOR
from pytest_gpudet._recording.variables import RETURN
from pytest_gpudet._tracing.origins import Flow
from pytest_gpudet._tracing.pairing import OF_LINES, Pairing

_DRAWS = re.compile(r"\brandom\.|\.rvs$")
_MOST_PASSED_OVER = 16  # draws, each with one stack


def idle_draws(flow: Flow) -> set[int]:
    """Return the nodes that follow from first draws which go nowhere, as when they are printed.

    A trace does not hold the data flow within libraries, so they count only if the next difference
    is a draw too. Anything else might have come from them by a way that we cannot see.
    """
    pairs, idle = flow.pairs, set[int]()
    for _ in range(_MOST_PASSED_OVER):
        start = next((n for n in pairs.differing if n not in idle and pairs.is_array(n)), None)
        if start is None or (origin := flow.origin(start)) in idle or not _is_draw(pairs, origin):
            break
        if pairs.a.is_cut_short or pairs.unpaired():
            break
        if (reached := _reach(flow, origin)) is None:
            return idle
        idle |= reached
    return set()


def _is_draw(pairs: Pairing, node: int) -> bool:
    site = pairs.site(node)
    if site.role in OF_LINES:
        return bool(_DRAWS.search(site.place.op or ""))
    return site.generator == OWN_GENERATOR and pairs.is_source(node)


def _reach(flow: Flow, draw: int) -> set[int] | None:
    """Return the nodes that a draw affects in any iteration, or None if it goes out of sight."""
    pairs, effects = flow.pairs, defaultdict(list)
    for node in pairs.differing:
        for cause in flow.causes(node):
            effects[cause].append(node)
    place = pairs.site(draw).place
    waiting = [node for node in pairs.differing if pairs.site(node).place == place]
    reached = set(waiting)
    while waiting:
        site = pairs.site(node := waiting.pop())
        may_seed = site.place != place and site.role in OF_LINES and _is_draw(pairs, node)
        if may_seed or _goes_out_of_sight(pairs, node):
            return None
        waiting += (new := [each for each in effects[node] if each not in reached])
        reached.update(new)
    return reached


def _goes_out_of_sight(pairs: Pairing, node: int) -> bool:
    site = pairs.site(node)
    if site.role == "line" and site.names[0].startswith(RETURN) and not pairs.a.graph.readers[node]:
        return True
    return site.role == "result" or not {"hides", "seeds"}.isdisjoint(pairs.traits(node))
