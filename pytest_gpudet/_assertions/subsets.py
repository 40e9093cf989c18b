"""Compare the traces of two calls on different batches, whose arrays have different shapes.

All the rows of the first batch are in the second. So wherever the code treats rows apart, each
number of the first call is among those of the second, however it has laid them out.

That holds too if it only moves numbers to another row. Such a leak is found by their positions.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._libraries.sketches import Summary
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.contents import digest
from pytest_gpudet._recording.digests import DigestRecording, Trace, summary
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.pairing import OF_LINES, OPS, Pairing
from pytest_gpudet._tracing.watch import watch
from pytest_gpudet._values import active
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.walk import is_array

_MOST_BYTES = 512 * 2**20  # for one trace
_Batch = tuple[int, ...]


class _Numbers(NamedTuple):
    """An array's numbers, which a trace keeps by its digest."""

    dtype: str
    distinct: Any  # their bit patterns, sorted
    bits: Any  # in the array's shape, with a last axis for their width


class _Change(NamedTuple):
    """A variable that differs between two batches of one size."""

    name: str
    one: Any  # its numbers, if it is an array
    other: Any
    values: object  # its digests. One is with a further row, since two rows have too few orders
    is_mixed: bool | None  # it differs in a row that both have. None if its rows are not known


class _NumbersRecording(DigestRecording):
    _bytes = 0

    def measure(self, array: Any) -> Summary | None:
        if not is_array(array):
            return summary("float", (), digest(array))
        try:
            [(_, raw, *_)] = flatten("", array, registry.loaded())
            if raw.spread:
                return None
            key = digest((raw.dtype, raw.shape, raw.digest()))
            if key not in self.kept and self._bytes < _MOST_BYTES:
                width = min(len(raw.data) // int(np.prod(raw.shape)), 8)
                bits = np.frombuffer(raw.data, f"u{width}").reshape(*raw.shape, -1).copy()
                self.kept[key] = new = _Numbers(raw.dtype, np.unique(bits), bits)
                self._bytes += new.distinct.nbytes + bits.nbytes
        except Exception:
            return None
        return summary(raw.dtype, raw.shape, key) if key in self.kept else None


class _Subsets(Divergence):
    def __init__(self, a: Trace, b: Trace, size: int, state: Container[int]) -> None:
        super().__init__(a, b)
        self._size, self._state, self._pooled = size, state, _pooled(b)

    def same(self, mine: int, theirs: int) -> bool:
        """Plain numbers are left out, as the size of the batch is often one. So are positions."""
        one, other = _numbers(self.a, mine), self._pooled.get(theirs)
        if one is None or other is None or mine in self._state:
            return True
        is_integer = one.dtype.startswith("int") and one.bits.ndim > 1
        may_be_positions = is_integer and max(one.distinct[-1], other.distinct[-1]) < self._size
        return may_be_positions or _is_among(one, other)

    def same_call(self, node: int) -> bool:
        return len(self.a.graph.inputs(node)) == len(self.b.graph.inputs(self.in_b[node]))


def _numbers(trace: Trace, node: int) -> _Numbers | None:
    return trace.kept.get(trace.graph.digest[node])


def _is_among(one: _Numbers, other: _Numbers) -> bool:
    places = other.distinct.searchsorted(one.distinct)
    return np.array_equal(other.distinct.take(places, mode="clip"), one.distinct)


def where_they_part(
    call: Callable[[_Batch], Callable[[], object]], part: _Batch, whole: _Batch
) -> Place | None:
    """`call(batch)` makes the arguments, and gives what calls the function with them."""
    a, b, again = (_traced(call(batch)) for batch in (part, whole, part))
    state = Pairing(a, again).differing  # such as a running mean
    kept = [n for n, (x, y) in enumerate(zip(part, whole, strict=False)) if x == y]
    if len(part) == len(whole) and not set(part) >= set(whole):
        with suppress(Exception):  # the function may refuse a larger batch
            pairs, larger = Pairing(a, b), Pairing(a, _traced(call((*whole, whole[0]))))
            changes = {} if pairs.unpaired() else _changes(pairs, larger, state, kept, len(whole))
            if place := _where_moved(pairs, changes):
                return place
    return next((each.place for each in _Subsets(a, b, len(whole), state).suspects()), None)


def _traced(call: Callable[[], object]) -> Trace:
    run = Run(0)
    run.imports_anew = True  # the caller may be a module's own code
    with active.As(run), ExitStack() as stack:
        watch(stack, run, OpTask(run.is_paused), recording := _NumbersRecording())
        call()
    return recording.trace()


def _where_moved(pairs: Pairing, steps: dict[int, list[_Change]]) -> Place | None:
    """Return the line that moves numbers into rows that both batches have, if there is no doubt."""
    place, is_used = None, False
    known: dict[object, _Change] = {}  # by their values
    moved: set[str] = set()  # names, since `x = x + 1` shows only the new x
    ops: dict[object, Place] = {}
    for node, changes in sorted(steps.items()):
        step = pairs.site(node)
        if step.role in OPS:  # views are no ops, so only a line shows all that was done
            ops = {x.values: step.place for x in changes} | ops
            continue
        new = [*{x.values: x for x in changes if x.values not in known}.values()]
        mixed = [x for x in new if x.is_mixed is not False]
        if place is not None:
            uses = any(x.name in moved or (x.is_mixed and x.values in known) for x in changes)
            if new and uses != bool(mixed):
                return None  # this line has put them back, or mixes rows by itself
            is_used |= uses
        elif mixed:
            [first, *more] = mixed
            if more or not first.is_mixed or not _is_among(first.one, first.other):
                return None  # a statistic, a row in a loop, or a layout that we cannot read
            apart = (x.other for x in (*known.values(), *changes) if x.is_mixed is False)
            only_moves = any(np.array_equal(x.distinct, first.other.distinct) for x in apart)
            if "computes" not in step.names or not (
                only_moves or any(not x.is_mixed for x in changes)
            ):
                return None  # it may have been given them so
            place, is_used = ops.get(first.values, step.place), first.name.startswith("return")
            if not only_moves or place.where != step.place.where:
                place = step.place._replace(op=None)
        known |= {x.values: x for x in new}
        moved = moved - {x.name for x in changes} | {x.name for x in changes if x.is_mixed}
    return place if is_used else None


def _changes(
    pairs: Pairing, larger: Pairing, state: Container[int], kept: list[int], size: int
) -> dict[int, list[_Change]]:
    """Return what differs in each op and statement.

    The batch's axis is the one that a further row makes longer.
    """
    found = defaultdict(list)
    for node in filter(pairs.is_value, pairs.differing):
        site = pairs.site(node)
        if node in state or site.role not in (*OPS, *OF_LINES):
            continue
        sides = [(x.b, x.in_b[node]) for x in (pairs, larger) if node in x.in_b]
        sides.insert(0, (pairs.a, node))
        one, other, *third = (_numbers(*each) for each in sides)
        is_mixed = (
            _differs_in(kept, size, one, other, *third) if one and other and any(third) else None
        )
        digests = tuple(trace.graph.digest[own] for trace, own in sides)
        name, step = ("", node) if site.role in OPS else (site.names[0], pairs.a.statement[node])
        found[step].append(_Change(name, one, other, digests, is_mixed))
    return found


def _differs_in(rows: list[int], size: int, one: Any, other: Any, larger: Any) -> bool | None:
    shape = one.bits.shape
    for axis in range(len(shape) - 1) if other.bits.shape == shape else ():
        grown = (*shape[:axis], size + 1, *shape[axis + 1 :])
        if shape[axis] == size and larger.bits.shape == grown:
            return not np.array_equal(one.bits.take(rows, axis), other.bits.take(rows, axis))
    return None


def _pooled(trace: Trace) -> dict[int, _Numbers]:
    """Give each node the numbers of all iterations of its line, since a loop meets a row in any."""
    own = {n: x for n in range(len(trace.graph)) if (x := _numbers(trace, n))}
    turns: defaultdict[object, list[int]] = defaultdict(list)
    for node, numbers in own.items():
        site = trace.graph.site_of(node)
        names = re.sub(r"\[\d+\]", "", str(site.names))
        turns[site.place, site.role, site.output, names, numbers.dtype].append(node)
    for nodes in turns.values():
        if len(arrays := {trace.graph.digest[n]: own[n].distinct for n in nodes}) > 1:
            distinct = np.unique(np.hstack([*arrays.values()]))
            own |= {n: own[n]._replace(distinct=distinct) for n in nodes}
    return own
