"""Turn a run's values into its results, each with the node that made it and its exact value."""

import math
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_gpudet._libraries import sketches
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.digests import digest_from, digest_of
from pytest_gpudet._libraries.nodes import Site
from pytest_gpudet._libraries.sketches import LENGTH, Summary
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.arrays import Log
from pytest_gpudet._recording.graph import NO_DIGEST, Output
from pytest_gpudet._values.flatten import LIST_OF
from pytest_gpudet._values.recorder import Leaf, Origin, Values

UNNAMED = "operand "  # begins the name of a result that has only a digest of its own name
_MOST_LISTED = 4096  # numbers of a list, each of which is then a result of its own
_MOST_TAKEN, _MOST_BYTES = 2**16, 2**28  # arrays that are remembered, and their exact values
_MOST_CALLS = 64  # of models, whose outputs are kept
_MASK_RATIO = 1000  # elements this much larger than 1, and than all the others, are a mask
_LOCAL = ".local_tensor"  # ends the name of a DTensor's shard
_PATH = re.compile(r"[\w.:/#() -]+(\[[\w.'/ -]{1,80}\]|\{\w+\}|[\w.#() ])*")


class Outputs:
    """Remembers the arrays that left their libraries, since a value is known only by its bits."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._taken: dict[int, list[int]] = {}  # nodes by digest
        self._exact: dict[int, Any] = {}  # by node
        self._bytes = 0
        self._wholes: dict[int, deque[Output]] = {}  # by the digest of this rank's shard
        self._returned: list[Output] = []
        self._calls: Counter[str] = Counter()

    def note_taken(self, node: int, summary: Summary, exact: Callable[[], Any]) -> None:
        nodes = self._taken[summary.digest] = self._taken.pop(summary.digest, [])
        if node not in nodes:
            nodes[:] = *nodes[-_MOST_CALLS:], node
        if len(self._taken) > _MOST_TAKEN:
            del self._taken[next(iter(self._taken))]
        if node not in self._exact and 8 * math.prod(summary.shape) <= _MOST_BYTES:
            self._exact[node] = exact()
            self._bytes += self._exact[node].nbytes
        while self._bytes > _MOST_BYTES or len(self._exact) > _MOST_TAKEN:
            self._bytes -= self._exact.pop(next(iter(self._exact))).nbytes

    def note_whole(self, digest: int, node: int, summary: Summary, elements: Any) -> None:
        whole = Output("", summary.dtype, summary.shape, summary.digest, None, node=node)
        if elements is not None:
            whole = _with_elements(whole, elements[0])._replace(exact=elements[1])
        self._wholes.setdefault(digest, deque()).append(whole)

    def add_model_output(self, name: str, node: int, dtype: str, shape: tuple[int, ...]) -> None:
        self._calls[name] += 1
        if (count := self._calls[name]) <= _MOST_CALLS:
            name += f" #{count}" if count > 1 else ""
            self._returned.append(Output(name, dtype, shape, NO_DIGEST, None, "returned", node))

    def of(self, values: Values) -> list[Output]:
        """Makes results of some values."""
        leaves = list(_outputs(values, is_at_hand=self._log.plan.is_at_hand))
        # Values are sorted by key, and their arrays were taken in each mapping's own order.
        order = sorted(range(len(leaves)), key=lambda each: leaves[each][2])
        nodes = dict(zip(order, self._nodes([leaves[n][0].digest for n in order]), strict=True))
        found = []
        for number, (output, raw, _) in enumerate(leaves):
            node = nodes[number]
            if node is None and raw is not None and raw.dtype.startswith(LIST_OF):
                node = self._joined(raw)
            exact = None if node is None else self._exact.get(node)
            unmasked = _unmasked_sketch(output.real if exact is None else exact)
            found.append(output._replace(node=node, exact=exact, unmasked=unmasked))
        # Equal shards, as those that are empty, are told apart by their order.
        for number, output in reversed(list(enumerate(found))):
            if output.name.endswith(_LOCAL) and (wholes := self._wholes.get(output.digest)):
                found[number] = wholes[-1]._replace(name=output.name, standing=output.standing)
                wholes.rotate()
        return named_as_wholes(found)

    def _nodes(self, digests: list[int]) -> Iterator[int | None]:
        """Equal bits, as of two losses in half precision, are told apart by their order."""
        queues = {x: deque(self._taken.get(x, [])[-n:]) for x, n in Counter(digests).items()}
        for digest in digests:
            yield queue[0] if (queue := queues[digest]) else self._log.find(digest)
            queue.rotate(-1)

    def _joined(self, raw: Raw) -> int | None:
        """Adds a node for a list of single numbers, if each of those has one."""
        if raw.shape[0] > _MOST_LISTED or sketches.elements_of(raw) is None:
            return None
        items = np.frombuffer(raw.data, np.uint8).reshape(raw.shape[0], -1)
        nodes = list(self._nodes([digest_of(Raw(raw.dtype, (), x)) for x in items]))
        if not all(each in self._exact for each in nodes):
            return None
        edges = [(each, 0) for each in nodes if each is not None]
        exact = np.concatenate([self._exact[each] for each, _ in edges])
        summary = sketches.summarize(raw, exact.astype(np.float64))
        node = self._log.add(Site(Place(None), "view"), summary, edges)
        self._exact[node], self._bytes = exact, self._bytes + exact.nbytes
        return node

    def of_models(self) -> list[Output]:
        return self._returned


def named_as_wholes(outputs: Sequence[Output]) -> list[Output]:
    """A DTensor is taken as a shape and a local tensor. As a result it is one array."""
    shapes = {f"{x.name.removesuffix(_LOCAL)}.shape" for x in outputs if x.name.endswith(_LOCAL)}
    return [x._replace(name=x.name.removesuffix(_LOCAL)) for x in outputs if x.name not in shapes]


def _outputs(values: Values, *, is_at_hand: bool) -> Iterator[tuple[Output, Raw | None, int]]:
    """Yields each result with its bytes, and its position in the order of recording."""
    for key, leaf in values.items():
        if leaf.is_incidental or leaf.origin is Origin.STEPPED:  # a step is in the graph already
            continue
        name = str(key)
        if leaf.origin >= Origin.CHECKED and not _PATH.fullmatch(name):  # it quotes the source
            name = f"{UNNAMED}{zlib.crc32(name.encode('utf-8', 'replace')):08x}"
        digest = digest_from(leaf.dtype, leaf.digest)
        output = Output(name, leaf.dtype, leaf.shape, digest, None)
        if leaf.is_doubtful:
            output = output._replace(standing="held" if leaf.origin is Origin.HELD else "checked")
        if leaf.data is None:
            yield output, None, leaf.rank
        elif _is_split(leaf, is_at_hand=is_at_hand):
            items = np.frombuffer(leaf.data, np.uint8).reshape(leaf.shape[0], -1)
            for number, item in enumerate(items):
                raw = Raw(leaf.dtype.removeprefix(LIST_OF), (), item.tobytes())
                own = Output(f"{name}[{number}]", raw.dtype, (), digest_of(raw), None)
                yield _with_elements(own._replace(standing=output.standing), raw), raw, leaf.rank
        else:
            raw = Raw(leaf.dtype, leaf.shape, leaf.data)
            yield _with_elements(output, raw), raw, leaf.rank


def _is_split(leaf: Leaf, *, is_at_hand: bool) -> bool:
    """Tells whether each number of a list is a result of its own.

    Python's floats always are. Other floats are too, unless they go into a stored trace, so that a
    list can be compared with one of another precision.
    """
    if not leaf.dtype.startswith(LIST_OF) or not 0 < leaf.shape[0] <= _MOST_LISTED:
        return False
    return leaf.dtype == f"{LIST_OF}float64" or (is_at_hand and "float" in leaf.dtype)


def _with_elements(output: Output, raw: Raw) -> Output:
    if (elements := sketches.elements_of(raw)) is None:
        return output
    real = sketches.floats(elements, raw.dtype) if raw.dtype.endswith("bfloat16") else elements
    return output._replace(sketch=sketches.sketch(raw).tolist(), real=real)


def mask_of(elements: Any) -> Any:
    """Returns where an array is filled with a number like -1e9, or None if it is not."""
    if elements is None or elements.dtype.kind != "f" or len(elements) < 2:
        return None
    lowest, highest = float(np.fmin.reduce(elements)), float(np.fmax.reduce(elements))
    if not _MASK_RATIO < (size := max(-lowest, highest)) < math.inf:
        return None  # the ones of an identity matrix are no mask for the rounding beside them
    magnitudes = np.abs(elements)
    mask = magnitudes > size / 2
    rest = np.fmax.reduce(magnitudes, where=~mask, initial=0)
    return mask if 0 < rest < size / _MASK_RATIO else None


def _unmasked_sketch(elements: Any) -> list[float] | None:
    if (mask := mask_of(elements)) is None:
        return None
    rest = np.where(mask, 0, elements).astype(np.float64)
    found: list[float] = sketches.sketch(Raw("float64", rest.shape, rest)).tolist()
    return found if found[LENGTH] else None
