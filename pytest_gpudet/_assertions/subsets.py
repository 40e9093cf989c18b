"""Compare the traces of two calls on different batches, whose arrays have different shapes.

All the rows of the first batch are in the second. So wherever the code treats rows apart, each
number of the first call is among those of the second, however it has laid them out.

That holds too if it only moves numbers to another row. Such a leak is found by their positions.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._tracing.alignment import keys
from pytest_gpudet._tracing.builder import TraceBuilder
from pytest_gpudet._tracing.divergence import Divergence
from pytest_gpudet._tracing.trace import UNREAD, Reading, Step, Summary, Trace
from pytest_gpudet._tracing.watch import watch
from pytest_gpudet._values import active
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.walk import is_array

_MOST_BYTES = 512 * 2**20  # for one trace
_Batch = tuple[int, ...]


class _Numbers(Summary):
    """A summary that holds its array's numbers too. They play no part in its equality."""

    distinct: Any  # their bit patterns, sorted
    bits: Any  # in the array's shape, with a last axis for their width

    @classmethod
    def of(cls, summary: Summary, distinct: Any, bits: Any) -> "_Numbers":
        new = cls(*summary)
        new.distinct, new.bits = distinct, bits
        return new


class _Change(NamedTuple):
    """A variable that differs between two batches of one size."""

    name: str
    one: Any
    other: Any
    larger: Any  # with a further row, since two rows have too few orders to tell arrays apart
    is_mixed: bool | None  # it differs in a row that both have. None if its rows are not known

    @property
    def values(self) -> object:
        measures = self.one, self.other, self.larger
        return tuple(id(x) if isinstance(x, _Numbers) else x for x in measures)


class _NumbersBuilder(TraceBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[object, _Numbers] = {}
        self._bytes = 0

    def measure(self, array: Any) -> Summary:
        if not is_array(array):
            return Summary("float", (), repr(array)) if type(array) is float else UNREAD
        try:
            [(_, raw, *_)] = flatten("", array, registry.loaded())
            if raw.spread:
                return UNREAD
            key = Summary(raw.dtype, raw.shape, raw.digest())
            if key not in self._known and self._bytes < _MOST_BYTES:
                width = min(len(raw.data) // int(np.prod(raw.shape)), 8)
                bits = np.frombuffer(raw.data, f"u{width}").reshape(*raw.shape, -1).copy()
                self._known[key] = new = _Numbers.of(key, np.unique(bits), bits)
                self._bytes += new.distinct.nbytes + bits.nbytes
            return self._known[key]
        except Exception:
            return UNREAD


class _Subsets(Divergence):
    def __init__(self, a: Trace, b: Trace, size: int) -> None:
        super().__init__(a, b)
        self._size = size

    def same(self, one: object, other: object) -> bool:
        """Plain numbers are left out, as the size of the batch is often one. So are positions."""
        if not (isinstance(one, _Numbers) and isinstance(other, _Numbers)):
            return True
        is_integer = one.dtype.startswith("int") and one.bits.ndim > 1
        may_be_positions = is_integer and max(one.distinct[-1], other.distinct[-1]) < self._size
        return may_be_positions or _is_among(one, other)


def _is_among(one: _Numbers, other: _Numbers) -> bool:
    places = other.distinct.searchsorted(one.distinct)
    return np.array_equal(other.distinct.take(places, mode="clip"), one.distinct)


def where_they_part(
    call: Callable[[_Batch], Callable[[], object]], part: _Batch, whole: _Batch
) -> Place | None:
    """`call(batch)` makes the arguments, and gives what calls the function with them."""
    a, b, again = (_traced(call(batch)) for batch in (part, whole, part))
    a = _without_state(a, again)
    kept = [n for n, (x, y) in enumerate(zip(part, whole, strict=False)) if x == y]
    if len(part) == len(whole) and not set(part) >= set(whole):
        with suppress(Exception):  # the function may refuse a larger batch
            if place := _where_moved(a, b, _traced(call((*whole, whole[0]))), kept, len(whole)):
                return place
    return next((each.place for each in _Subsets(a, _pooled(b), len(whole)).suspects()), None)


def _traced(call: Callable[[], object]) -> Trace:
    run = Run(0)
    run.imports_anew = True  # the caller may be a module's own code
    with active.As(run), ExitStack() as stack:
        observed = watch(stack, run, OpTask(run.is_paused), _NumbersBuilder())
        call()
    return observed.trace or Trace()


def _where_moved(a: Trace, b: Trace, larger: Trace, kept: list[int], size: int) -> Place | None:
    """The line that moves numbers into rows that both batches have, if nothing leaves a doubt."""
    if keys(a) != keys(b):
        return None
    place, is_used = None, False
    known: dict[object, _Change] = {}  # by their values
    moved: set[str] = set()  # names, since `x = x + 1` shows only the new x
    ops: dict[object, Place] = {}
    for step, changes in _changes(a, b, larger, kept, size):
        if step.is_op:  # views are no ops, so only a line shows all that was done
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
            if not step.computes or not (only_moves or any(not x.is_mixed for x in changes)):
                return None  # it may have been given them so
            place, is_used = ops.get(first.values, step.place), first.name.startswith("return")
            if not only_moves or place.where != step.place.where:
                place = step.place._replace(op=None)
        known |= {x.values: x for x in new}
        moved = moved - {x.name for x in changes} | {x.name for x in changes if x.is_mixed}
    return place if is_used else None


def _changes(
    a: Trace, b: Trace, larger: Trace, kept: list[int], size: int
) -> Iterator[tuple[Step, list[_Change]]]:
    """What differs at each step. The batch's axis is the one that a further row makes longer."""
    thirds = dict(zip(keys(larger), larger.steps, strict=True))
    for key, step, twin in zip(keys(a), a.steps, b.steps, strict=True):
        theirs = {x.name: x.summary for x in twin.readings}
        grown = {x.name: x.summary for x in thirds[key].readings} if key in thirds else {}
        changes = []
        for name, one, *_ in step.readings:
            other, third, is_mixed = theirs.get(name), grown.get(name), None
            if one in (UNREAD, other):
                continue
            if all(isinstance(x, _Numbers) for x in (one, other, third)):
                is_mixed = _differs_in(kept, size, one, other, third)
            changes.append(_Change(name, one, other, third, is_mixed))
        yield step, changes


def _differs_in(rows: list[int], size: int, one: Any, other: Any, larger: Any) -> bool | None:
    shape = one.bits.shape
    for axis in range(len(shape) - 1) if other.bits.shape == shape else ():
        grown = (*shape[:axis], size + 1, *shape[axis + 1 :])
        if shape[axis] == size and larger.bits.shape == grown:
            return not np.array_equal(one.bits.take(rows, axis), other.bits.take(rows, axis))
    return None


def _pooled(trace: Trace) -> Trace:
    """Gives each turn of a line the numbers of them all, since a loop meets a row at any turn."""

    def kind(step: Step, reading: Reading) -> object:
        return step.place, re.sub(r"\[\d+\]", "", reading.name), reading.summary.dtype

    def pooled(step: Step, reading: Reading) -> Reading:
        if isinstance(own := reading.summary, _Numbers) and (key := kind(step, reading)) in pools:
            return reading._replace(summary=_Numbers.of(own, pools[key], own.bits))
        return reading

    turns: defaultdict[object, dict[object, Any]] = defaultdict(dict)
    for step in trace.steps:
        for x in step.readings:
            if isinstance(x.summary, _Numbers):
                turns[kind(step, x)][x.summary.digest] = x.summary.distinct
    pools = {key: np.unique(np.hstack([*x.values()])) for key, x in turns.items() if len(x) > 1}
    steps = (x._replace(readings=tuple(pooled(x, y) for y in x.readings)) for x in trace.steps)
    return Trace(tuple(steps))


def _without_state(trace: Trace, again: Trace) -> Trace:
    """Forgets what differs between two calls on one batch, such as a running mean."""
    twins, steps = dict(zip(keys(again), again.steps, strict=True)), []
    for key, step in zip(keys(trace), trace.steps, strict=True):
        twin = twins.get(key, step)
        kept = (x if x in twin.readings else x._replace(summary=UNREAD) for x in step.readings)
        inputs = (x if x in twin.inputs else UNREAD for x in step.inputs)
        steps.append(step._replace(readings=tuple(kept), inputs=tuple(inputs)))
    return Trace(tuple(steps))
