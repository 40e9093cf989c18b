"""Build a trace while the run goes: read its arrays and variables, and note its steps."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, cast

import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Raw
from pytest_gpudet._libraries.ops import OpNote, resolved
from pytest_gpudet._patching.statements import anchor, attributes
from pytest_gpudet._tracing.trace import UNREAD, Reading, Step, Summary, Trace
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.recorder import Leaf, comparable
from pytest_gpudet._values.walk import CODE, SCALARS, TOOLS, is_array, package_of, walk

_MOST_STEPS = 200_000
_MOST_ITEMS, _DEEPEST = 256, 4  # of one variable's containers and attributes
_KEPT_BYTES = 16 * 2**20  # of arrays, by which to judge the size of a difference


class TraceBuilder:
    def __init__(self) -> None:
        self.is_full = False
        self.elements_read = 0  # by `read`
        self._notes: list[Step | OpNote] = []
        self._kept: dict[Summary, Leaf] = {}
        self._kept_bytes = 0
        self._libraries: dict[type, Library] = {}  # the one that digests each type of array

    def add(self, note: Step | OpNote) -> int:
        """Returns the step's number. An op's is made later, which is faster than between ops."""
        if not self.is_full:
            self._notes.append(note)
            self.is_full = len(self._notes) >= _MOST_STEPS
        return len(self._notes) - 1

    def build(self) -> Trace:
        """Makes the trace once the run is over, and fetches the digests that a device has made."""
        anchors = functools.cache(lambda stack: tuple(map(anchor, stack)))
        return Trace(tuple(_step(each, anchors) for each in self._notes), self._kept, self.is_full)

    def measure(self, array: Any) -> Summary:
        """Summarizes an array. Until `build`, the digest may be a function that fetches it."""
        try:
            for library in [x] if (x := self._libraries.get(type(array))) else registry.loaded():
                if (digest := library.digest(array)) is not None:
                    self._libraries[type(array)] = library
                    return Summary(_name(array.dtype), tuple(array.shape), cast(int, digest))
            found = [self._of_raw(raw) for _, raw, *_ in flatten("", array, registry.loaded())]
            return found[0] if len(found) == 1 else Summary("parts", (), repr(found))
        except Exception:
            return UNREAD

    def _of_raw(self, raw: Raw) -> Summary:
        summary = Summary(raw.dtype, raw.shape, digest := raw.digest())
        is_new = not raw.spread and summary not in self._kept
        if is_new and self._kept_bytes + len(raw.data) <= _KEPT_BYTES:
            self._kept_bytes += len(raw.data) + 500  # with the leaf itself
            data = bytes(raw.data)
            self._kept[summary] = Leaf(raw.dtype, raw.shape, digest, data, from_gpu=raw.from_gpu)
        return summary

    def read(self, name: str, value: Any, *, objects: bool = True) -> Iterator[Reading]:
        """Reads each array in a variable, and its scalars as one. `objects`: in attributes too."""
        scalars: list[object] = []
        for path, item in contents(name, value, objects=objects):
            if type(item) in SCALARS:
                scalars.append(item)
            else:
                self.elements_read += _size(item)
                yield Reading(path, self.measure(item), True, package_of(type(item)))
        if len(scalars) == 1 and type(scalars[0]) is float:  # as from `item()`: keep its size too
            yield Reading(name, self.measure(scalars[0]), False)
        elif scalars:
            yield Reading(name, Summary("scalars", (), _of_scalars(scalars)), False)


@functools.cache
def _name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def _step(note: Step | OpNote, anchors: Callable[[tuple[str, ...]], tuple[str, ...]]) -> Step:
    if isinstance(note, Step):
        readings = tuple(x._replace(summary=_fetched(x.summary)) for x in note.readings)
        return note._replace(readings=readings, anchors=anchors(note.place.stack))
    place, makers, inputs, outputs, draws = note
    made = tuple(Reading(f"out{n}", _fetched(each), True) for n, each in enumerate(outputs))
    given = tuple(map(_fetched, inputs))
    return Step(place, made, True, True, given, tuple(makers), draws, anchors=anchors(place.stack))


def _fetched(measure: object) -> Summary:
    if not isinstance(measure, Summary):
        return Summary("text", (), str(measure))
    if callable(measure.digest):
        return Summary(measure.dtype, measure.shape, str(resolved(measure.digest)))
    return UNREAD if measure.digest == "" else measure


def generator_state(value: object) -> Summary | None:
    """Summarizes the state of a random generator. Returns None for anything else."""
    states = (library.generator_state(value) for library in registry.loaded())
    return next((Summary("state", (), str(comparable(x))) for x in states if x is not None), None)


def scalars_in(values: Sequence[object]) -> int:
    """Digests the numbers and strings in some values, and in their attributes."""
    held = [attributes(x) for x in values if _is_plain_object(x) and not is_array(x)]
    found = contents("", [*values, *held], objects=False)
    return _of_scalars(item for _, item in found if type(item) in SCALARS)


def _of_scalars(scalars: Iterable[Any]) -> int:
    spelled = [hex(x) if type(x) is int else x for x in scalars]  # a huge one has no decimal form
    return xxhash.xxh3_64_intdigest(ascii(spelled).encode())


def _size(array: Any) -> int:
    try:
        return int(math.prod(array.shape))
    except Exception:  # a ragged or symbolic one
        return 0


def contents(name: str, value: Any, *, objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields the arrays and scalars in a variable. Of objects' attributes, only arrays count."""
    found = walk(
        name, value, lambda x: objects and _is_plain_object(x), depth=_DEEPEST, most=_MOST_ITEMS
    )
    wanted = (x for x in found if is_array(x.value) or (type(x.value) in SCALARS and not x[2]))
    return (each[:2] for each in islice(wanted, _MOST_ITEMS))


def _is_plain_object(value: Any) -> bool:
    """Tells data from code, and from PyTorch's modules, whose tensors are seen in their ops."""
    kind = type(value)
    is_known = issubclass(kind, (*CODE, set, frozenset)) or package_of(kind) in (*TOOLS, "torch")
    return not (is_known or hasattr(kind, "named_parameters"))
