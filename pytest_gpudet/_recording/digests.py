"""Record a run with digests only, to compare it with another run of the same code.

Nothing waits for a GPU, since that could hide the race that is being looked for.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Raw
from pytest_gpudet._libraries.nodes import Argument, Edge, Plan, Site
from pytest_gpudet._libraries.sketches import UNKNOWN, Summary
from pytest_gpudet._recording.contents import digest
from pytest_gpudet._recording.graph import NO_DIGEST, Chunk, Graph
from pytest_gpudet._recording.recording import Recording
from pytest_gpudet._values.flatten import flatten
from pytest_gpudet._values.recorder import Leaf

NO_TURN = -1  # of a node that no recorded statement made
_MOST_NODES, _MOST_QUEUED = 1_000_000, 2048
_KEPT_BYTES = 16 * 2**20  # of arrays, by which to judge the size of a difference


class Trace(NamedTuple):
    graph: Graph
    statement: Sequence[int]  # for each node, that of the statement that made it, or `NO_TURN`
    kept: Mapping[int, Any]  # some of the arrays themselves, by their digests
    is_cut_short: bool  # the run made more nodes than a trace holds


def summary(dtype: str, shape: tuple[int, ...], digest: int) -> Summary:
    return Summary(dtype, shape, digest, UNKNOWN, UNKNOWN)


class DigestRecording(Recording):
    """Any thread may add to it, so that it can also follow a pool's workers."""

    def __init__(self) -> None:
        super().__init__(Plan(is_exact=False, measure=self.measure), self._store)
        self.turn = NO_TURN  # the one whose ops are running
        self.new_turn = itertools.count().__next__
        self.is_full = False
        self.kept: dict[int, Any] = {}
        self._kept_bytes = 0
        self._queued: list[tuple[Site, Summary | None, Sequence[Edge], tuple[Argument, ...]]] = []
        self._turns: list[int] = []  # for each node
        self._unfetched: dict[int, Callable[[], object]] = {}  # the digests that are on a device
        self._libraries: dict[type, Library] = {}  # the one that digests each type of array
        self._lock = threading.RLock()

    def is_ours(self) -> bool:
        return not self.is_inherited

    def _store(self, chunk: Chunk) -> None:
        unused = {name: getattr(chunk, name)[:0].copy() for name in ("sketch", "exact", "measures")}
        self._chunks.append(chunk._replace(**unused))

    def add_input(self, site: Site, summary: Summary | None, edges: Sequence[Edge] = ()) -> int:
        """Add a node even for bits that were seen before, so that both runs have one."""
        return self.add(site, summary, edges)

    def add(
        self,
        site: Site,
        summary: Summary | None,
        edges: Sequence[Edge] = (),
        arguments: tuple[Argument, ...] = (),
        noise: float = 0.0,
        *,
        turn: int | None = None,
    ) -> int:
        """Only queue the node. Storing many at once is quicker than storing one between ops."""
        with self._lock:
            if self.is_full:
                return 0
            self._queued.append((site, summary, edges, arguments))
            self._turns.append(self.turn if turn is None else turn)
            self.is_full = len(self._turns) >= _MOST_NODES
            if len(self._queued) >= _MOST_QUEUED:
                self._store_queued()
            return len(self._turns) - 1

    def _store_queued(self) -> None:
        queued, self._queued = self._queued, []
        for site, summary, edges, arguments in queued:
            if summary is not None and callable(summary.digest):
                self._unfetched[self.count] = summary.digest
                summary = summary._replace(digest=NO_DIGEST)
            super().add(site, summary, edges, arguments)

    def measure(self, array: Any) -> Summary | None:
        """Summarize an array. Its digest may be a function that fetches it from a device."""
        try:
            for library in [x] if (x := self._libraries.get(type(array))) else registry.loaded():
                if (found := library.digest(array)) is not None:
                    self._libraries[type(array)] = library
                    if found == "":  # it cannot be read
                        return None
                    found = digest(found) if isinstance(found, str) else found
                    return summary(_name(array.dtype), tuple(array.shape), cast(int, found))
            parts = [self._of_raw(each.raw) for each in flatten("", array, registry.loaded())]
        except Exception:
            return None
        return parts[0] if len(parts) == 1 else summary("parts", (), digest([x[2] for x in parts]))

    def _of_raw(self, raw: Raw) -> Summary:
        bits = raw.dtype, raw.shape, raw.digest()
        is_new = (key := digest(bits)) not in self.kept and not raw.spread
        if is_new and self._kept_bytes + len(raw.data) <= _KEPT_BYTES:
            self._kept_bytes += len(raw.data) + 500  # with the leaf itself
            self.kept[key] = Leaf(*bits, bytes(raw.data), from_gpu=raw.from_gpu)
        return summary(raw.dtype, raw.shape, key)

    def trace(self) -> Trace:
        """Return the trace once the run is over. This waits for the digests on the devices."""
        with self._lock:
            self._store_queued()
            graph = self.graph()
        for node, fetch in self._unfetched.items():
            graph.digest[node] = digest(fetch())
        ends = (node for node in range(len(graph)) if graph.site_of(node).role == "statement")
        statements = {self._turns[node]: node for node in ends}
        made_by = [statements.get(turn, NO_TURN) for turn in self._turns[: len(graph)]]
        return Trace(graph, made_by, self.kept, self.is_full)


@functools.cache
def _name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]
