"""Find a loss that gives a gradient to other data than the other run's does.

Rows that only one run has are usually padding. But the gradient of padding is zero, so a row of a
gradient that only one run has is a fault, and it lies in the loss or in the loop around it.
"""

from typing import NamedTuple

import numpy as np

from pytest_gpudet._comparing.locating.findings import Finding
from pytest_gpudet._comparing.locating.flow import FORWARD
from pytest_gpudet._comparing.locating.frontier import Search
from pytest_gpudet._comparing.locating.suspects import Suspects

_LACKING = (
    "the other run has gradients for data that adds nothing to this run's results. Check for a "
    "piece that is skipped or masked, or whose gradient is zeroed or overwritten"
)
_SURPLUS = (
    "this run has gradients for data that has none in the other run. Check the mask and the "
    "labels of its loss"
)
_PARTLY = (
    "the loss gives the right gradient to only a part of the data. Check each piece's mask, labels "
    "and weight"
)


class _Entry(NamedTuple):
    """The op by which one run's gradients enter its model, in each of its backward passes."""

    before: set[int]  # those ops, and all that they come from
    start: int  # the first gradient of a pass, which is made at the line that calls `backward`
    loss: int  # the op of that pass that shares the gradient out among the rows
    passes: int  # including those that are thrown away
    has_own_rows: bool


def of_loss(search: Search) -> Finding | None:
    """Returns the loss or its loop, unless the search has found a change that comes before it."""
    a, b, ends = search.a, search.b, search.findings[0].shows or search.findings[0].ends
    if not a.is_cut or ends is None:
        return None
    if (mine := _entry(a)) is None or (theirs := _entry(b)) is None:
        return None
    if not (mine.has_own_rows or theirs.has_own_rows):
        return None
    # A fault in the model may spare some of the data too. Padding or a skipped piece is in one run.
    if _has_own_activations(a, mine) and _has_own_activations(b, theirs):
        return None
    node, other = ends
    is_right = a.is_matched[node] and not a.rows.missing[node]
    is_before = node in mine.before and other in theirs.before
    if is_before and not is_right:
        return None
    reason = _LACKING if not mine.has_own_rows else _PARTLY if theirs.has_own_rows else _SURPLUS
    is_in_loop = mine.passes > 1 and not mine.has_own_rows
    return Finding((mine.start if is_in_loop else mine.loss,), (), is_cut=True, reason=reason)


def _has_own_activations(run: Suspects, entry: _Entry) -> bool:
    unshared = (x for x in entry.before if run.rows.missing[x] and run.level(x)[1] == FORWARD)
    return any(run.weights(each) for each in unshared)


def _entry(run: Suspects) -> _Entry | None:
    """Returns None unless the runs share some rows there, in the first optimizer step."""
    graph, step = run.graph, run.graph.step_of(run.first)
    is_backward = np.array([each == (step, "backward") for each in run.stage])
    # A pass starts from a 1 that `backward` makes, and its number marks all that follows from it.
    is_new_number = ~is_backward & (graph.input_counts == 0) & (graph.sizes == 1)
    starts = np.flatnonzero(is_new_number[:-1] & is_backward[1:])
    marks = np.zeros(len(graph), int)
    marks[starts] = starts
    start_of = graph.spread(marks)
    gradients = [x for x in run.side.live if is_backward[x] and start_of[x]]
    first = next((x for x in gradients if not run.side.is_constant[x] and run.weights(x)), None)
    if first is None:
        return None
    weights = run.weights(first)
    alike = (x for x in run.spots[run.spot(first)] if run.weights(x) == weights)
    nodes = [each for each in alike if is_backward[each] and start_of[each]]
    if not any(run.rows.shared[each] for each in nodes):
        return None
    wrong = [each for each in nodes if run.rows.missing[each]]
    start = int(start_of[(wrong or nodes)[0]])
    loss = next((x for x in gradients if start_of[x] == start and graph.size[x] > 1), start)
    return _Entry(graph.ancestors(nodes), start, loss, len(starts), bool(wrong))
