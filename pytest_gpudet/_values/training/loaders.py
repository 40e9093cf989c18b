"""Warn of a generator whose copies draw the same numbers in several workers, or in each epoch."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.training import Worker
from pytest_gpudet._patching.ownership import Owner, is_own, owner
from pytest_gpudet._patching.statements import attributes
from pytest_gpudet._values import channel

TOPIC = "draws"
_MOST_OBJECTS, _MOST_ITEMS = 5000, 200  # search limits, in total and for one container
_BATCHES = 8  # A worker is watched for this many batches.
_MARK = 32  # This many upcoming random bytes identify a generator's position.
_SEARCH = 2**22  # how many bytes of a random stream are searched for a later position
_PLAIN = (bool, int, float, str, bytes, type(None))


class Draws(NamedTuple):
    """What a worker drew from one generator, for the first batch that drew from it."""

    generator: str
    worker: Worker  # Its `holds` is emptied, so that it can be pickled.
    start: bytes
    end: bytes
    went_on: bool  # The generator advanced from `start`, and was not reseeded for an item.


def watch_worker(worker: Worker) -> Callable[[], object]:
    """In a worker, return a function that reports its draws after each batch."""
    streams = [_Stream(*each, worker._replace(holds=())) for each in _generators(worker.holds)]
    batches = iter(range(_BATCHES))

    def after_batch() -> None:
        if next(batches, None) is not None:
            streams[:] = [each for each in streams if not each.report()]

    return after_batch


class _Stream:
    def __init__(self, name: str, library: Library, generator: object, worker: Worker) -> None:
        self._name, self._worker = name, worker
        self._copy = partial(library.upcoming, generator)
        self._from_start = self._upcoming()
        self._start = self._last = self._from_start(_MARK)
        # Workers that shard the data themselves must shuffle it alike, so skip their first draw.
        self._moves_to_go = 1 if worker.has_indices else 2

    def _upcoming(self) -> Callable[[int], bytes]:
        upcoming = self._copy()
        assert upcoming is not None
        return upcoming

    def report(self) -> bool:
        """Report to the parent if the generator has advanced, and return whether it has."""
        now = self._upcoming()(_MARK)
        self._moves_to_go -= now != self._last
        self._last = now
        if self._moves_to_go:
            return False
        went_on = now in self._start + self._from_start(_SEARCH)
        channel.send(TOPIC, Draws(self._name, self._worker, self._start, now, went_on))
        return True


def _generators(roots: Iterable[object]) -> Iterator[tuple[str, Library, object]]:
    """Find the global generators and those reachable from the roots, nearest first."""
    libraries = registry.loaded()
    queue = deque[tuple[str, object]]((x.source.name, x.source) for x in libraries if x.source)
    queue += ((getattr(each, "__name__", type(each).__name__), each) for each in roots)
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen[id(value)] = value
        if library := next((each for each in libraries if each.upcoming(value)), None):
            yield name, library, value
        elif not str(type(value).__module__).startswith("pytest_gpudet"):
            queue += islice(_parts(name, value), _MOST_ITEMS)


def _parts(name: str, value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, list | tuple):
        yield from ((f"{name}[{n}]", each) for n, each in enumerate(value))
    elif issubclass(kind, dict):
        yield from ((f"{name}[{key!r}]", each) for key, each in dict.items(value))
    elif kind is MethodType:
        yield name, value.__self__
    elif kind is partial:
        yield from ((name, each) for each in (value.func, value.args, value.keywords))
    elif kind is FunctionType:
        yield "", sys.modules.get(value.__module__)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield variable, cell.cell_contents
    elif issubclass(kind, ModuleType):
        if owner(vars(value).get("__file__") or "<>") is Owner.USER:
            public = (each for each in vars(value).items() if not each[0].startswith("__"))
            yield from ((f"{value.__name__}.{key}", each) for key, each in public)
    else:
        cls = value if issubclass(kind, type) else kind
        yield from [(cls.__name__, cls), ("", sys.modules.get(cls.__module__))]
        if cls is not value or is_own(cls.__module__):
            yield from ((f"{name}.{key}", each) for key, each in attributes(value).items())


@contextmanager
def warning_of_shared_draws(heard: Iterable[Draws]) -> Iterator[None]:
    """Watch the workers that start within the block. By its end, `heard` must have their draws."""
    with registry.overlay("see the workers of", lambda x: x.watch_workers(watch_worker)):
        yield
    for warning in warnings(heard):
        problems.listener(warning)


def warnings(heard: Iterable[Draws]) -> Iterator[str]:
    """Yield a warning for each generator whose copies drew the same numbers."""
    groups: dict[object, list[Draws]] = {}
    for each in heard:
        groups.setdefault((each.worker.dataset, each.generator, each.start), []).append(each)
    found: dict[tuple[int, str], tuple[str, str]] = {}
    for group in groups.values():
        in_workers = _in_several_workers(group)
        in_epochs = len({each.worker.start for each in group if each.went_on}) > 1
        if in_workers or in_epochs:
            who = "its workers draw" if in_workers else "each epoch draws"
            more = ", and the same again in each epoch" if in_workers and in_epochs else ""
            found[group[0].worker.dataset, group[0].generator] = who, more
    for (_, generator), (who, more) in sorted(found.items()):
        yield (
            f"gpudet: in a DataLoader, {who} the same numbers from {generator}{more}. Every worker "
            "starts with an identical copy of that generator. Seed it in worker_init_fn, from "
            "torch.utils.data.get_worker_info().seed."
        )


def _in_several_workers(group: list[Draws]) -> bool:
    """Return True if several workers drew the same numbers.

    Workers load different items, so two that end in the same state were not seeded per item.
    """
    alike: dict[object, set[int]] = {}
    for each in group:
        key = each.worker.start, each.went_on or each.end
        alike.setdefault(key, set()).add(each.worker.number)
    return any(len(numbers) > 1 for numbers in alike.values())
