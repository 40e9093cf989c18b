"""Flatten nested arrays and scalars into named pieces of bytes."""

import dataclasses
import enum
import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_gpudet._libraries.adapter import Library, Parts, Raw, Unreadable
from pytest_gpudet._libraries.problems import is_cuda_error

MAX_DEPTH = 100
LIST_OF = "list of "
TEXT = ("int", "number", "str", "bytes")  # the types of leaves that vary in size


class Piece(NamedTuple):
    path: str  # the value's name with its subscripts, as in params['w'][0]
    raw: Raw
    place: tuple[int | str, ...]  # a sort key that does not depend on a mapping's order


def flatten(
    path: str,
    value: object,
    libraries: Sequence[Library],
    within: tuple[int, ...] = (),
    place: tuple[int | str, ...] = (),
) -> Iterator[Piece]:
    """Yield a value's pieces in its own order. Raises TypeError for an unsupported type."""
    __tracebackhide__ = True
    try:
        unpacked = _unpack(value, libraries) or _unpack_container(path, value, libraries)
    except Unreadable as reason:
        raise Unreadable(f"cannot compare {path}: {reason}") from None
    if isinstance(unpacked, Raw):
        yield Piece(path, unpacked, place)
        return
    if id(value) in within:
        raise ValueError(f"cannot compare {path}: the value contains itself")
    if len(within) >= MAX_DEPTH:
        raise ValueError(f"cannot compare {path[:60]}...: it is nested more than {MAX_DEPTH} deep")
    by_name = isinstance(value, Mapping)
    for index, (suffix, part) in enumerate(unpacked.parts):
        where = (*place, suffix if by_name else "", index)
        yield from flatten(path + suffix, part, libraries, (*within, id(value)), where)


def _unpack(value: object, libraries: Sequence[Library]) -> Raw | Parts | None:
    """Read a scalar or an array. Python's numbers equal the NumPy scalars that they convert to."""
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
    failure = None
    for library in libraries:
        try:
            if unpacked := library.unpack(value):
                return unpacked
        except Exception as error:  # Another library may still be able to read the value.
            if isinstance(error, Unreadable) or is_cuda_error(error):
                raise
            failure = failure or error
    if isinstance(value, numbers.Number):  # Fraction, Decimal
        return Raw("number", (), repr(value).encode())
    if failure is not None and not isinstance(value, list | tuple | Mapping):
        raise failure
    return None


def _unpack_container(path: str, value: object, libraries: Sequence[Library]) -> Raw | Parts:
    __tracebackhide__ = True
    if isinstance(value, list | tuple):
        if not value:
            return Raw("empty list", (), b"")
        return _numbers(value, libraries) or Parts((f"[{i}]", x) for i, x in enumerate(value))
    if isinstance(value, Mapping):
        parts = [(_subscript(path, key), item) for key, item in value.items()]
        return Parts(parts) if parts else Raw("empty mapping", (), b"")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f".{each.name}", getattr(value, each.name)) for each in dataclasses.fields(value)]
        return Parts(parts) if parts else Raw("empty dataclass", (), b"")
    if isinstance(value, set | frozenset):
        return Parts([(".members", _members(path, value, libraries))])
    from pytest_gpudet._libraries import protocols

    if not getattr(value, "is_meta", False) and (array := protocols.unpack(value)):
        return array
    raise TypeError(
        f"cannot compare {path}, which is of type {_type_name(value)}. A value is an array, model, "
        "number, string, bytes or None, or a mapping, list, tuple, set or dataclass of those."
    )


def _members(path: str, members: Iterable[object], libraries: Sequence[Library]) -> list[object]:
    """Sort a set's members into an order that no hash seed changes."""
    __tracebackhide__ = True

    def contents(member: object) -> list[tuple[str, str, tuple[int, ...], bytes]]:
        pieces = flatten(f"{path}.members[]", member, libraries)
        return [(name, x.dtype, x.shape, bytes(x.dense().data)) for name, x, *_ in pieces]

    return sorted(members, key=contents)


def _numbers(items: Sequence[object], libraries: Sequence[Library]) -> Raw | None:
    """Make a single leaf of a list of numbers of one type, so that a long one stays cheap."""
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


def _subscript(path: str, key: object) -> str:
    """Format a key as ['name'], or as {0} if not a string, so that it never reads as an index."""
    __tracebackhide__ = True
    return f"[{_spell(path, key)}]" if isinstance(key, str) else f"{{{_spell(path, key)}}}"


def _spell(path: str, key: object) -> str:
    """Format a key in a way that is the same in every process, and so has no address."""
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
