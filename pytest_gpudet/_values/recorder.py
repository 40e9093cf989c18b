"""Values: any nesting of arrays and scalars, flattened into named leaves with digests."""

import dataclasses
import enum
import numbers
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pytest_gpudet._libraries.adapter import Library, Parts, Raw

MAX_DEPTH = 100
_IMPLICIT_BYTES = 256 * 2**20  # of values that nobody asked for; past that, only digests are kept


class Key(NamedTuple):
    name: str  # with the path into the value: params['w'][0]
    occurrence: int  # from 1, for a name that is recorded many times

    def __str__(self) -> str:
        return self.name if self.occurrence == 1 else f"{self.name} #{self.occurrence}"


class Leaf(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    digest: str
    data: Any = None  # as in `Raw`; None if only the digest was kept
    where: str = ""  # file:line of the call that gave it
    from_gpu: bool = False

    @property
    def bits(self) -> tuple[str, tuple[int, ...], str]:
        """All that equality looks at."""
        return self.dtype, self.shape, self.digest

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


Values: TypeAlias = dict[Key, Leaf]


def same_values(a: Values, b: Values) -> bool:
    return len(a) == len(b) and all(key in b and b[key].bits == a[key].bits for key in a)


def fingerprint(values: Values) -> str:
    entries = sorted((*key, *leaf.bits) for key, leaf in values.items())
    return xxhash.xxh3_128_hexdigest(ascii(entries).encode())


class Recorder:
    """Collects one run's values. What equals the reference's is hashed but never copied."""

    def __init__(self, reference: Values | None = None, *, copy: bool = True) -> None:
        self.values: Values = {}
        self.skipped = 0
        self._reference = reference or {}
        self._copy = copy
        self._counts: dict[str, int] = {}
        self._implicit_bytes = 0
        self._lock = threading.Lock()

    def add(self, name: str, value: object, libraries: Sequence[Library], where: str = "") -> None:
        __tracebackhide__ = True
        self._add(name, value, libraries, where, self._copy)

    def offer(self, name: str, value: object, libraries: Sequence[Library], where: str) -> None:
        """Add something that the user never meant as a value, or count it as skipped."""
        try:
            copy = self._copy and self._implicit_bytes < _IMPLICIT_BYTES
            self._implicit_bytes += self._add(name, value, libraries, where, copy)
        except Exception:
            self.skipped += 1

    def _add(
        self, name: str, value: object, libraries: Sequence[Library], where: str, copy: bool
    ) -> int:
        __tracebackhide__ = True
        with self._lock:
            added, size, occurrence = {}, 0, self._counts.get(name, 0) + 1
            for path, raw in flatten(name, value, libraries):
                key = Key(path, occurrence)
                digest = xxhash.xxh3_128_hexdigest(raw.data)
                leaf = self._reference.get(key)
                if leaf is None or leaf.bits != (raw.dtype, raw.shape, digest):
                    data = None if not copy else raw.data.copy() if raw.borrowed else raw.data
                    leaf = Leaf(raw.dtype, raw.shape, digest, data, where, raw.from_gpu)
                while key in self.values or key in added:  # two names can spell one path
                    key = Key(path, key.occurrence + 1)
                added[key] = leaf
                size += len(raw.data)
            self.values.update(added)
            self._counts[name] = occurrence
            return size


def flatten(
    path: str, value: object, libraries: Sequence[Library], within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Raw]]:
    __tracebackhide__ = True
    unpacked = _unpack(value, libraries) or _unpack_container(path, value, libraries)
    if isinstance(unpacked, Raw):
        yield path, unpacked
        return
    if id(value) in within:
        raise ValueError(f"cannot compare {path}: the value contains itself")
    if len(within) >= MAX_DEPTH:
        raise ValueError(f"cannot compare {path[:60]}...: it is nested more than {MAX_DEPTH} deep")
    for suffix, part in unpacked.parts:
        yield from flatten(path + suffix, part, libraries, (*within, id(value)))


def _unpack(value: object, libraries: Sequence[Library]) -> Raw | Parts | None:
    """A scalar or an array. Python's numbers equal the NumPy scalars that they convert to."""
    match value:
        case None:
            return Raw("None", (), b"")
        case bool():
            return Raw("bool", (), bytes([value]))
        case int() if -(2**63) <= value < 2**63:
            return Raw("int64", (), struct.pack("<q", value))
        case int():
            return Raw("int", (), hex(value).encode())
        case float():
            return Raw("float64", (), struct.pack("<d", value))
        case complex():
            return Raw("complex128", (), struct.pack("<dd", value.real, value.imag))
        case str():
            return Raw("str", (), value.encode("utf-8", "surrogatepass"))
        case bytes() | bytearray():
            return Raw("bytes", (), bytes(value))
    for library in libraries:
        if unpacked := library.unpack(value):
            return unpacked
    if isinstance(value, numbers.Number):  # Fraction, Decimal
        return Raw("number", (), repr(value).encode())
    return None


def _unpack_container(path: str, value: object, libraries: Sequence[Library]) -> Raw | Parts:
    __tracebackhide__ = True
    if isinstance(value, list | tuple):
        if not value:
            return Raw("empty list", (), b"")
        return _numbers(value, libraries) or Parts((f"[{i}]", x) for i, x in enumerate(value))
    if isinstance(value, Mapping):
        parts = [(_subscript(path, key), item) for key, item in value.items()]
        parts.sort(key=lambda part: part[0])
        return Parts(parts) if parts else Raw("empty mapping", (), b"")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f".{each.name}", getattr(value, each.name)) for each in dataclasses.fields(value)]
        return Parts(parts) if parts else Raw("empty dataclass", (), b"")
    raise TypeError(
        f"cannot compare {path}, which is of type {_type_name(value)}. A value is an array, "
        "number, string, bytes or None, or a mapping, list, tuple or dataclass of those."
    )


def _numbers(items: Sequence[object], libraries: Sequence[Library]) -> Raw | None:
    """A list of numbers of one type as a single leaf, so that a long one stays cheap."""
    dtype, data = None, []
    for item in items:
        if not isinstance(item, int | float | complex) and getattr(item, "shape", None) != ():
            return None
        raw = _unpack(item, libraries)
        if not isinstance(raw, Raw) or raw.dtype in TEXT or dtype not in (None, raw.dtype):
            return None
        dtype = raw.dtype
        data.append(bytes(raw.data))
    return Raw(f"{LIST_OF}{dtype}", (len(items),), b"".join(data))


LIST_OF = "list of "
TEXT = ("int", "number", "str", "bytes")  # the leaves whose size their type does not fix


def _subscript(path: str, key: object) -> str:
    """['name'], or {0} for other keys, so that a mapping never reads as a list."""
    __tracebackhide__ = True
    return f"[{_spell(path, key)}]" if isinstance(key, str) else f"{{{_spell(path, key)}}}"


def _spell(path: str, key: object) -> str:
    """A key as every process spells it, which rules out addresses."""
    __tracebackhide__ = True
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, str):
        return repr(str(key))
    if isinstance(key, tuple):
        return "({})".format("".join(f"{_spell(path, item)}," for item in key))
    if key is None or isinstance(key, numbers.Number | bytes):
        return str(key)
    raise TypeError(
        f"cannot compare {path}, which has a key of type {_type_name(key)}. "
        "A key is a string, number, bytes, enum or None, or a tuple of those."
    )


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
