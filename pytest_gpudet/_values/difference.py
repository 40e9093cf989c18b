"""How two sets of values differ."""

import enum
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_gpudet._values import secrets
from pytest_gpudet._values.flatten import LIST_OF, TEXT
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values

_SHOWN = 5


class Kind(enum.Enum):
    """The kind of a difference. The comments say what its `pair` holds."""

    ONLY_IN_FIRST = enum.auto()
    ONLY_IN_SECOND = enum.auto()
    TYPE = enum.auto()  # the two types
    DIGEST = enum.auto()  # the two digests, as the elements were not kept
    TEXT = enum.auto()  # the text around `position`
    ELEMENTS = enum.auto()  # the first two that differ
    STEP = enum.auto()  # the two digests of an optimizer step's parameters


@dataclass(frozen=True)
class Difference:
    key: Key
    dtype: str
    shape: tuple[int, ...]
    where: str  # file:line at which the value was taken
    from_gpu: bool
    kind: Kind
    pair: tuple[str, str] = ("", "")
    position: int | None = None
    count: int | None = None
    first_index: tuple[int, ...] | None = None
    max_ulps: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None  # relative to the larger of the two elements
    is_named: bool = False  # Its name comes from the source, so its line is shown too.
    rounding: bool = False  # small enough for the order of a sum to explain
    cells: tuple[str, ...] = ()  # a heat map in rows of digits, from 0 (none differ) to 4 (all do)
    model: str = ""  # for an optimizer step, the model that was updated
    parameters: tuple[str, ...] = ()  # the parameters that differ, if they are known


@dataclass(frozen=True)
class Comparison:
    """The differences that are worth showing."""

    first: tuple[Difference, ...]
    more: int = 0
    largest: Difference | None = None  # This is set only if several arrays differ.


def differences(a: Values, b: Values) -> Iterator[Difference]:
    """Yield the first optimizer step that differs, and then the other values in order."""
    both = b | a
    keys = [key for key in both if key not in a or key not in b or a[key].bits != b[key].bits]
    if steps := [key for key in keys if both[key].origin is Origin.STEPPED]:
        first = min(steps, key=lambda key: both[key].rank)
        yield _difference(first, a.get(first), b.get(first))
        # Once a step has differed, no runs are spent on identifying timings, so skip possible ones.
        keys = [
            x for x in keys if both[x].origin is not Origin.STEPPED and not _may_be_time(both[x])
        ]
    for key in sorted(keys, key=lambda key: (key not in a, both[key].origin, both[key].rank)):
        yield _difference(key, a.get(key), b.get(key))


def _may_be_time(leaf: Leaf) -> bool:
    is_pythons = leaf.dtype.startswith(LIST_OF) or (leaf.dtype == "float64" and not leaf.shape)
    return leaf.is_doubtful and is_pythons


def compare(a: Values, b: Values) -> Comparison:
    """Compare two runs. An array that was collected more than once is shown only once."""
    distinct: dict[object, Difference] = {}
    for each in differences(a, b):
        x, y = a.get(each.key), b.get(each.key)
        same = (x.bits, y.bits) if x and y else each.key
        if (twin := distinct.get(same)) is None or not each.is_named:
            distinct[each.key if twin else same] = each
        elif twin.key.name.startswith("assert_"):
            distinct[same] = each
    found = list(distinct.values())
    measured = [each for each in found if each.max_abs is not None]
    largest = max(measured, key=lambda each: each.max_abs or 0) if len(measured) > 1 else None
    return Comparison(tuple(found[:_SHOWN]), len(found[_SHOWN:]), largest)


def _difference(key: Key, a: Leaf | None, b: Leaf | None) -> Difference:
    if a is None or b is None:
        leaf, kind = (a, Kind.ONLY_IN_FIRST) if a else (b, Kind.ONLY_IN_SECOND)
        assert leaf is not None
        return Difference(key, leaf.dtype, leaf.shape, leaf.where, leaf.from_gpu, kind)
    where, from_gpu = b.where or a.where, a.from_gpu or b.from_gpu
    found = Difference(key, a.dtype, a.shape, where, from_gpu, Kind.DIGEST, (a.digest, b.digest))
    found = replace(found, is_named=a.origin >= Origin.CHECKED)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return replace(found, kind=Kind.TYPE, pair=(a.type, b.type))
    if a.origin is Origin.STEPPED:
        known = a.data or b.data
        names = tuple(a.data.unlike(b.data)) if a.data and b.data else ()
        model = known.parameters.model if known else ""
        return replace(found, kind=Kind.STEP, model=model, parameters=names)
    if a.data is None or b.data is None:
        return found
    if a.dtype in TEXT:
        return _in_text(found, a, b)
    from pytest_gpudet._libraries.problems import contained

    with contained(f"measure the difference in {key}"):
        from pytest_gpudet._values.distance import measure

        return replace(found, kind=Kind.ELEMENTS, **measure(a, b)._asdict())
    return found


def _redacted(text: str | bytes, hidden: Collection[str]) -> str | bytes:
    if isinstance(text, str):
        return secrets.redact(text, hidden)
    return os.fsencode(secrets.redact(os.fsdecode(text), hidden))


def _in_text(found: Difference, a: Leaf, b: Leaf) -> Difference:
    x: Any = bytes(a.data)
    y: Any = bytes(b.data)
    if a.dtype != "bytes":
        x, y = x.decode("utf-8", "surrogatepass"), y.decode("utf-8", "surrogatepass")
    at = start = len(os.path.commonprefix([x, y]))  # noqa: RUF071 (these are not paths)
    if hidden := secrets.hidden():  # before the excerpt is cut, which could split a secret
        x, y = (_redacted(each, hidden) for each in (x, y))
        start = len(os.path.commonprefix([x, y]))  # noqa: RUF071
    window = slice(max(0, start - 20), start + 40)
    pair = repr(x[window]), repr(y[window])
    return replace(found, kind=Kind.TEXT, pair=pair, position=at, count=1, first_index=())
