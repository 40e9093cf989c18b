"""Walk through what an object holds, without running any of its code.

The checks use `type`, since even `isinstance` can run the code of a proxy object.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_gpudet._patching.statements import attributes

SCALARS = (bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, deque)
CODE = (type, ModuleType, FunctionType)
TOOLS = ("_pytest", "pluggy", "pytest_gpudet", "logging")  # packages whose objects hold no data
_ARRAY_PACKAGES = ("numpy", "scipy", "cupyx", "pandas")


class Found(NamedTuple):
    path: str
    value: Any
    in_object: bool  # Its path includes an attribute.


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_array(value: object) -> bool:
    kind = type(value)
    if kind in SCALARS or issubclass(kind, type):
        return False
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
        return True
    return hasattr(kind, "shape") and any(package_of(x) in _ARRAY_PACKAGES for x in kind.__mro__)


def ends(items: Any, most: int) -> Iterable[Any]:
    """Return only the two ends of a long container, so that appending in a loop stays linear."""
    if len(items) <= most:
        return list(items)
    return list(chain(islice(items, most // 2), islice(reversed(items), most // 2)))


def parts(value: Any, most: int) -> Iterator[tuple[str, Any]]:
    """Yield up to `most` of a container's items or an object's attributes, with suffixes."""
    kind = type(value)
    if issubclass(kind, dict):
        items = ends(dict.items(value), most)
        return ((f"[{key if type(key) in (str, int) else ''!r}]", x) for key, x in items)
    if issubclass(kind, CONTAINERS):
        return ((f"[{number}]", x) for number, x in enumerate(ends(value, most)))
    if issubclass(kind, set | frozenset):
        return (("[]", x) for x in list(islice(value, most)))
    return ((f".{name}", x) for name, x in list(islice(attributes(value).items(), most)))


def walk(
    path: str, value: object, enters: Callable[[Any], bool], *, depth: int, most: int
) -> Iterator[Found]:
    """Yield a value and everything that it holds, breadth first.

    It enters containers, and the objects that `enters` accepts, up to `most` of them in all.
    """
    waiting, visited = deque([(Found(path, value, False), depth)]), set[int]()
    while waiting:
        found, depth = waiting.popleft()
        yield found
        kind = type(value := found.value)
        if not depth or kind in SCALARS or id(value) in visited or len(visited) >= most:
            continue
        is_object = not issubclass(kind, CONTAINERS)
        if is_object and (issubclass(kind, CODE) or package_of(kind) in TOOLS or is_array(value)):
            continue
        if not is_object or enters(value):
            visited.add(id(value))
            for suffix, part in parts(value, most):
                inner = Found(found.path + suffix, part, found.in_object or is_object)
                waiting.append((inner, depth - 1))
