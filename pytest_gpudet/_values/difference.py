"""How two sets of values differ, in numbers and in words."""

import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from pytest_gpudet._values.recorder import LIST_OF, TEXT, Key, Leaf, Values

_SHOWN = 5
# Bytes in a component, and bits in its significand.
_FLOATS = {
    "bfloat16": (2, 8),
    "float16": (2, 11),
    "float32": (4, 24),
    "float64": (8, 53),
    "complex64": (4, 24),
    "complex128": (8, 53),
}


@dataclass(frozen=True)
class Difference:
    key: Key
    leaf: Leaf
    text: str
    count: int | None = None
    first_index: tuple[int, ...] | None = None
    max_ulps: int | None = None
    rounding: bool = False  # small enough for the order of a sum to explain


def differences(a: Values, b: Values) -> Iterator[Difference]:
    for key in _differing(a, b):
        yield _difference(key, a.get(key), b.get(key))


def describe(a: Values, b: Values) -> str:
    """The first few differences, indented."""
    paragraphs = []
    for each in islice(differences(a, b), _SHOWN):
        first, _, rest = each.text.partition("\n")
        paragraphs.append(f"  {each.key}  {each.leaf.type}  {first}")
        if rest:
            paragraphs.append(textwrap.indent(rest, " " * min(len(str(each.key)) + 4, 12)))
    if (more := len(_differing(a, b)) - _SHOWN) > 0:
        paragraphs.append(f"  and {more:,} more")
    return "\n".join(paragraphs)


def _differing(a: Values, b: Values) -> list[Key]:
    return [key for key in a | b if key not in a or key not in b or a[key].bits != b[key].bits]


def _difference(key: Key, a: Leaf | None, b: Leaf | None) -> Difference:
    if a is None or b is None:
        leaf = a or b
        assert leaf is not None
        return Difference(key, leaf, f"is only in the {'first' if a else 'second'}")
    a = a._replace(where=b.where or a.where, from_gpu=a.from_gpu or b.from_gpu)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return Difference(key, a, f"became {b.type}")
    if a.data is None or b.data is None:
        return Difference(key, a, f"has digest {a.digest} then {b.digest}")
    if a.dtype in TEXT:
        return Difference(key, a, _text_difference(a, b), count=1, first_index=())
    return _array_difference(key, a, b)


def _text_difference(a: Leaf, b: Leaf) -> str:
    x: Any = bytes(a.data)
    y: Any = bytes(b.data)
    if a.dtype != "bytes":
        x, y = x.decode("utf-8", "surrogatepass"), y.decode("utf-8", "surrogatepass")
    at = len(os.path.commonprefix([x, y]))  # noqa: RUF071 (these are not paths)
    window = slice(max(0, at - 20), at + 40)
    return f"differs from position {at:,}: {x[window]!r} then {y[window]!r}"


def _array_difference(key: Key, a: Leaf, b: Leaf) -> Difference:
    dtype, size = a.dtype.removeprefix(LIST_OF), int(np.prod(a.shape))
    x, y = (np.frombuffer(leaf.data, np.uint8).reshape(size, -1) for leaf in (a, b))
    word = f"u{np.gcd(x.shape[1], 8)}"
    unequal = (x.view(word) != y.view(word)).any(axis=1)
    count, first = int(unequal.sum()), int(unequal.argmax())
    index = tuple(int(i) for i in np.unravel_index(first, a.shape)) if a.shape else ()
    found = Difference(key, a, "", count, index)
    distance = ""
    if dtype in _FLOATS:
        changed = x[unequal], y[unequal]
        ulps = _max_ulps(dtype, *changed)
        found = replace(found, max_ulps=ulps, rounding=_is_rounding(dtype, x, *changed))
        if ulps is not None:
            distance = f", by {'at most ' if count > 1 else ''}{ulps:,} ULP"
    shown = [_show(dtype, rows[first]) for rows in (x, y)]
    if shown[0] == shown[1]:  # two NaNs
        shown = [f"{shown[0]} (0x{bytes(rows[first])[::-1].hex()})" for rows in (x, y)]
    pair = " then ".join(shown)
    if not a.shape:
        return replace(found, text=f"{pair}{distance}")
    head = f"{count:,} of {size:,} elements differ{'s' if count == 1 else ''}{distance}"
    return replace(found, text=f"{head}\nfirst at {list(index)}: {pair}")


def _decode(dtype: str, rows: Any) -> Any:
    if dtype == "bfloat16":
        return (rows.reshape(-1).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.reshape(-1).view(dtype)


def _components(dtype: str, rows: Any) -> Any:
    """Real numbers, two for each complex one."""
    numbers = _decode(dtype, rows)
    return numbers.view(numbers.real.dtype)


def _show(dtype: str, row: Any) -> str:
    try:
        return str(_decode(dtype, row)[0])
    except (TypeError, ValueError):  # a dtype that NumPy lacks
        return "0x" + bytes(row)[::-1].hex()


def _max_ulps(dtype: str, x: Any, y: Any) -> int | None:
    """The largest distance between pairs of numbers. A NaN is at no distance from anything."""
    width = _FLOATS[dtype][0]
    numbers = ~(np.isnan(_components(dtype, x)) | np.isnan(_components(dtype, y)))
    if not numbers.any():
        return None
    sign = np.uint64(1 << (8 * width - 1))
    i, j = (rows.reshape(-1).view(f"u{width}")[numbers].astype(np.uint64) for rows in (x, y))
    low, high = np.minimum(i & ~sign, j & ~sign), np.maximum(i & ~sign, j & ~sign)
    return int(np.where((i ^ j) & sign, high + low, high - low).max())


def _is_rounding(dtype: str, whole: Any, x: Any, y: Any) -> bool:
    """Whether the two agree in half their digits, measured against the array's largest element.

    ULPs would not do: where a sum nearly cancels, rounding alone moves it by millions of them.
    """
    with np.errstate(all="ignore"):
        a, b = (_components(dtype, rows).astype(np.float64) for rows in (x, y))
        both = np.concatenate([a, b])
        if not np.isfinite(both).all():
            return False
        bits = _FLOATS[dtype][1]
        if (both.astype(np.float32) == both).all():  # as after float(x) or x.item()
            bits = min(bits, 24)
        if (both == np.rint(both)).all() and np.abs(both).max() < 2**bits:
            return bool((a == b).all())  # sums of whole numbers are exact in any order
        every = np.abs(_components(dtype, whole))
        scale = float(every.max(where=np.isfinite(every), initial=0))
        return bool(np.abs(a - b).max() <= scale * 2 ** (-bits / 2))
