"""Tell a wrong mask from a wrong cache, by the keys to which one query attends in each run.

A query, a key and a value have the same exact values in any batch and in any slot of a cache. So
the two runs may call attention from other code, with other layouts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_gpudet._comparing.calls import Call
from pytest_gpudet._comparing.locating import inputs, rows
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.sketches import row_weights
from pytest_gpudet._values.limits import CLOSE
from pytest_gpudet._values.phrases import counted

_Input = Literal["key", "value", "mask", "scale"]


class Explanation(NamedTuple):
    sentence: str
    finding: Finding | None  # if it has a better place than the search has


class _Attention(NamedTuple):
    """One run's attention. The arrays have exact values, by sample, head and token."""

    query: Any
    key: Any
    value: Any
    scores: Any  # of a formula, up to a shift. Of a fused op, only what its mask adds to them
    output: Any
    node: int  # of the output
    is_fused: bool
    edges: dict[_Input, tuple[int, int]]  # the op that reads each input, and its position there


class _Keys(NamedTuple):
    """What one query is given. Each entry is the label of a key and that of its value."""

    seen: Counter[tuple[int, int]]
    hidden: Counter[tuple[int, int]]
    scores: Any  # of those that it sees, in the order of their labels


def explained(
    calls: Sequence[Call], again: Callable[..., Call | None], search: Search
) -> Explanation | None:
    """Returns None unless the runs first differ in attention, and its inputs say why."""
    finding, runs = search.findings[0], (search.a, search.b)
    if not search.a.is_cut or (ends := finding.shows or finding.ends) is None:
        return None
    if (ops := _suspected(search, ends)) is None:
        return None
    found = []
    for call, run, nodes in zip(calls, runs, ops, strict=True):
        rerun = again(call, wanted={nodes[0], nodes[-1]}, last=nodes[-1], inspects=True)
        if rerun is None or not rerun.plan.operands:
            return None
        found.append(_attention(run, nodes, rerun.plan))
    if not _have_one_form(*found) or (queries := _wrong_query(runs, found)) is None:
        return None
    mine, theirs = _keys(found, queries)
    if (fault := _fault(found, mine, theirs)) is None:
        return None
    clause, name = fault
    count, other = mine.seen.total(), theirs.seen.total()
    where = "in each run" if count == other else f"here, and to {other:,} in the other run"
    sentence = f"One wrong query attends to {counted(count, 'key')} {where}. {clause}"
    if name is None:
        is_known = bool(finding.shows) or found[0].node == _maker(search.a, ends[0])
    else:
        is_known = bool(finding.shows) and name == "mask"  # the search has followed it back
    return Explanation(sentence, None if is_known else _finding(search, found, name))


def _finding(search: Search, found: Sequence[_Attention], name: _Input | None) -> Finding:
    """Returns where an input was made, or the op itself if that input is not an array."""
    mine, theirs = found
    if name is None or name not in mine.edges:
        ends = mine.node, theirs.node
        return Finding(ends[:1], ends[1:], ends=ends, is_cut=True)
    return inputs.of_edges(search, mine.edges[name], theirs.edges.get(name, (theirs.node, None)))


def _suspected(search: Search, ends: tuple[int, int]) -> list[list[int]] | None:
    """Returns the ops of each run's attention, where a change shows or shortly before it.

    A query that sees only the first key gets the first token's row, which is not known to be wrong
    until it meets another.
    """
    runs = search.a, search.b
    ops = [_ops(run, _maker(run, end)) for run, end in zip(runs, ends, strict=True)]
    if all(ops):
        return ops
    ops = []
    for run, end in zip(runs, ends, strict=True):
        before = sorted(run.graph.ancestors([end]), reverse=True)[:LONGEST_STRETCH]
        ops.append(next(filter(None, (_ops(run, each) for each in before)), []))
    if not all(ops) or search.a.rows.missing[ops[0][-1]] or not search.b.rows.missing[ops[1][-1]]:
        return None
    return ops


def _maker(run: Suspects, node: int) -> int:
    """Passes over the ops that only join or copy wrong rows, to the first op that made some."""
    while run.rows.has_moved(node):
        node = next(each for each in run.graph.inputs(node) if run.rows.missing[each])
    return node


def _ops(run: Suspects, end: int) -> list[int]:
    """Returns a fused op, or a formula's ops from the product of its keys to that of its values."""
    graph = run.graph
    site = graph.site_of(end)
    if (site.place.op or "").startswith("aten._scaled_dot_product"):
        return [end] if site.place.phase != "backward" and not site.output else []
    found = [end]
    while site.place.op == "aten.bmm" and len(found) < LONGEST_STRETCH:
        data = [x for x in graph.inputs(found[0]) if not run.side.is_constant[x]]
        if not data or (len(data) > 1 and len(found) > 1):
            break
        found.insert(0, data[0])
        if graph.site_of(data[0]).place.op == "aten.bmm":
            return found if any("softmax" in str(graph.site_of(x).place.op) for x in found) else []
    return []


def _attention(run: Suspects, nodes: list[int], rerun: Plan) -> _Attention:
    operands, output = rerun.operands, rerun.values[nodes[-1]]
    graph, first, last = run.graph, nodes[0], nodes[-1]
    if first == last:
        names: tuple[_Input, ...] = ("key", "value", "mask")
        edges = {x: (last, n) for n, x in enumerate(names, 1) if n < len(graph.inputs(last))}
        query, key, value, scores = operands[last]
        return _Attention(query, key, value, scores, output, last, True, edges)
    edges = {"key": (first, 1), "value": (last, 1)}
    given = ((node, n, x) for node in nodes[1:-1] for n, x in enumerate(graph.inputs(node)))
    masks = [(node, n) for node, n, x in given if x not in nodes and graph.size[x] > 1]
    if len(masks) == 1:
        edges["mask"] = masks[0]
    (query, key), (weights, value) = operands[first], operands[last]
    with np.errstate(all="ignore"):
        scores = np.log(weights[None])
    key = key.swapaxes(1, 2)
    return _Attention(query[None], key[None], value[None], scores, output, last, False, edges)


def _fault(
    found: Sequence[_Attention], mine: _Keys, theirs: _Keys
) -> tuple[str, _Input | None] | None:
    """Returns a sentence, and the input at fault if that is certain."""
    lacking, surplus = theirs.seen - mine.seen, mine.seen - theirs.seen
    if absent := lacking - mine.hidden:
        held = Counter(key for key, _ in (mine.seen + mine.hidden).elements())
        if keys := Counter(key for key, _ in theirs.seen.elements()) - held:
            return f"It lacks {keys.total():,} of the keys that it needs, or has them wrong.", "key"
        return f"It is given other values for {absent.total():,} of them.", "value"
    has_mask = "mask" in found[0].edges or not found[0].is_fused
    hider = "A mask" if has_mask else "`is_causal`"
    if lacking and surplus:
        return f"{hider} hides keys that it needs, and lets others through.", "mask"
    if lacking:
        return f"{hider} hides {lacking.total():,} of the keys that it needs.", "mask"
    if not surplus:
        if not all(each.is_fused for each in found):
            return None
        if np.allclose(mine.scores, theirs.scores, 0, CLOSE):
            return "They are the same keys, so neither a mask nor a cache is at fault.", "scale"
        return "They are the same keys, but the masks add other numbers to their scores.", "mask"
    has_cache = found[0].key.shape[-2] > found[0].query.shape[-2]
    if has_cache and surplus - theirs.hidden:
        return "Either a mask should hide the others, or the cache should not hold them.", None
    return "No mask hides the others.", "mask"


def _have_one_form(one: _Attention, other: _Attention) -> bool:
    """A sound run may have none of the other's keys, as when it scales them and not the scores."""
    pairs = (one.key, other.key), (one.value, other.value)
    return all(np.intersect1d(*_labels(each)).size for each in pairs)


def _wrong_query(runs: Sequence[Suspects], found: Sequence[_Attention]) -> tuple[int, int] | None:
    """Finds the first query that each op is given just once, and whose outputs differ."""
    if not all(rows.is_complete(run.graph, x.node) for run, x in zip(runs, found, strict=True)):
        return None
    queries, outputs = _labels([x.query for x in found]), _labels([x.output for x in found])
    mine, theirs = (
        {own[row]: row for row in np.flatnonzero(np.bincount(own)[own] == 1).tolist()}
        for own in queries
    )
    # Otherwise the two may be right, and belong to samples that merely have a token in common.
    is_lost = runs[1].rows.is_missing(found[1].node)
    is_new = runs[0].rows.is_missing(found[0].node)
    has_new = is_new.any()
    for row, other in ((row, theirs[x]) for x, row in mine.items() if x in theirs):
        is_suspect = is_lost[other] and (is_new[row] or not has_new)
        if is_suspect and outputs[0][row] != outputs[1][other]:
            return row, other
    return None


def _keys(attentions: Sequence[_Attention], queries: tuple[int, int]) -> list[_Keys]:
    """Returns what each run's query is given, in its own sample and head."""
    keys, values, scores = [], [], []
    for (query, key, value, score, *_), row in zip(attentions, queries, strict=True):
        sample, head, token = np.unravel_index(row, query.shape[:-1])
        group = head * key.shape[1] // query.shape[1]
        keys.append(key[sample, group])
        values.append(value[sample, group])
        shape = *query.shape[:-1], key.shape[-2]
        scores.append(np.broadcast_to(score, shape)[sample, head, token])
    found = []
    for *labels, score in zip(_labels(keys), _labels(values), scores, strict=True):
        with np.errstate(all="ignore"):
            relative = score - score.max()  # softmax takes no notice of a shift
            is_seen = np.exp(relative) > 0
        pairs = np.stack(labels, 1)
        seen, hidden = (Counter(map(tuple, pairs[x].tolist())) for x in (is_seen, ~is_seen))
        order = np.lexsort((relative[is_seen], *pairs[is_seen].T))
        found.append(_Keys(seen, hidden, relative[is_seen][order]))
    return found


def _labels(arrays: Sequence[Any]) -> list[Any]:
    """Numbers the rows of some arrays, so that rows get the same number if they agree."""
    flat = [each.reshape(-1, each.shape[-1]) for each in arrays]
    with np.errstate(all="ignore"):  # a slot that nothing has written may hold anything
        marks = np.concatenate([each @ row_weights(each.shape[1]) for each in flat])
        order = np.argsort(marks)
        is_new = ~np.isclose(marks[order][1:], marks[order][:-1], rtol=CLOSE / 100, atol=0)
    labels = np.empty(len(marks), int)
    labels[order] = np.concatenate([[0], np.cumsum(is_new)])
    return np.split(labels, np.cumsum([len(each) for each in flat])[:-1])
