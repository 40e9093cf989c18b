"""Tell a wrong mask from a wrong cache, by the keys to which one query attends in each run.

A query, a key and a value have the same exact values in any batch and in any slot of a cache. So
the two runs may call attention from other code, with other layouts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_gpudet._comparing.calls import Call
from pytest_gpudet._comparing.judging.index import NONE
from pytest_gpudet._comparing.locating import inputs, rows
from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import LONGEST_STRETCH, Suspects
from pytest_gpudet._values.limits import CLOSE
from pytest_gpudet._values.phrases import counted

_Input = Literal["key", "value", "mask"]


class Explanation(NamedTuple):
    sentence: str
    finding: Finding | None  # where the input that is at fault was made, if just one can be


class _Attention(NamedTuple):
    """One run's attention. The arrays have exact values, by sample, head and token."""

    query: Any
    key: Any
    value: Any
    scores: Any  # of a formula, up to a shift. Of a fused op, only what its mask adds to them
    is_fused: bool
    edges: dict[_Input, tuple[int, int]]  # the op that reads each input, and that input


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
    if not search.a.is_cut or finding.shows or finding.ends is None:
        return None
    ends = _maker(search.a, finding.ends[0]), _maker(search.b, finding.ends[1])
    ops = list(map(_ops, runs, ends))
    if not all(ops):
        return None
    found = []
    for call, run, nodes in zip(calls, runs, ops, strict=True):
        rerun = again(call, wanted={nodes[0], nodes[-1]}, last=nodes[-1], inspects=True)
        if rerun is None or not rerun.plan.operands:
            return None
        found.append(_attention(run, nodes, rerun.plan.operands))
    if not _have_one_form(*found) or (queries := _wrong_query(search, ends, found)) is None:
        return None
    mine, theirs = _keys(found, queries)
    if (fault := _fault(found, mine, theirs)) is None:
        return None
    clause, name = fault
    count, other = mine.seen.total(), theirs.seen.total()
    where = "in each run" if count == other else f"here, and to {other:,} in the other run"
    sentence = f"One wrong query attends to {counted(count, 'key')} {where}. {clause}"
    if name is None or name not in found[0].edges:
        return Explanation(sentence, None)
    edges = (each.edges.get(name, (end, NONE)) for each, end in zip(found, ends, strict=True))
    return Explanation(sentence, inputs.of_edges(search, *edges))


def _maker(run: Suspects, node: int) -> int:
    """Passes over the ops that only join or copy wrong rows, to the first op that made some."""
    while run.rows.has_moved(node):
        node = next(each for each in run.graph.inputs(node) if run.rows.missing[each])
    return node


def _ops(run: Suspects, end: int) -> list[int]:
    """Returns a fused op, or a formula's ops from the product of its keys to that of its values."""
    graph = run.graph
    site = graph.site_of(end)
    if site.names[:3] == ("query", "key", "value") and not site.output:
        return [end]
    found = [end]
    while site.place.op == "aten.bmm" and len(found) < LONGEST_STRETCH:
        data = [x for x in graph.inputs(found[0]) if not run.side.is_constant[x]]
        if not data or (len(data) > 1 and len(found) > 1):
            break
        found.insert(0, data[0])
        if graph.site_of(data[0]).place.op == "aten.bmm":
            return found if any("softmax" in str(graph.site_of(x).place.op) for x in found) else []
    return []


def _attention(run: Suspects, nodes: list[int], operands: dict[int, list[Any]]) -> _Attention:
    graph, first, last = run.graph, nodes[0], nodes[-1]
    if first == last:
        names: tuple[_Input, ...] = ("key", "value", "mask")
        edges = {x: (last, y) for x, y in zip(names, graph.inputs(last)[1:], strict=False)}
        query, key, value, scores = operands[last]
        return _Attention(query, key, value, scores, True, edges)
    edges = {"key": (first, graph.inputs(first)[1]), "value": (last, graph.inputs(last)[1])}
    given = ((node, x) for node in nodes[1:-1] for x in graph.inputs(node) if x not in nodes)
    if len(masks := [each for each in given if graph.size[each[1]] > 1]) == 1:
        edges["mask"] = masks[0]
    (query, key), (weights, value) = operands[first], operands[last]
    with np.errstate(all="ignore"):
        scores = np.log(weights[None])
    return _Attention(query[None], key.swapaxes(1, 2)[None], value[None], scores, False, edges)


def _fault(
    found: Sequence[_Attention], mine: _Keys, theirs: _Keys
) -> tuple[str, _Input | None] | None:
    """Returns a sentence, and the input at fault if that is certain."""
    lacking, surplus = theirs.seen - mine.seen, mine.seen - theirs.seen
    if absent := lacking - mine.hidden:
        held = Counter(key for key, _ in (mine.seen + mine.hidden).elements())
        if keys := Counter(key for key, _ in theirs.seen.elements()) - held:
            return f"It is not given {keys.total():,} of the keys that it needs.", "key"
        return f"It is given other values for {absent.total():,} of them.", "value"
    if lacking:
        return f"A mask hides {lacking.total():,} of the keys that it needs.", "mask"
    if not surplus:
        if not all(x.is_fused for x in found) or np.allclose(mine.scores, theirs.scores, 0, CLOSE):
            return None
        return "They are the same keys, but the masks add other numbers to their scores.", "mask"
    has_cache = found[0].key.shape[-2] > found[0].query.shape[-2]
    if has_cache and surplus - theirs.hidden:
        return "Either a mask should hide the others, or the cache should not hold them.", None
    return "No mask hides the others.", "mask"


def _have_one_form(one: _Attention, other: _Attention) -> bool:
    """A sound run may have none of the other's keys, as when it scales them and not the scores."""
    pairs = (one.key, other.key), (one.value, other.value)
    return all(np.intersect1d(*_labels(each)).size for each in pairs)


def _wrong_query(
    search: Search, ends: tuple[int, int], attentions: Sequence[_Attention]
) -> tuple[int, int] | None:
    """Finds the first query that each op is given just once, and whose outputs differ."""
    runs, wrong = (search.a, search.b), []
    if not all(rows.is_complete(run.graph, end) for run, end in zip(runs, ends, strict=True)):
        return None
    labels = _labels([each.query for each in attentions])
    for run, end, own in zip(runs, ends, labels, strict=True):
        is_wrong = run.rows.is_missing(end) & (np.bincount(own)[own] == 1)
        wrong.append({own[row]: row for row in np.flatnonzero(is_wrong).tolist()})
    return next(((row, wrong[1][x]) for x, row in wrong[0].items() if x in wrong[1]), None)


def _keys(attentions: Sequence[_Attention], queries: tuple[int, int]) -> list[_Keys]:
    """Returns what each run's query is given, in its own sample and head."""
    keys, values, scores = [], [], []
    for (query, key, value, score, *_), row in zip(attentions, queries, strict=True):
        sample, head, token = np.unravel_index(row, query.shape[:-1])
        group = head * key.shape[1] // query.shape[1]
        keys.append(key[sample, group])
        values.append(value[sample, group])
        scores.append(
            np.broadcast_to(score, (*query.shape[:-1], key.shape[-2]))[sample, head, token]
        )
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
    weights = np.random.default_rng(0).normal(size=max(each.shape[1] for each in flat))
    with np.errstate(all="ignore"):  # a slot that nothing has written may hold anything
        marks = np.concatenate([each @ weights[: each.shape[1]] for each in flat])
        order = np.argsort(marks)
        is_new = ~np.isclose(marks[order][1:], marks[order][:-1], rtol=CLOSE / 100, atol=0)
    labels = np.empty(len(marks), int)
    labels[order] = np.concatenate([[0], np.cumsum(is_new)])
    return np.split(labels, np.cumsum([len(each) for each in flat])[:-1])
