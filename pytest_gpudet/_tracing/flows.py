"""What a statement's variables hold besides arrays: their items, and the order of those."""

import ast
from collections.abc import Iterator
from itertools import chain, islice
from types import FrameType, MethodDescriptorType
from typing import Any, Literal, NamedTuple, TypeAlias

import xxhash

from pytest_gpudet._patching.statements import UNKNOWN, Statement, attributes, resolve

_ENDS = 32  # items from each end of a container, by which its order is known
_MOST_MEMBERS = 200_000
_SCALARS = (bool, float, complex, str, bytes, type(None))
_SETS = (set, frozenset)
_NOT_DATA = ("_pytest", "pluggy", "pytest_gpudet", "pathlib", "logging", "numpy", "torch", "cupy")


Use: TypeAlias = Literal["read", "assigned", "updated", "holder"]
"""A holder is an object of which the statement reads only an attribute."""


class Flow(NamedTuple):
    """One variable of a statement that has just ended."""

    name: str
    use: Use
    kind: Literal["set", "dict", "list", "native", "other"]
    identity: int  # tells one container from another, within one run
    contents: int  # a digest, which follows the order of all but a set
    members: int | None  # a digest that ignores the order, if one was taken


def flows_of(statement: Statement, frame: FrameType, *, thorough: bool) -> Iterator[Flow]:
    """`thorough` reads large containers whole, which would be too slow at each turn of a loop."""
    for text, node, assigned in statement.names:
        value, whole = resolve(node, frame)
        if whole:
            use: Use = (
                "updated" if text in statement.updates else "assigned" if assigned else "read"
            )
            yield flow(text, value, use, thorough=thorough)
        elif value is not UNKNOWN:
            yield flow(_followed(node, frame), value, "read", thorough=thorough)
        if whole and isinstance(node, ast.Subscript):
            holder = resolve(node.value, frame)[0]
            yield flow(ast.unparse(node.value), holder, "read", thorough=thorough)
        elif whole and isinstance(node, ast.Attribute) and not assigned:
            holder = resolve(node.value, frame)[0]
            yield flow(ast.unparse(node.value), holder, "holder", thorough=False)


def _followed(node: Any, frame: FrameType) -> str:
    """The part of a chain that could be followed, as `ids` is of `ids.append`."""
    while not resolve(node, frame)[1]:
        node = node.value
    return ast.unparse(node)


def flow(name: str, value: Any, use: Use, *, thorough: bool) -> Flow:
    kind, most = type(value), _MOST_MEMBERS if thorough else 2 * _ENDS
    if issubclass(kind, _SETS):
        members = _members(value) if len(value) <= most else len(value)
        return Flow(name, use, "set", id(value), members, members)
    if issubclass(kind, dict | list | tuple):
        items = dict.items(value) if issubclass(kind, dict) else value
        unordered = _members(items) if len(items) <= most else None
        sort: Any = "dict" if issubclass(kind, dict) else "list"
        return Flow(name, use, sort, id(value), _digest(_spelled(value, 3)), unordered)
    if thorough and (state := _native_state(value)) is not None:
        return Flow(name, use, "native", id(value), _digest(state), None)
    return Flow(name, use, "other", 0, _digest(_spelled(value, 3)), None)


def _members(items: Any) -> int:
    return _digest(sorted(_spelled(each, 2) for each in list(items)))


def _digest(spelled: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(spelled).encode())


def _spelled(value: Any, depth: int) -> str:
    """A text for its numbers and strings, with no address in it."""
    kind = type(value)
    if kind is int or kind in _SCALARS:
        return hex(value) if kind is int else repr(value)
    parts: Any = ()
    if depth and issubclass(kind, dict):
        parts = _ends(dict.items(value))
    elif depth and issubclass(kind, list | tuple):
        parts = _ends(value)
    elif depth and not callable(value) and kind.__module__.partition(".")[0] not in _NOT_DATA:
        parts = () if kind.__name__ == "module" else _ends(attributes(value).items())
    return f"({','.join([_spelled(each, depth - 1) for each in parts])})"


def _ends(items: Any) -> list[Any]:
    if len(items) <= 2 * _ENDS:
        return list(items)
    return [*chain(islice(items, _ENDS), islice(reversed(items), _ENDS)), len(items)]


def _native_state(value: object) -> bytes | str | None:
    """What an extension's object, such as a tokenizer, would give to `pickle` in one piece."""
    owner = next(each for each in type(value).__mro__ if "__getstate__" in vars(each))
    get_state = vars(owner)["__getstate__"]
    if owner is object or type(get_state) is not MethodDescriptorType:
        return None
    try:
        state = get_state(value)
    except Exception:
        return None
    return state if type(state) in (bytes, str) else None


def has_set(statement: Statement, frame: FrameType) -> bool:
    """Whether a statement names a set, or makes one."""
    values = (resolve(node, frame)[0] for _, node, _ in statement.names)
    return statement.displays_set or any(
        each is set or each is frozenset or issubclass(type(each), _SETS) for each in values
    )
