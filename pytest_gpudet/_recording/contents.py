"""Read what a variable holds: its arrays, its other values, and the order of those."""

from collections.abc import Iterator, Sequence
from itertools import islice
from types import MethodDescriptorType
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._patching.statements import UNKNOWN
from pytest_gpudet._values.recorder import comparable
from pytest_gpudet._values.walk import (
    CODE,
    CONTAINERS,
    SCALARS,
    TOOLS,
    Found,
    is_array,
    package_of,
    walk,
)

_MOST_ITEMS, _DEEPEST = 256, 4  # of one variable's containers and attributes
_MOST_PARTS = 4096  # of one variable, at all depths
_MOST_MEMBERS, _FEW_MEMBERS = 200_000, 64  # of a container that is read whole
SETS = (set, frozenset)

Kind: TypeAlias = Literal["scalar", "list", "dict", "set", "attributes", "native"]
"""What a value is, if it is no array. "native" is the state of an extension's object."""

KINDS = frozenset(get_args(Kind))


class Plain(NamedTuple):
    """A digest of the part of a variable that is no array."""

    kind: Kind
    digest: int  # it follows the order of the items, except for a set's
    members: int | None = None  # a digest that ignores their order, if one was taken


def contents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and scalars in a variable. Of objects' attributes, only arrays count."""
    found = walk(name, value, _is_data, depth=_DEEPEST, most=_MOST_ITEMS)
    wanted = (x for x in found if is_array(x.value) or (type(x.value) in SCALARS and not x[2]))
    return (each[:2] for each in islice(wanted, _MOST_ITEMS))


def split(value: Any, *, is_thorough: bool) -> tuple[list[Found], list[Plain]]:
    """Return the arrays in a value, and digests of the rest.

    With `is_thorough`, large containers are read whole, which is too slow for every iteration.
    """
    kind, most = type(value), _MOST_MEMBERS if is_thorough else _FEW_MEMBERS
    if kind in SCALARS or value is None:
        return [], [Plain("scalar", digest(_spelled(value)))]
    if is_array(value):
        return [Found("", value, False)], []
    if issubclass(kind, SETS):
        return [], [Plain("set", _members(value) if len(value) <= most else digest(len(value)))]
    if not _is_data(value):
        return [], []
    if is_thorough and (state := _native_state(value)) is not None:
        return [], [Plain("native", digest(state))]
    _, *parts = islice(walk("", value, _is_data, depth=_DEEPEST, most=_MOST_ITEMS), _MOST_PARTS)
    plain, members = [], None
    if issubclass(kind, CONTAINERS):
        items = dict.items(value) if issubclass(kind, dict) else value
        members = _members(items) if len(items) <= most else None
        own = [(x.path, _spelled(x.value)) for x in parts if not x.in_object]
        plain.append(Plain("dict" if issubclass(kind, dict) else "list", digest(own), members))
    if held := [(x.path, _spelled(x.value)) for x in parts if x.in_object]:
        plain.append(Plain("attributes", digest(held), members))
    return list(islice((x for x in parts if is_array(x.value)), _MOST_ITEMS)), plain


def digest(spelled: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(spelled).encode())


def _spelled(value: Any) -> object:
    """Return a scalar in a form that `ascii` accepts, or None for anything else."""
    if type(value) is int:
        return hex(value)  # a huge one has no decimal form
    return value if type(value) in SCALARS else None


def _members(items: Any) -> int:
    def spelled(item: Any) -> str:
        if type(item) in SCALARS:
            return ascii(_spelled(item))
        found = walk("", item, _is_data, depth=2, most=_FEW_MEMBERS)
        return ascii([(x.path, _spelled(x.value)) for x in found])

    return digest(sorted(map(spelled, list(items))))


def _is_data(value: Any) -> bool:
    """Tell data from code, from paths, and from PyTorch's modules, whose ops show their tensors."""
    kind = type(value)
    is_known = issubclass(kind, (*CODE, *SETS)) or value is UNKNOWN
    is_known = is_known or package_of(kind) in (*TOOLS, "torch", "pathlib")
    return not (is_known or hasattr(kind, "named_parameters"))


def _native_state(value: object) -> bytes | str | None:
    """Return what an extension's object, such as a tokenizer, would give to `pickle`."""
    owner = next(each for each in type(value).__mro__ if "__getstate__" in vars(each))
    get_state = vars(owner)["__getstate__"]
    if owner is object or type(get_state) is not MethodDescriptorType:
        return None
    try:
        state = get_state(value)
    except Exception:
        return None
    return state if type(state) in (bytes, str) else None


def generator_state(value: object) -> str | None:
    """Digest the state of a random generator. Return None for anything else."""
    states = (library.generator_state(value) for library in registry.loaded())
    return next((str(comparable(each)) for each in states if each is not None), None)


def names_a_set(values: Sequence[Any]) -> bool:
    return any(x is set or x is frozenset or issubclass(type(x), SETS) for x in values)


def is_ordered_by_address(values: Sequence[Any]) -> bool:
    """Tell whether a statement that names these values has a set of objects that hash by address.

    The members of a set that no variable holds cannot be seen, so all of the values count then.
    """
    if any(map(generator_state, values)):  # a draw may be what makes its result differ
        return False
    if sets := [each for each in values if issubclass(type(each), SETS)]:
        return any(_hashes_address(x) for each in sets for x in islice(each, _FEW_MEMBERS))
    data = (x for x in values if x is not UNKNOWN and not issubclass(type(x), CODE))
    walks = (walk("", each, lambda _: False, depth=2, most=_FEW_MEMBERS) for each in data)
    return any(_hashes_address(each.value) for found in walks for each in found)


def _hashes_address(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return any(map(_hashes_address, value))
    function: object = kind.__hash__
    is_tensor = getattr(function, "__qualname__", "") == "Tensor.__hash__"  # it returns the id
    return value is not None and (function is object.__hash__ or is_tensor)
