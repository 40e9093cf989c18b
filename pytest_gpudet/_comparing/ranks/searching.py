"""Find where two runs diverge when they shard their arrays among ranks in different ways.

The search walks back from the results, through the arrays that have no match in the other run. The
earliest of those is the cause, unless one of its inputs lacks a reduction or has a wrong factor.
"""

from collections.abc import Sequence

import numpy as np

from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.judging.noise import Side
from pytest_gpudet._comparing.judging.pairing import changed_arguments
from pytest_gpudet._comparing.ranks import reductions
from pytest_gpudet._comparing.ranks.cones import Cone
from pytest_gpudet._comparing.ranks.pieces import Match, Pieces, factor_between, is_equal
from pytest_gpudet._comparing.ranks.reductions import Cause
from pytest_gpudet._comparing.results.pairs import is_made_after
from pytest_gpudet._libraries.nodes import UNAWAITED

_SOON = 6  # An op is taken to prepare a collective's input if that follows within so many nodes.
_UNMATCHED = "what the ranks compute does not make up any array of the other run"
_TOO_EARLY = "it is applied to each rank's partial sum, before the reduction"


def cause(a: Side, b: Side, results: Sequence[tuple[int, int]]) -> Cause | None:
    """Return the cause, or None if the ranks play no part in it or it cannot be found."""
    if not (a.graph.is_exact and results) or not (_spread(a) or _spread(b)):
        return None
    if _spread(b) > _spread(a):
        found = cause(b, a, [each[::-1] for each in results])
        return found and found.swapped()
    if found := _unawaited(a, [x for x, _ in results]):
        return found
    mine, theirs = Pieces(a), Pieces(b)
    mine.other, theirs.other = theirs, mine
    copies = [(mine.distinct(mine.peers[x]), theirs.distinct(theirs.peers[y])) for x, y in results]
    if not _spread(a)[0] and all(len(x) == len(y) == 1 for x, y in copies):
        return None  # The ranks do not communicate, and all compute the same results.
    here, there = Cone(mine, [x for x, _ in results]), Cone(theirs, [y for _, y in results])
    early = [x for x in sorted(results) if not is_made_after(a.graph, x[0], here.first_wrong)]
    for node, other in early:
        if match := _of_result(mine, node, other):
            return reductions.of_match(mine, node, match)
    if not here.starts or here.has_noise:
        return None
    if found := reductions.of_other_kind(mine, here.received(here.starts[0])):
        return found
    if early and a.graph.site_of(here.starts[0]).place.phase == "optimizer":
        why = "each piece of the gradient matches, but one is left out of it or is counted twice"
        return Cause(early[0][0], NONE, why)
    return _at_start(here, there)


def _unawaited(side: Side, results: Sequence[int]) -> Cause | None:
    """Find an op that has read the output of a collective before that had finished."""
    graph = side.graph
    if all(each.names != UNAWAITED for each in graph.sites):
        return None
    live = graph.ancestors(results)
    for node in sorted(x for x in live if graph.site_of(x).names == UNAWAITED):
        why = f"it reads the output of {graph.site_of(node).place.op} before waiting for that"
        return Cause(min(live.intersection(graph.readers[node]), default=node), NONE, why, True)
    return None


def _spread(side: Side) -> tuple[int, ...]:
    """Return a key that sorts runs by how distributed they are. It is empty for one process."""
    ranks = {site.rank for site in side.graph.sites} - {None}
    return (any(x.role == "received" for x in side.graph.sites), len(ranks)) if ranks else ()


def _of_result(run: Pieces, node: int, other: int) -> Match | None:
    """Return a match if a result is correct except for a reduction or a factor."""
    nodes, theirs = run.distinct(run.peers[node]), run.other.sums([other])
    if len({run.graph.size[x] for x in nodes}) > 1:
        return None
    if run.graph.size[node] > 1 and (factor := factor_between(run.sums([node]), theirs)):
        return Match("copy", factor, other)
    factor = factor_between(run.sums(nodes), theirs) or 0.0
    count = len(run.peers[node])
    if run.graph.size[node] == 1 and not any(is_equal(factor, x) for x in (1, count, 1 / count)):
        return None  # any two numbers differ by some factor
    return Match("partial" if len(nodes) > 1 else "copy", factor, other) if factor else None


def _at_start(here: Cone, there: Cone) -> Cause | None:
    graph, run, first = here.graph, here.run, here.graph.site_of(here.starts[0]).place
    on_its_line = (x for x in here.starts if graph.site_of(x).place.stack == first.stack)
    node = min(
        on_its_line, key=lambda each: len(run.peers[each])
    )  # Prefer an op that few ranks run.
    others = [x for x in there.starts if there.graph.step_of(x) == graph.step_of(node)]
    other = next((x for x in others if there.side.op[x] == here.side.op[node]), [*others, NONE][0])
    given = [(x, match) for x in here.given(node) if (match := here.matches[x])]
    given = [each for each in given if not here.side.is_constant[each[0]]]
    found = _of_inputs(here, node, given)
    is_same_op = other != NONE and here.side.op[node] == there.side.op[other]
    if found and is_same_op and _has_other_mode(here, node, there, other):
        found = found._replace(is_certain=False)  # the op may not use that input at all
    if found or (other != NONE and (found := _of_formula(here, node, there, other))):
        return found
    is_whole = all(x.kind == "copy" and is_equal(x.factor, 1) for _, x in given)
    is_whole &= not here.received(node) and here.side.keys[node] not in there.side.first
    is_alike = _spread(here.side) == _spread(there.side) and _spread(here.side)[0]
    if is_whole and is_alike and len(here.sizes(node)) > 1:
        return _of_constant(here, node, is_alike=True)
    if is_whole and (is_alike or other == NONE or here.sizes(node) == there.sizes(other)):
        return None  # Sharding plays no part here, so the ordinary search applies.
    if here.side.is_input[node]:
        why = "its numbers are not those of the other run, in any order"
        return Cause(_wrong_peer(here, node, other), NONE, why)
    changing = next((x for x in run.peers[node] if not is_equal(run.scale_of(x) or 0, 1)), node)
    if other != NONE and here.ops(node)[1:3] == there.ops(other)[:2]:
        return Cause(changing, NONE, is_certain=_is_alone(here, node, there))
    if other != NONE and here.ops(node)[:2] == there.ops(other)[1:3]:
        return Cause(NONE, other, is_certain=_is_alone(there, other, here))
    if not is_same_op:
        return _of_detach(here, node, there) or Cause(changing, NONE, _UNMATCHED)
    for peer in run.peers[node]:
        if changes := changed_arguments(here.side, peer, there.side, other):
            (name, mine), (_, theirs) = changes[0]
            return Cause(peer, other, f"its argument {name} is {mine!r}, and was {theirs!r}", True)
    return _of_same_op(here, _wrong_peer(here, node, other), there, other)


def _is_alone(here: Cone, node: int, there: Cone) -> bool:
    """Tell whether a forward op is one that the other run does not have in that module."""
    place = here.graph.site_of(node).place
    theirs = {(each.place.op, each.place.module, each.place.phase) for each in there.graph.sites}
    return place.phase != "backward" and (place.op, place.module, place.phase) not in theirs


def _has_other_mode(here: Cone, node: int, there: Cone, other: int) -> bool:
    """Tell whether two calls of an op are given other whole numbers, such as a loss's reduction."""
    arguments = here.graph.detail_of(node).arguments, there.graph.detail_of(other).arguments
    return any(x != y and type(x[1]) is int for x, y in zip(*arguments, strict=False))


def _of_constant(here: Cone, node: int, *, is_alike: bool) -> Cause | None:
    """Find a constant input, such as a mask, positions or a count, that has no match.

    If the runs are sharded differently, the first ops that build the constant are expected to
    differ, so the last one is reported.
    """
    graph, side, peers = here.graph, here.side, here.run.peers[node]
    given = [x for peer in peers for x in graph.inputs(peer) if side.is_constant[x]]
    if found := reductions.of_one_rank(here.run, sorted(graph.ancestors(given)), len(peers)):
        return found
    made = sorted(graph.ancestors(given, lambda each: here.matches[each]))
    ops = [x for x in made if not (here.matches[x] or here.is_move(x) or side.is_input[x])]
    if not ops:
        return None
    why = f"it gives {graph.site_of(node).place.op} another mask, position or count"
    return Cause(ops[0] if is_alike else here.run.peers[ops[-1]][0], NONE, why)


def _of_detach(here: Cone, node: int, there: Cone) -> Cause | None:
    """If the backward passes differ, find a line where only this run detaches a tensor."""
    graph, theirs = here.graph, {x.place.where for x in there.graph.sites if x.role == "detach"}
    for each in reversed(range(node)) if graph.site_of(node).place.phase == "backward" else ():
        site = graph.site_of(each)
        if site.role == "detach" and site.place.where not in theirs:
            readers = graph.readers[graph.inputs(each)[0]]
            if any(graph.site_of(x).place.phase == "backward" for x in readers):
                return Cause(here.run.peers[each][0], NONE)
    return None


def _of_inputs(here: Cone, node: int, given: Sequence[tuple[int, Match]]) -> Cause | None:
    """Find an input that is correct except for a reduction or a factor that the op needs."""
    run, graph = here.run, here.graph
    for each, match in given:
        if match.other != NONE and reductions.is_reduced(run.other, match.other):
            match = match if reductions.is_reduced(run, each) else match._replace(kind="partial")
        if match.kind == "partial" and len(run.peers[node]) >= len(run.peers[each]) > 1:
            if any(graph.site_of(x).role == "received" for x in here.formula(node)[:_SOON]):
                return Cause(node, NONE, _TOO_EARLY)
            return reductions.of_match(run, each, match, user=node)
    factors = [(each, match) for each, match in given if not is_equal(match.factor, 1)]
    # A backward op is linear, so a factor that all its gradients share passes through it.
    if graph.site_of(node).place.phase == "backward":
        gradients = [x for x in given if graph.site_of(x[0]).place.phase == "backward"]
        if len(gradients) < 2 or is_equal(gradients[0][1].factor, gradients[-1][1].factor):
            return None
        (_, usual), *_, (last, match) = sorted(gradients)
        factors = [(last, match._replace(factor=match.factor / usual.factor))]
    return next(filter(None, (reductions.of_match(run, *each) for each in factors)), None)


def _of_formula(here: Cone, node: int, there: Cone, other: int) -> Cause | None:
    """Test whether reducing or rescaling one term of a sum would give the other run's array.

    The other run may have no node for that term, as when a bias is fused into a matrix product.
    """
    run, size = here.run, here.graph.size[node]
    mine = [each for each in here.formula(node) if here.graph.size[each] == size > 1]
    theirs = [each for each in there.formula(other) if there.graph.size[each] == size]
    for position, end in enumerate(mine):
        for lacking in (there.run.sums([each]) - run.sums([end]) for each in theirs):
            for term in reversed(mine[: position + 1]):
                own, peers = run.sums([term]), run.distinct(run.peers[term])
                if is_equal(factor_between(run.sums(peers) - own, lacking) or 0, 1):
                    return reductions.of_match(run, term, Match("partial", 1.0, NONE), user=end)
                is_received = here.graph.site_of(term).role == "received"
                if is_received and (more := factor_between(lacking, own)):
                    return reductions.of_match(run, term, Match("copy", 1 / (1 + more), NONE))
    return None


def _of_same_op(here: Cone, node: int, there: Cone, other: int) -> Cause:
    """Explain why one op gave different outputs from the same arguments and matching data."""
    graph, peers = here.graph, here.run.peers[node]
    if len(here.sizes(node)) == 1 < len(peers) and graph.size[node] < sum(there.sizes(other)):
        return Cause(node, other, "every rank computes the same part of this array")
    if found := _of_constant(here, node, is_alike=False):
        return found
    return Cause(node, other, _UNMATCHED)


def _wrong_peer(here: Cone, node: int, other: int) -> int:
    """Return the node of the first rank whose array shares no row with the other run's."""
    theirs = [] if other == NONE else here.run.other.graph.rows_of(other)
    peers = (x for x in here.run.peers[node] if not np.isin(here.graph.rows_of(x), theirs).any())
    return next(peers, node)
