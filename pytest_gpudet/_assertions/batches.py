"""Check that a row gives the same bits in any batch, and find out why if it does not."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

from pytest_gpudet._assertions.rows import Batch, Rows
from pytest_gpudet._assertions.subsets import where_they_part
from pytest_gpudet._libraries.problems import contained
from pytest_gpudet._patching.callers import Place, call_for_user
from pytest_gpudet._report.differences import describe
from pytest_gpudet._values.difference import Comparison, compare
from pytest_gpudet._values.recorder import Values, same_values

_EVERY_SIZE_TO, _ROWS_SHOWN = 32, 8


@dataclass(frozen=True)
class _Change:
    """A row that gave different bits in two batches. The second batch contains the first."""

    row: int
    first: Batch
    second: Batch
    before: Values
    after: Values

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.before, self.after)

    @property
    def is_of_shape(self) -> bool:
        """Whether the arrays differ only in shape, so that no bits could be compared."""
        a, b = self.before, self.after
        return a.keys() == b.keys() and all(
            a[key].bits == b[key].bits or a[key].shape != b[key].shape for key in a
        )


_Pairs = Iterable[tuple[Batch, Batch, Iterable[tuple[int, int]]]]
"""Two batches, and the positions in each that hold the same row."""


def objection(rows: Rows) -> str | None:
    __tracebackhide__ = True
    whole = tuple(range(rows.count))
    if unsteady := _first_change(rows, [(whole, whole, zip(whole, whole, strict=True))]):
        return _unsteady(unsteady)
    sizes = _sizes(rows.count)

    def smallest(pairs: Callable[[int], _Pairs]) -> _Change | None:
        return _first_change(rows, chain.from_iterable(map(pairs, sizes)))

    leak, moved = smallest(_other_neighbours), smallest(_other_position)
    resized, alone = None, "raises an error"
    try:
        resized = _other_size(rows, sizes)
        alone = _word(resized)
    except Exception:  # a batch statistic may reject a single row; report the leak instead
        if not (leak or moved):
            raise
    if leak and len(leak.second) > 2:
        row = leak.row
        leak = _first_change(rows, (((row, row), (row, x), [(0, 0)]) for x in whole)) or leak
    if (change := leak or moved or resized) is None:
        return None
    lines = [
        _verdict(change, leak, moved),
        "",
        f"  beside other rows: {_word(leak)}",
        f"  at another position: {_word(moved)}",
        f"  alone, and in batches of other sizes: {alone}",
        "",
        f"The smallest batch that shows it has {len(change.second)} rows. Row {change.row}, in the "
        f"batch {_spelled(change.first)} and then in {_spelled(change.second)}:",
        describe(change.comparison),
    ]
    with contained("find where the batches diverge"):
        lines += _located(rows, change)
    return "\n".join(lines)


def _word(change: _Change | None) -> str:
    return "differs" if change else "same"


def _sizes(count: int) -> list[int]:
    """Return the batch sizes to try. Kernel choices often change around a power of two."""
    powers = (2**n + step for n in range(count.bit_length() + 1) for step in (-1, 0, 1))
    return sorted(x for x in {*range(_EVERY_SIZE_TO), *powers, count} if 2 <= x <= count)


def _other_neighbours(size: int) -> _Pairs:
    """Yield batches that keep half of the rows, and replace the others with copies of one."""
    for bit in range((size - 1).bit_length()):
        for side in (0, 1):
            kept = [row for row in range(size) if row >> bit & 1 == side]
            other = tuple(row if row >> bit & 1 == side else kept[0] for row in range(size))
            yield other, tuple(range(size)), zip(kept, kept, strict=True)


def _other_position(size: int) -> _Pairs:
    rows = tuple(range(size))
    for other in dict.fromkeys([rows[1:] + rows[:1], rows[::-1]]):
        yield rows, other, ((row, position) for position, row in enumerate(other))


def _other_size(rows: Rows, sizes: Iterable[int]) -> _Change | None:
    __tracebackhide__ = True
    alone = [rows.of((row,))[0] for row in range(rows.count)]
    for batch in (tuple(range(size)) for size in sizes):
        for row, values in enumerate(rows.of(batch)):
            if not same_values(alone[row], values):
                return _Change(row, (row,), batch, alone[row], values)
    return None


def _first_change(rows: Rows, pairs: _Pairs) -> _Change | None:
    __tracebackhide__ = True
    for first, second, positions in pairs:
        a, b = rows.of(first), rows.of(second)
        for i, j in positions:
            if not same_values(a[i], b[j]):
                return _Change(first[i], first, second, a[i], b[j])
    return None


def _unsteady(change: _Change) -> str:
    return (
        "The function gives different bits for the same batch, so batches cannot be compared. "
        f"Turn dropout off, or use --gpudet-diagnose.\n\n{describe(change.comparison)}"
    )


def _verdict(change: _Change, leak: _Change | None, moved: _Change | None) -> str:
    if change.is_of_shape:
        return (
            "A row's shape depends on the batch, as when the result is padded to its longest "
            "sequence. If that is intended, pad to a fixed length, or return a list in which each "
            "row has its own length."
        )
    if leak:
        return "A row's result depends on the other rows in its batch."
    what = "its position in the batch" if moved else "the size of the batch"
    if all(each.rounding for each in change.comparison.first):
        return f"A row's result depends on {what}, but only by rounding."
    return f"A row's result depends on {what}, by more than rounding."


def _spelled(batch: Batch) -> str:
    return f"[{', '.join([*map(str, batch[:_ROWS_SHOWN]), *['...'] * (len(batch) > _ROWS_SHOWN)])}]"


def _located(rows: Rows, change: _Change) -> Iterator[str]:
    def call(batch: Batch) -> Callable[[], object]:
        return partial(call_for_user, rows.fn, rows.arguments(batch))

    place: Place | None = where_they_part(call, change.first, change.second)
    if place is not None and place.where is not None:
        where = place.where.removeprefix(os.path.join(os.getcwd(), ""))
        yield f"\nThe results diverge {f'in {place.op}, ' * bool(place.op)}at {where}"
        yield from [f"  in {place.module}"] * bool(place.module)
