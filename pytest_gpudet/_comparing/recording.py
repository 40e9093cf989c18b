"""Record a run as a graph, a chunk at a time, so that a long run takes no more memory."""

import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from pytest_gpudet._comparing.graph import NO_DIGEST, Chunk, Detail, Graph, Output, joined
from pytest_gpudet._comparing.lines import LineRecorder
from pytest_gpudet._comparing.sketches import COLUMNS, LENGTH, digest_from, digest_of, sketch
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.nodes import Argument, Edge, Site, Update
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._tracing.lines import follow
from pytest_gpudet._values.flatten import LIST_OF
from pytest_gpudet._values.recorder import Origin, Values

_CHUNK = 2048  # nodes
_RECENT = 2**15  # digests are remembered for at least this many nodes
_MOST_LISTED = 4096  # numbers of a list, each of which is then a result of its own
_PATH = re.compile(r"[\w.:/#() -]+(\[[\w.'/ -]{1,80}\]|\{\w+\}|[\w.#() ])*")


class Recording:
    """Is a `NodeLog`. It gives each chunk to `sink`, or else keeps them for `graph`."""

    def __init__(self, sink: Callable[[Chunk], object] | None = None) -> None:
        self._chunks: list[Chunk] = []
        self._sink = sink or self._chunks.append
        self._sites: dict[Site, int] = {}
        self._recent: dict[int, int] = {}  # nodes by digest
        self._older: dict[int, int] = {}
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self.count = 0
        self.hidden_by: set[str] = set()
        self._begin_chunk()

    def _begin_chunk(self) -> None:
        self._new_sites: list[Site] = []
        self._details: dict[Detail, int] = {}
        self._updates: list[Update] = []
        self._rows: list[tuple[int, int, int, int]] = []
        self._edges: list[Edge] = []
        self._sketches = np.empty((_CHUNK, COLUMNS))

    @contextmanager
    def watching(self, is_paused: Callable[[], bool]) -> Iterator[None]:
        """Records the ops and the lines that this thread runs within the block."""

        def is_idle() -> bool:
            return is_paused() or not self.is_ours()

        task = OpTask(is_idle, nodes=self, hidden_by=self.hidden_by)
        with ExitStack() as stack:
            stack.callback(self.flush)
            stack.enter_context(registry.overlay("watch the ops of", lambda x: x.watch_ops(task)))
            stack.callback(follow(LineRecorder(self).enter, is_idle))
            yield

    def is_ours(self) -> bool:
        """A forked child, as a loader's worker is, inherits all our hooks."""
        return os.getpid() == self._pid and threading.get_ident() == self._thread

    def find(self, digest: int) -> int | None:
        """Returns the latest node with a digest, if that was made recently."""
        node = self._recent.get(digest)
        return self._older.get(digest) if node is None else node

    def find_or_add(self, site: Site, raw: Raw | None, edges: Sequence[Edge] = ()) -> int:
        digest = NO_DIGEST if raw is None else digest_of(raw)
        node = None if raw is None else self.find(digest)
        return self.add(site, raw, edges, (), digest) if node is None else node

    def add(
        self,
        site: Site,
        raw: Raw | None,
        edges: Sequence[Edge],
        arguments: tuple[Argument, ...],
        digest: int = NO_DIGEST,
    ) -> int:
        node, row = self.count, self._sketches[len(self._rows)]
        if not self.is_ours():
            return 0
        if raw is None:
            detail = Detail("", (), arguments)
            row[:] = 0
            row[LENGTH] = np.nan
        else:
            detail, digest = Detail(raw.dtype, raw.shape, arguments), digest or digest_of(raw)
            sketch(raw, row)
            self._recent[digest] = node
        if (number := self._sites.get(site)) is None:
            number = self._sites[site] = len(self._sites)
            self._new_sites.append(site)
        details = self._details
        self._rows.append((number, details.setdefault(detail, len(details)), digest, len(edges)))
        self._edges += edges
        self.count += 1
        if len(self._rows) == _CHUNK:
            self.flush()
        return node

    def add_update(self, update: Update) -> None:
        if self.is_ours():
            self._updates.append(update._replace(end=self.count))
            self.flush()  # so that a crash loses no step that has ended

    def flush(self) -> None:
        if not (self._rows or self._updates) or not self.is_ours():
            return
        site, detail, digest, counts = np.array(self._rows, np.uint64).reshape(-1, 4).T
        inputs, views = np.array(self._edges, np.int64).reshape(-1, 2).T
        counts = counts.astype(np.uint32)
        back = np.repeat(np.arange(self.count - len(site), self.count), counts) - inputs
        sketches = self._sketches[: len(site)].copy()
        # A sketch is no better than its elements, and the digits that it lacks take no room.
        is_double = np.array([x.dtype.endswith(("64", "128")) for x in self._details], bool)
        sketches.view(np.uint64)[~is_double[detail]] &= np.uint64(2**64 - 2**24)
        chunk = Chunk(
            self._new_sites,
            list(self._details),
            self._updates,
            site.astype(np.uint32),
            detail.astype(np.uint32),
            digest,
            counts,
            sketches,
            back.astype(np.uint32),
            views.astype(np.uint32),
        )
        self._begin_chunk()
        if len(self._recent) > _RECENT:
            self._older, self._recent = self._recent, {}
        self._sink(chunk)

    def graph(self, outputs: Sequence[Output] = ()) -> Graph:
        """Returns all that was recorded, if no sink has taken it."""
        self.flush()
        return replace(joined(self._chunks), outputs=outputs, hidden_by=frozenset(self.hidden_by))


def outputs_of(values: Values) -> list[Output]:
    """Makes results of a run's values. A step's parameters are in its graph already."""
    found = []
    for key, leaf in values.items():
        if leaf.origin is Origin.STEPPED:
            continue
        name = str(key)
        if leaf.origin >= Origin.CHECKED and not _PATH.fullmatch(name):  # it quotes the source
            name = f"operand {zlib.crc32(name.encode('utf-8', 'replace')):08x}"
        output = Output(name, leaf.dtype, leaf.shape, digest_from(leaf.dtype, leaf.digest), None)
        if leaf.origin >= Origin.CHECKED:
            output = output._replace(standing="held" if leaf.origin is Origin.HELD else "checked")
        if leaf.data is None:
            found.append(output)
        elif leaf.dtype == f"{LIST_OF}float64" and len(leaf.data) <= 8 * _MOST_LISTED:
            for number, item in enumerate(np.frombuffer(leaf.data, np.float64)):
                raw = Raw("float64", (), item.tobytes())
                own = Output(f"{name}[{number}]", raw.dtype, (), digest_of(raw), _sketch(raw))
                found.append(own._replace(standing=output.standing))
        else:
            found.append(output._replace(sketch=_sketch(Raw(leaf.dtype, leaf.shape, leaf.data))))
    return found


def _sketch(raw: Raw) -> list[float] | None:
    sketch(raw, row := np.empty(COLUMNS))
    return None if np.isnan(row[LENGTH]) else row.tolist()
