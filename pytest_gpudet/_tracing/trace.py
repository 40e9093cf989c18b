"""A trace: the steps of one run, each with digests of what it touched."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Raw
from pytest_gpudet._libraries.ops import OpNote, resolved
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.statements import attributes
from pytest_gpudet._tracing.flows import Flow
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.recorder import Leaf, comparable

_MOST_STEPS = 200_000
_MOST_ITEMS, _DEEPEST = 256, 4  # of one variable's containers and attributes
_KEPT_BYTES = 16 * 2**20  # of arrays, by which to judge the size of a difference
_SCALARS = (bool, int, float, complex, str, bytes)


class Seen(NamedTuple):
    name: str
    digest: Any
    # An array, or what seeds a generator. Other numbers and strings are as likely to be counters,
    # times or paths, and are followed only from an array that they lead to.
    firm: bool
    library: str = ""  # whose array it is

    @property
    def is_value(self) -> bool:
        """Whether the test recorded it, or asserted on it."""
        return self.name.startswith("value ")


class Step(NamedTuple):
    """An op, or a statement of the user's that has just ended."""

    place: Place
    seen: tuple[Seen, ...]  # an op's outputs, or all that the statement names
    computes: bool = True
    is_op: bool = False
    inputs: tuple[Any, ...] = ()  # digests of an op's inputs that no traced op made
    makers: tuple[int, ...] = ()  # the steps that made its other inputs
    draws: bool = False  # an op that was given a generator
    hides: bool = False  # a statement that may send what it sees out of our sight
    flows: tuple[Flow, ...] = ()  # a statement's variables
    has_set: bool = False  # a statement that names a set, or makes one


class Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []  # once it is finished
        self.kept: dict[object, Leaf] = {}  # by digest
        self.is_full = False
        self.elements_read = 0  # by `look`
        self._notes: list[Step | OpNote] = []
        self._kept_bytes = 0
        self._libraries: dict[type, Library] = {}  # the one that digests each type of array

    def add(self, note: Step | OpNote) -> int:
        """Returns the step's number. An op's is made later, which is faster than between ops."""
        if not self.is_full:
            self._notes.append(note)
            self.is_full = len(self._notes) >= _MOST_STEPS
        return len(self._notes) - 1

    def finish(self) -> None:
        """Once the run is over. It also fetches the digests that were made on a device."""
        notes, self._notes = self._notes, []
        self._libraries.clear()  # a fresh process pickles its trace, and these hold modules
        self.steps = list(map(_finished, notes))

    def measure(self, array: Any) -> Any:
        """A digest. "" if the array cannot be read."""
        try:
            if (library := self._libraries.get(type(array))) is not None:
                return library.digest(array)
            for library in (libraries := registry.loaded()):
                if (digest := library.digest(array)) is not None:
                    self._libraries[type(array)] = library
                    return digest
            return " ".join(self._of_raw(raw) for _, raw, *_ in flatten("", array, libraries))
        except Exception:
            return ""

    def _of_raw(self, raw: Raw) -> str:
        digest = f"{raw.dtype}{list(raw.shape)} {raw.digest()}"
        if raw.spread:
            return digest
        if digest not in self.kept and self._kept_bytes + len(raw.data) <= _KEPT_BYTES:
            self._kept_bytes += len(raw.data) + 500  # with the leaf itself
            data = bytes(raw.data)
            self.kept[digest] = Leaf(raw.dtype, raw.shape, digest, data, from_gpu=raw.from_gpu)
        return digest

    def look(self, name: str, value: Any, *, objects: bool = True) -> Iterator[Seen]:
        """Each array in a variable, and its other contents as one. `objects`: in attributes too."""
        scalars: list[object] = []
        for path, item in islice(contents(name, value, objects, set()), _MOST_ITEMS):
            if type(item) in _SCALARS:
                scalars.append(item)
            else:
                self.elements_read += _size(item)
                yield Seen(path, self.measure(item), True, type(item).__module__.partition(".")[0])
        if len(scalars) == 1 and type(scalars[0]) is float:  # as from `item()`: keep its size too
            yield Seen(name, self.measure(scalars[0]), False)
        elif scalars:
            yield Seen(name, _of_scalars(scalars), False)

    def look_at_generator(self, name: str, value: Any) -> Iterator[Seen]:
        if (state := generator_state(value)) is not None:
            yield Seen(name, state, True)


def _finished(note: Step | OpNote) -> Step:
    if isinstance(note, Step):
        seen = (each._replace(digest=resolved(each.digest)) for each in note.seen)
        return note._replace(seen=tuple(seen))
    place, makers, inputs, outputs, draws = note
    made = tuple(Seen(f"out{n}", resolved(each), True) for n, each in enumerate(outputs))
    return Step(place, made, True, True, tuple(map(resolved, inputs)), tuple(makers), draws)


def generator_state(value: object) -> object:
    states = (library.generator_state(value) for library in registry.loaded())
    return next((comparable(state) for state in states if state is not None), None)


def scalars_in(values: Sequence[object]) -> int:
    """A digest of the numbers and strings in them, and in their attributes."""
    parts = [attributes(x) if _is_plain_object(x) and not is_array(x) else {} for x in values]
    found = islice(contents("", [*values, *parts], False, set()), _MOST_ITEMS)
    return _of_scalars(item for _, item in found if type(item) in _SCALARS)


def _of_scalars(scalars: Iterable[object]) -> int:
    return xxhash.xxh3_64_intdigest(ascii(list(map(_spelled, scalars))).encode())


def _size(array: Any) -> int:
    try:
        return int(math.prod(array.shape))
    except Exception:  # a ragged or symbolic one
        return 0


def _spelled(scalar: Any) -> object:
    return hex(scalar) if type(scalar) is int else scalar  # a huge one has no decimal form


def is_array(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "dtype") and hasattr(kind, "shape") and not issubclass(kind, type)


def contents(
    path: str, value: Any, objects: bool, visited: set[int], depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """The arrays and scalars in a value. Of an object's attributes, only the arrays count."""
    if type(value) in _SCALARS or is_array(value):
        yield path, value
        return
    if id(value) in visited or depth >= _DEEPEST or len(visited) > _MOST_ITEMS:
        return
    visited.add(id(value))
    parts: Iterator[tuple[object, Any]]
    if issubclass(type(value), dict):  # `isinstance` would run the code of a proxy object
        parts = ((key if type(key) in (str, int) else "", x) for key, x in dict.items(value))
    elif issubclass(type(value), list | tuple):
        parts = enumerate(_ends(value))
    elif objects and _is_plain_object(value):
        for name, part in list(attributes(value).items()):
            found = contents(f"{path}.{name}", part, objects, visited, depth + 1)
            yield from (each for each in found if is_array(each[1]))
        return
    else:
        return
    for key, part in list(islice(parts, _MOST_ITEMS)):
        yield from contents(f"{path}[{key!r}]", part, objects, visited, depth + 1)


def _ends(items: Any) -> Any:
    """A long list is known by its two ends, or a loop that appends would take quadratic time."""
    half = _MOST_ITEMS // 4
    return items if len(items) <= 2 * half else (*items[:half], *items[-half:])


def _is_plain_object(value: Any) -> bool:
    """Not code, nor a PyTorch module or optimizer, whose tensors are seen in their ops."""
    is_code = issubclass(type(value), type | ModuleType | FunctionType)
    package = type(value).__module__.partition(".")[0]
    is_known = package in ("_pytest", "pluggy", "pytest_gpudet", "torch")
    return not (is_code or is_known or hasattr(type(value), "named_parameters"))


def keys(trace: Trace) -> list[object]:
    """For each step, what is the same for its twin in another run, even if others are missing."""
    counts: Counter[object] = Counter()
    found: list[object] = []
    for step in trace.steps:
        kind = step.place.stack, step.is_op and step.place.op, step.place.phase, step.computes
        counts[kind] += 1
        found.append((kind, counts[kind]))
    return found
