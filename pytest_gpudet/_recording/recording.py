"""Record a run as a graph, a chunk at a time, so that a long run takes no more memory."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.digests import digest_of_bytes
from pytest_gpudet._libraries.nodes import INEXACT, Argument, Edge, Plan, Site, Update
from pytest_gpudet._libraries.ops import UNFOLLOWED, OpTask
from pytest_gpudet._libraries.sketches import UNKNOWN, Summary, floats, has_error
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.following import follow
from pytest_gpudet._recording.arrays import ArrayRecorder
from pytest_gpudet._recording.chunks import CHUNK, Draft, numbering
from pytest_gpudet._recording.graph import NO_DIGEST, Chunk, Graph, Output, joined
from pytest_gpudet._recording.outputs import Outputs
from pytest_gpudet._values.limits import FEW

STORED_ROWS, _ROWS_AT_HAND = 64, 2**31  # the most row keys of an array: on disk, and in memory
_MOST_HELD = 2**19  # bytes of real values and row keys that wait to be measured together
_RECENT = 2**15  # digests are remembered for at least this many nodes
_RECENT_NUMBERS = 64
_UNREAD = Summary("", (), NO_DIGEST, UNKNOWN, UNKNOWN)

_live: "weakref.WeakSet[Recording]" = weakref.WeakSet()


def _disown_all() -> None:
    for each in _live:
        each.is_inherited = True


if hasattr(os, "register_at_fork"):  # asking for the process id at each op would take longer
    os.register_at_fork(after_in_child=_disown_all)


class Recording:
    """A `NodeLog` that gives each chunk to `sink`, or else keeps the chunks for `graph`."""

    def __init__(self, plan: Plan, sink: Callable[[Chunk], object] | None = None) -> None:
        self.plan, self.count = plan, 0
        self.hidden_by: set[str] = set()
        self.lookups: list[Callable[[Any, Place], int | None]] = []
        self.outputs, self.lines = Outputs(self), ArrayRecorder(self)
        self.taken: deque[int] = deque(maxlen=_RECENT_NUMBERS)
        self._chunks: list[Chunk] = []
        self._sink = sink or self._chunks.append
        self._most_rows = _ROWS_AT_HAND if plan.is_at_hand else STORED_ROWS
        self._sites: dict[Site, int] = numbering()
        self._recent: dict[int, int] = {}  # nodes by digest
        self._older: dict[int, int] = {}
        self._rounded: set[int] = set()  # the digests of nodes whose exact and real values differ
        self.rounded_numbers: dict[float, int] = {}
        self._last_site = Site(Place(None))
        self.is_inherited = False  # by a forked child, such as a loader's worker
        self._thread = threading.get_ident()
        _live.add(self)
        self._draft = Draft(self._most_rows)
        self._waiting: list[Summary] = []  # of the latest nodes, which the draft has not measured
        self._held = 0  # bytes in those

    @contextmanager
    def watching(self, is_paused: Callable[[], bool]) -> Iterator[None]:
        """Record the ops and the lines that this thread runs within the block."""

        def is_idle() -> bool:
            return is_paused() or self.count > self.plan.last or not self.is_ours()

        def watch(library: Library) -> Undo | None:
            try:
                return library.watch_ops(task)
            except Exception:  # an unsupported version of the library, whose ops we cannot see
                self.hidden_by.add(UNFOLLOWED)
                raise

        task = OpTask(is_idle, nodes=self, hidden_by=self.hidden_by)
        with ExitStack() as stack:
            stack.callback(self.flush)
            stack.callback(self.lookups.clear)
            stack.callback(self.lines.undo_nudges)
            stack.enter_context(registry.overlay("watch the ops of", watch))
            stack.callback(follow(self.lines.enter, is_idle))
            yield

    def is_ours(self) -> bool:
        """Whether this is the process and the thread that is being recorded."""
        return not self.is_inherited and threading.get_ident() == self._thread

    def find(self, digest: int) -> int | None:
        """Return the latest node with a digest, if that was made recently."""
        return self._recent.get(digest, self._older.get(digest))

    def find_widened(self, array: Any, digest: int) -> int | None:
        if self.find(digest) is not None:
            return None
        for narrow in _halved(array):
            self._measure_waiting()
            if narrow in self._rounded and (node := self.find(narrow)) is not None:
                self._recent[digest] = node
                return node
        return None

    def add_input(self, site: Site, summary: Summary | None, edges: Sequence[Edge] = ()) -> int:
        if summary is None or (node := self.find(summary.digest)) is None or has_error(summary):
            return self.add(site, summary, edges)
        self._measure_waiting()
        if summary.digest not in self._rounded:
            return node
        if not any(size > 1 for size in summary.shape):  # single numbers are equal by chance
            return self.add(site, summary, edges)
        return self.add(site._replace(role="view"), summary, [(node, 0)], noise=INEXACT)

    def add(
        self,
        site: Site,
        summary: Summary | None,
        edges: Sequence[Edge] = (),
        arguments: tuple[Argument, ...] = (),
        noise: float = 0.0,
    ) -> int:
        if not self.is_ours():
            return 0
        node, draft = self.count, self._draft
        if summary is None:
            summary = _UNREAD
        else:
            self._recent[summary.digest] = node
        draft.sites.append(site)
        draft.arguments.append(arguments)
        draft.noises.append(noise)
        draft.counts.append(len(edges))
        draft.edges += edges
        self._waiting.append(summary)
        self._held += len(summary.copies[0]) if summary.copies else summary.rows.nbytes
        self._last_site = site
        self.count += 1
        if len(draft.sites) == CHUNK:
            self.flush()
        elif self._held > _MOST_HELD:
            self._measure_waiting()
        return node

    def _measure_waiting(self) -> None:
        for digest, mean_error in self._draft.measure(self._waiting):
            (self._rounded.add if mean_error else self._rounded.discard)(digest)
        self._waiting, self._held = [], 0

    def add_update(self, update: Update) -> None:
        if self.is_ours():
            self._draft.updates.append(update._replace(end=self.count))
            self.flush()  # so that a crash loses no step that has ended

    def note_taken(self, node: int, summary: Summary, exact: Callable[[], Any]) -> None:
        self.taken.append(node)
        self.outputs.note_taken(node, summary, exact)

    def note_whole(self, digest: int, node: int, summary: Summary, elements: Any) -> None:
        self.outputs.note_whole(digest, node, summary, elements)

    def add_model_output(self, name: str, node: int, dtype: str, shape: tuple[int, ...]) -> None:
        self.outputs.add_model_output(name, node, dtype, shape)

    def note_number(self, number: float, node: int) -> None:
        self.rounded_numbers.pop(number, None)
        self.rounded_numbers[number] = node
        if len(self.rounded_numbers) > _RECENT_NUMBERS:
            del self.rounded_numbers[next(iter(self.rounded_numbers))]

    def is_rounded_number(self, node: int) -> bool:
        return node in self.rounded_numbers.values()

    def number_behind(self, number: float, place: Place) -> int | None:
        if not self.rounded_numbers or (node := self.rounded_numbers.get(number)) is not None:
            return self.rounded_numbers.get(number)
        node, site = next(reversed(self.rounded_numbers.values())), self._last_site
        is_on_this_line = node == self.count - 1 and site.place.stack == place.stack
        return node if is_on_this_line else None  # as in `x / (norm.item() + eps)`

    def flush(self) -> None:
        if not (self._draft.sites or self._draft.updates) or not self.is_ours():
            return
        self._measure_waiting()
        chunk = self._draft.chunk(self._sites, self.count)
        self._draft = Draft(self._most_rows)
        if len(self._recent) > _RECENT:
            self._older, self._recent = self._recent, {}
            self._rounded.intersection_update(self._older)
        self._sink(chunk)

    def files(self) -> set[str]:
        """Return the source files that the run's ops came through."""
        return {line.rpartition(":")[0] for site in self._sites for line in site.place.stack}

    def graph(self, outputs: Sequence[Output] = ()) -> Graph:
        """Return all that was recorded, if no sink has taken it."""
        self.flush()
        graph, hidden_by = joined(self._chunks), frozenset(self.hidden_by)
        return replace(graph, outputs=outputs, hidden_by=hidden_by, most_rows=self._most_rows)


def _halved(array: Any) -> Iterator[int]:
    """Yield the digest of a NumPy array in each half precision that holds it exactly."""
    if type(array) is not np.ndarray or array.dtype.char not in "fd" or array.size < FEW:
        return
    with np.errstate(all="ignore"):
        if (array.flat[:FEW].astype(np.float32).view(np.uint32) % 2**13).any():
            return  # neither has the last 13 bits of float32
        bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
        halves = {"bfloat16": (bits >> 16).astype(np.uint16), "float16": array.astype("f2", "C")}
    for dtype, half in halves.items():
        if np.array_equal(floats(half, dtype), array):
            yield digest_of_bytes(dtype, half)
