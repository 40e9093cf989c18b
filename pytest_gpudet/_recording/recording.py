"""Record a run as a graph, a chunk at a time, so that a long run takes no more memory."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.nodes import INEXACT, Argument, Edge, Plan, Site, Update
from pytest_gpudet._libraries.ops import UNFOLLOWED, OpTask
from pytest_gpudet._libraries.sketches import LENGTH, NO_ROWS, UNKNOWN, Summary, completed, gaps
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._patching.following import follow
from pytest_gpudet._recording.arrays import ArrayRecorder
from pytest_gpudet._recording.graph import NO_DIGEST, Chunk, Detail, Graph, Output, joined
from pytest_gpudet._recording.outputs import Outputs

STORED_ROWS, _ROWS_AT_HAND = 64, 2**31  # the most row keys of an array: on disk, and in memory
_CHUNK = 2048  # nodes
_BATCH = 256  # nodes whose small arrays are sketched together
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
        self.outputs = Outputs(self)
        self.last_taken = -1  # the latest node that left its library
        self._chunks: list[Chunk] = []
        self._sink = sink or self._chunks.append
        self._most_rows = _ROWS_AT_HAND if plan.is_at_hand else STORED_ROWS
        self._sites: dict[Site, int] = {}
        self._recent: dict[int, int] = {}  # nodes by digest
        self._older: dict[int, int] = {}
        self._rounded: set[int] = set()  # the digests of nodes whose exact and real values differ
        self._numbers: dict[float, int] = {}
        self._last_site = Site(Place(None))
        self.is_inherited = False  # by a forked child, such as a loader's worker
        self._thread = threading.get_ident()
        _live.add(self)
        self._begin_chunk()

    def _begin_chunk(self) -> None:
        self._new_sites: list[Site] = []
        self._details: dict[Detail, int] = {}
        self._updates: list[Update] = []
        # Flat lists of numbers, since lasting tuples would set off the garbage collector.
        self._numbered: list[int] = []  # each node's site, detail, digest and count of edges
        self._edges: list[int] = []
        self._waiting: list[Summary] = []  # of the latest nodes, which may still lack sketches
        self._sketches: list[Any] = []  # each node's real one, and then its exact one
        self._rows: list[Any] = []
        self._mean_errors: list[float] = []
        self._noises: list[float] = []

    @contextmanager
    def watching(self, is_paused: Callable[[], bool]) -> Iterator[None]:
        """Record the ops and the lines that this thread runs within the block."""

        def is_idle() -> bool:
            return is_paused() or not self.is_ours()

        def watch(library: Library) -> Undo | None:
            try:
                return library.watch_ops(task)
            except Exception:  # an unsupported version of the library, whose ops we cannot see
                self.hidden_by.add(UNFOLLOWED)
                raise

        task, lines = OpTask(is_idle, nodes=self, hidden_by=self.hidden_by), ArrayRecorder(self)
        with ExitStack() as stack:
            stack.callback(self.flush)
            stack.callback(self.lookups.clear)
            stack.callback(lines.undo_nudges)
            stack.enter_context(registry.overlay("watch the ops of", watch))
            stack.callback(follow(lines.enter, is_idle))
            yield

    def is_ours(self) -> bool:
        """Whether this is the process and the thread that is being recorded."""
        return not self.is_inherited and threading.get_ident() == self._thread

    def find(self, digest: int) -> int | None:
        """Return the latest node with a digest, if that was made recently."""
        return self._recent.get(digest, self._older.get(digest))

    def add_input(self, site: Site, summary: Summary | None, edges: Sequence[Edge] = ()) -> int:
        if summary is None or (node := self.find(summary.digest)) is None:
            return self.add(site, summary, edges)
        [summary] = completed([summary])
        if summary.mean_error:
            return self.add(site, summary, edges)
        self._complete_summaries()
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
        node, details = self.count, self._details
        if summary is None:
            summary = _UNREAD
        else:
            self._recent[summary.digest] = node
        if (number := self._sites.get(site)) is None:
            number = self._sites[site] = len(self._sites)
            self._new_sites.append(site)
        detail = details.setdefault(Detail(summary.dtype, summary.shape, arguments), len(details))
        self._numbered += number, detail, summary.digest, len(edges)
        for edge in edges:
            self._edges += edge
        self._waiting.append(summary)
        self._noises.append(noise)
        self._last_site = site
        self.count += 1
        if len(self._noises) == _CHUNK:
            self.flush()
        elif len(self._waiting) == _BATCH or len(summary.rows) > self._most_rows:
            self._complete_summaries()
        return node

    def _complete_summaries(self) -> None:
        for summary in completed(self._waiting):
            (self._rounded.add if summary.mean_error else self._rounded.discard)(summary.digest)
            if len(rows := summary.rows) > self._most_rows:  # both runs then keep the same rows
                rows = np.partition(rows, self._most_rows)[: self._most_rows].copy()
            self._sketches += summary.sketch, summary.exact
            self._rows.append(rows)
            self._mean_errors.append(summary.mean_error)
        self._waiting.clear()

    def add_update(self, update: Update) -> None:
        if self.is_ours():
            self._updates.append(update._replace(end=self.count))
            self.flush()  # so that a crash loses no step that has ended

    def note_taken(self, node: int, summary: Summary, exact: Callable[[], Any]) -> None:
        self.last_taken = node
        self.outputs.note_taken(node, summary, exact)

    def note_whole(self, digest: int, node: int, summary: Summary, elements: Any) -> None:
        self.outputs.note_whole(digest, node, summary, elements)

    def add_model_output(self, name: str, node: int, dtype: str, shape: tuple[int, ...]) -> None:
        self.outputs.add_model_output(name, node, dtype, shape)

    def note_number(self, number: float, node: int) -> None:
        self._numbers.pop(number, None)
        self._numbers[number] = node
        if len(self._numbers) > _RECENT_NUMBERS:
            del self._numbers[next(iter(self._numbers))]

    def is_rounded_number(self, node: int) -> bool:
        return node in self._numbers.values()

    def number_behind(self, number: float, place: Place) -> int | None:
        if not self._numbers or (node := self._numbers.get(number)) is not None:
            return self._numbers.get(number)
        node, site = next(reversed(self._numbers.values())), self._last_site
        is_on_this_line = node == self.count - 1 and site.place.stack == place.stack
        return node if is_on_this_line else None  # as in `x / (norm.item() + eps)`

    def flush(self) -> None:
        if not (self._numbered or self._updates) or not self.is_ours():
            return
        self._complete_summaries()
        site, detail, digest, counts = np.array(self._numbered, np.uint64).reshape(-1, 4).T
        inputs, views = np.array(self._edges, np.int64).reshape(-1, 2).T
        counts = counts.astype(np.uint32)
        back = np.repeat(np.arange(self.count - len(site), self.count), counts) - inputs
        real, exact = (np.array(self._sketches[n::2]).reshape(-1, len(UNKNOWN)) for n in (0, 1))
        measures = _measures(real, exact, self._mean_errors, self._noises)
        # Zero the bits that are beyond the elements' own precision, so that they compress away.
        is_wide = np.array([not x.dtype.endswith(("t16", "t32")) for x in self._details], bool)
        real.view(np.uint64)[~is_wide[detail]] &= np.uint64(2**64 - 2**24)
        chunk = Chunk(
            self._new_sites,
            list(self._details),
            self._updates,
            site.astype(np.uint32),
            detail.astype(np.uint32),
            digest,
            counts,
            real,
            back.astype(np.uint32),
            views.astype(np.uint32),
            exact,
            measures,
            np.array([len(each) for each in self._rows], np.uint32),
            np.concatenate([NO_ROWS, *self._rows]),
        )
        self._begin_chunk()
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


def _measures(real: Any, exact: Any, mean_errors: list[float], noises: list[float]) -> Any:
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(gaps(real, exact) / np.maximum(real, exact)[:, LENGTH], posinf=2.0)
        # The real sketch is summed in float32, whose rounding is no error of the array.
        errors[(np.array(mean_errors) == 0) & (errors < 2.0**-20)] = 0
        return np.array([np.minimum(errors, 2), mean_errors, noises], np.float32).T
