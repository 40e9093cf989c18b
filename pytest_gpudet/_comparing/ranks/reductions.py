"""Explain a difference that is only a missing or doubled reduction, or a constant factor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.ranks.pieces import Match, Pieces, factor_between, is_equal
from pytest_gpudet._libraries.nodes import deepest_line
from pytest_gpudet._libraries.sketches import TOTAL


class Cause(NamedTuple):
    here: int  # `here` and `there` are where each run diverges. Either may be `NONE`.
    there: int
    why: str = ""
    is_certain: bool = False

    def swapped(self) -> "Cause":
        why = self.why and f"in the other run, {self.why.replace('the other run', 'this run')}"
        return self._replace(here=self.there, there=self.here, why=why)


class _Scaling(NamedTuple):
    node: int
    factor: float
    theirs: float | None  # the factor of the other run's op at the same line, if it has one

    @property
    def excess(self) -> float:
        return self.factor / (self.theirs or 1.0)


class _Reduction(NamedTuple):
    node: int
    ranks: int
    has_copies: bool  # every rank has sent the same array
    weight: float  # the coefficient of each rank's array, which is 1 for a sum


def of_match(run: Pieces, node: int, match: Match, user: int = NONE) -> Cause | None:
    """Explain an array that matches only when summed over the ranks, or only up to a factor.

    `user` is the op that needed the reduced array.
    """
    is_partial = match.kind == "partial"
    found = _missing(run, node, match, user) if is_partial else _misscaled(run, node, match)
    if found is None:
        return None
    scale = run.scale_of(found.here) or 0
    alike = (x for x in run.peers[found.here] if is_equal(run.scale_of(x) or 0, scale))
    return found._replace(here=next(alike))


def of_other_kind(run: Pieces, received: list[int]) -> Cause | None:
    """Find a collective that takes partial sums, but returns neither their sum nor their mean."""
    graph = run.graph
    for node in received:
        sent = _sent(run, node)
        sources = graph.ancestors(sent, lambda each: run.match(each) is not None)
        given = (run.match(x) for each in sources for x in (each, *graph.inputs(each)))
        is_reduction = len(run.distinct(sent)) > 1 and len(run.distinct(run.peers[node])) == 1
        if is_reduction and all(graph.size[each] == graph.size[node] for each in sent):
            are_terms = all(each.kind != "slices" for each in given if each)
            if are_terms and not factor_between(run.sums([node]), run.sums(sent)):
                why = "the ranks send the terms of a sum, and get neither their sum nor their mean"
                return Cause(run.peers[node][0], NONE, why, is_certain=True)
    return None


def of_one_rank(run: Pieces, nodes: list[int], ranks: int) -> Cause | None:
    """Find an op that scales an array on some ranks, but not on all."""
    scalings = dict(_factors(run, nodes))
    for node, factor in scalings.items():
        if sum(each in scalings for each in run.peers[node]) < ranks:
            return Cause(node, NONE, f"it scales by {factor:.6g}, and not on every rank", True)
    return None


def is_reduced(run: Pieces, node: int) -> bool:
    """Return True if a node, or a copy of it, is one of the terms of a reduction."""
    graph, copies = run.graph, [node]
    for each in copies:
        copies += (x for x in graph.readers[each] if graph.site_of(x).role in ("copy", "view"))
    readers = [x for each in copies for x in graph.readers[each]]
    return any(not each.has_copies for each in _reductions(run, readers))


def _sent(run: Pieces, node: int) -> list[int]:
    place = run.graph.site_of(node).place
    return [each for each in run.graph.inputs(node) if run.graph.site_of(each).place == place]


def _misscaled(run: Pieces, node: int, match: Match) -> Cause | None:
    made, factor = _linear_steps(run, node), match.factor
    times = f"so the result is {factor:.6g} times what the other run has"
    collectives = [*_reductions(run, made)]
    for each, count, has_copies, _ in reversed(collectives):
        if has_copies and is_equal(factor, count):
            why = f"a reduction is doubled: all {count} ranks already have the same array, {times}"
            return Cause(each, NONE, why, is_certain=True)
    own = _scalings(run, made, match.other)
    extra = [each for each in own if is_equal(each.factor, factor) and not each.theirs]
    if extra:
        return _of_scalings(run, extra, factor, times)
    for each, count, _, weight in reversed(collectives):
        if is_equal(factor, count) and is_equal(weight, 1):
            why = f"the reduction sums over {count} ranks where the mean is needed, {times}"
            return Cause(each, NONE, why, is_certain=True)
        if is_equal(factor, 1 / count) and not any(is_equal(x.excess, factor) for x in own):
            why = f"the reduction averages over {count} ranks where the sum is needed, {times}"
            return Cause(each, NONE, why, is_certain=is_equal(weight, factor))
    exact = [each for each in own if is_equal(each.excess, factor)]
    return _of_scalings(run, exact or own, factor, times) if own else None


def _missing(run: Pieces, node: int, match: Match, user: int) -> Cause:
    """Report a missing reduction at the first op that produced a partial sum."""
    graph, count = run.graph, len(run.peers[node])

    def is_copy(each: int) -> bool:
        return graph.site_of(each).role in ("copy", "view")

    def is_partial(each: int) -> bool:
        found = run.match(each)
        return found is not None and found.kind == "partial" and not run.side.is_constant[each]

    origin = node
    while given := [x for x in graph.inputs(origin) if is_copy(origin) or is_partial(x)]:
        origin = max(given)
    whole = "mean" if is_equal(match.factor, count) else "sum"
    why = f"a reduction is missing: each rank has only its own term, and the {whole} over the "
    why += f"{count} ranks is what the other run has"
    if not is_equal(match.factor, 1) and whole == "sum":
        why += f", times {match.factor:.6g}"
    if user != NONE and (op := graph.site_of(user).place.op):
        why += f". It is needed before {op}"
    return Cause(origin, NONE, why, is_certain=True)


def _linear_steps(run: Pieces, node: int) -> list[int]:
    """Return a node's ancestors in the same step that could have introduced a factor."""
    graph, step = run.graph, run.graph.step_of(node)

    def is_right(each: int) -> bool:
        if graph.step_of(each) < step:
            return True
        if graph.site_of(each).place.phase == "backward":  # a factor there may be undone later
            return False
        if graph.site_of(each).role in ("received", "view", "write", "copy"):
            return False
        found = run.match(each)
        return found is not None and found.kind != "partial" and is_equal(found.factor, 1)

    return sorted(graph.ancestors([node], is_right))


def _reductions(run: Pieces, nodes: list[int]) -> Iterator[_Reduction]:
    graph = run.graph
    for node in (each for each in nodes if graph.site_of(each).role == "received"):
        sent = _sent(run, node)
        count, sizes = len({graph.site_of(x).rank for x in sent}), {graph.size[x] for x in sent}
        weight = None
        if sizes == {graph.size[node]}:
            weight = factor_between(run.sums([node]), run.sums(sent))
        elif sizes == {count * graph.size[node]}:  # This is a reduce-scatter.
            total = graph.exact[run.peers[node], TOTAL].sum()
            weight = float(total / (graph.exact[sent, TOTAL].sum() or math.nan))
        if weight and count > 1:
            yield _Reduction(node, count, len(run.distinct(sent)) == 1, weight)


def _factors(run: Pieces, nodes: list[int]) -> Iterator[tuple[int, float]]:
    """Yield the ops that multiply an array by a number, except for the backward of a mean."""
    for node in nodes:
        factor, size = run.scale_of(node), run.graph.size[node]
        if factor and not is_equal(factor, 1) and not is_equal(factor, 1 / size):
            yield node, factor


def _scalings(run: Pieces, made: list[int], other: int) -> list[_Scaling]:
    """Return the user's scaling ops among `made` that the other run lacks or does differently."""

    def spot(pieces: Pieces, node: int) -> object:
        place = pieces.graph.site_of(node).place
        return pieces.side.op[node], place.stack[-1:], place.module

    theirs = _factors(run.other, [] if other == NONE else _linear_steps(run.other, other))
    by_spot, found = {spot(run.other, node): factor for node, factor in theirs}, []
    mine = [*_factors(run, made)]
    unpaired = [by_spot[each] for each in by_spot.keys() - {spot(run, node) for node, _ in mine}]
    for node, factor in mine:
        place, its = run.graph.site_of(node).place, by_spot.get(spot(run, node))
        is_alike = any(is_equal(factor, x) for x in ([its] if its else unpaired))
        if not is_alike and (its or place.stack[-1:] == (deepest_line(place),)):
            found.append(_Scaling(node, factor, its))
    return found


def _of_scalings(run: Pieces, scalings: list[_Scaling], factor: float, times: str) -> Cause:
    """Report one of the scaling ops, preferring one on the loss to one on a gradient.

    The cause is certain if all the candidates are on one line.
    """
    scalings = [each for each in scalings if run.side.is_constant[each.node]] or scalings
    lines = {deepest_line(run.graph.site_of(each.node).place) for each in scalings}
    node, own, theirs = scalings[0]
    why = f"it scales by {own:.6g}" + (f", where the other run has {theirs:.6g}" if theirs else "")
    if not theirs and is_equal(own, factor) and is_equal(factor, 1 / len(run.peers[node])):
        why = "a reduction is doubled: it divides by the number of ranks once too often"
    why += "" if theirs and not is_equal(own / theirs, factor) else f", {times}"
    return Cause(node, NONE, why, is_certain=len(lines) == 1)
