"""Read what a statement's variables hold besides arrays: their items, and the order of those."""

import ast
from collections.abc import Iterator
from itertools import islice
from types import FrameType, MethodDescriptorType
from typing import Any

import xxhash

from pytest_gpudet._patching.statements import UNKNOWN, Statement, resolve
from pytest_gpudet._tracing.builder import generator_state
from pytest_gpudet._tracing.trace import Flow, Use
from pytest_gpudet._values.walk import CODE, SCALARS, package_of, walk

_MOST_ITEMS = 64  # of a container, by which its order is known
_MOST_MEMBERS = 200_000
_SETS = (set, frozenset)
_NOT_DATA = ("builtins", "pathlib", "numpy", "torch", "cupy")


def flows_of(statement: Statement, frame: FrameType, *, thorough: bool) -> Iterator[Flow]:
    """Reads the variables. `thorough` reads large containers whole, too slowly for each turn."""
    for text, node, assigned in statement.names:
        value, whole = resolve(node, frame)
        if whole:
            use: Use = "assigned" if assigned else "read"
            use = "updated" if text in statement.updates else use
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
    """Spells the part of a chain that could be followed, as `ids` is of `ids.append`."""
    while not resolve(node, frame)[1]:
        node = node.value
    return ast.unparse(node)


def flow(name: str, value: Any, use: Use, *, thorough: bool) -> Flow:
    kind, most = type(value), _MOST_MEMBERS if thorough else _MOST_ITEMS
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
    """Spells the numbers and strings in a value, with their paths and with no address."""
    if type(value) in SCALARS:
        return hex(value) if type(value) is int else repr(value)
    found = walk("", value, _is_data, depth=depth, most=_MOST_ITEMS)
    return ",".join([x.path + (_spelled(x[1], 0) if type(x[1]) in SCALARS else "") for x in found])


def _is_data(value: object) -> bool:
    return not callable(value) and package_of(type(value)) not in _NOT_DATA


def _native_state(value: object) -> bytes | str | None:
    """Returns what an extension's object, such as a tokenizer, would give to `pickle`."""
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


def by_address(statement: Statement, frame: FrameType) -> bool:
    """Whether a statement names a set of objects that hash by address, or makes a set of them.

    The members of a set that no variable holds cannot be seen, so what the statement names counts.
    """
    values = [resolve(node, frame)[0] for _, node, _ in statement.names]
    if any(map(generator_state, values)):  # a draw may be what makes its result differ
        return False
    sets = [each for each in values if issubclass(type(each), _SETS)]
    if sets:
        return any(_hashes_address(x) for each in sets for x in islice(each, _MOST_ITEMS))
    data = (x for x in values if x is not UNKNOWN and not issubclass(type(x), CODE))
    found = (x for each in data for x in walk("", each, lambda _: False, depth=2, most=_MOST_ITEMS))
    return any(_hashes_address(each.value) for each in found)


def _hashes_address(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return any(map(_hashes_address, value))
    function: object = kind.__hash__
    is_tensor = getattr(function, "__qualname__", "") == "Tensor.__hash__"  # it returns the id
    return value is not None and (function is object.__hash__ or is_tensor)
