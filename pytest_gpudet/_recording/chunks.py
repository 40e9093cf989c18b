"""Turn nodes into the columns of a chunk, many at a time, which is far quicker than one by one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np

from pytest_gpudet._libraries.nodes import Argument, Edge, Site, Update
from pytest_gpudet._libraries.sketches import COLUMNS, LENGTH, Summary, gaps, measured
from pytest_gpudet._recording.graph import Chunk, Detail

CHUNK = 2048  # nodes


def numbering() -> dict[Any, int]:
    """Return a dictionary that gives each new key the next number."""
    return defaultdict(count().__next__)


class Draft:
    """The nodes of a chunk that is still being recorded."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        # An entry for each node. A lasting tuple for each would set off the garbage collector.
        self.sites: list[Site] = []
        self.arguments: list[tuple[Argument, ...]] = []
        self.noises: list[float] = []
        self.counts: list[int] = []  # of edges
        self.edges: list[Edge] = []
        self.updates: list[Update] = []
        # These are filled in by `measure`.
        self._dtypes: list[str] = []
        self._shapes: list[tuple[int, ...]] = []
        self._digests: list[int] = []
        self._real, self._exact = np.empty((2, CHUNK, COLUMNS))
        self._mean_errors = np.empty(CHUNK)
        self._rows: list[tuple[Any, Any]] = []  # some nodes, and a matrix of their keys

    def measure(self, summaries: Sequence[Summary]) -> Iterable[tuple[int, float]]:
        """Take the summaries of the next nodes, and return each one's digest and mean error."""
        first = len(self._digests)
        self._dtypes += [each.dtype for each in summaries]
        self._shapes += [each.shape for each in summaries]
        self._digests += [each.digest for each in summaries]
        for indices, (real, exact, mean_errors, rows) in measured(summaries):
            nodes = np.array(indices) + first
            self._real[nodes], self._exact[nodes] = real, exact
            self._mean_errors[nodes] = mean_errors
            if rows.shape[1] > self._most_rows:  # both runs then keep the same rows
                rows = np.partition(rows, self._most_rows)[:, : self._most_rows].copy()
            self._rows.append((nodes, rows))
        errors = self._mean_errors[first : len(self._digests)].tolist()
        return zip(self._digests[first:], errors, strict=True)

    def chunk(self, sites: dict[Site, int], end: int) -> Chunk:
        """`sites` is the run's `numbering` of them, and `end` its count of nodes so far."""
        size, known_sites, numbers = len(self.sites), len(sites), numbering()
        site = _looked_up(sites, self.sites)
        detail = _looked_up(numbers, zip(self._dtypes, self._shapes, self.arguments, strict=True))
        details = list(map(Detail._make, numbers))
        counts = np.array(self.counts, np.uint32)
        inputs, views = np.fromiter(chain.from_iterable(self.edges), np.int64).reshape(-1, 2).T
        back = np.repeat(np.arange(end - size, end), counts) - inputs
        real, exact = self._real[:size].copy(), self._exact[:size].copy()
        measures = _measures(real, exact, self._mean_errors[:size], self.noises)
        # Zero the bits that are beyond the elements' own precision, so that they compress away.
        is_wide = np.array([not x.dtype.endswith(("t16", "t32")) for x in details], bool)
        real.view(np.uint64)[~is_wide[detail]] &= np.uint64(2**64 - 2**24)
        return Chunk(
            list(islice(reversed(sites), len(sites) - known_sites))[::-1],
            details,
            self.updates,
            site,
            detail,
            np.array(self._digests, np.uint64),
            counts,
            real,
            back.astype(np.uint32),
            views.astype(np.uint32),
            exact,
            measures,
            *self._rows_in_order(),
        )

    def _rows_in_order(self) -> tuple[Any, Any]:
        """Return the number of each node's row keys, and all of those keys."""
        counts = np.zeros(len(self.sites), np.uint32)
        for nodes, rows in self._rows:
            counts[nodes] = rows.shape[1]
        starts = np.cumsum(counts, dtype=np.int64) - counts
        keys = np.empty(counts.sum(), np.uint32)
        for nodes, rows in self._rows:
            keys[starts[nodes, None] + np.arange(rows.shape[1])] = rows
        return counts, keys


def _looked_up(numbers: dict[Any, int], keys: Iterable[object]) -> Any:
    return np.fromiter(map(numbers.__getitem__, keys), np.uint32)


def _measures(real: Any, exact: Any, mean_errors: Any, noises: list[float]) -> Any:
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(gaps(real, exact) / np.maximum(real, exact)[:, LENGTH], posinf=2.0)
        # The real sketch is summed in float32, whose rounding is no error of the array.
        errors[(mean_errors == 0) & (errors < 2.0**-20)] = 0
        return np.array([np.minimum(errors, 2), mean_errors, noises], np.float32).T
