"""Write a run's graph to a file as the run goes, and read one that may have come from anywhere.

docs/compare.md describes the format. Nothing in a file is ever run.
"""

import json
import math
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, get_args

import numpy as np

from pytest_gpudet._libraries.nodes import Role, Site, Update
from pytest_gpudet._libraries.sketches import COLUMNS, NO_ROWS
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._recording.graph import (
    MEASURES,
    Chunk,
    Detail,
    Ending,
    Graph,
    Output,
    Standing,
    joined,
)
from pytest_gpudet._recording.outputs import named_as_wholes

FORMAT = 2
_Read = TypeVar("_Read")
_MAGIC = b"gpudet trace "
_HEAD = struct.Struct("<III")  # a frame's length, the checksum of that length, and its own
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_FRAME = 2**28  # bytes, once it is unpacked
# A file may unpack to this many bytes and this many times its size. Real traces reach about 20.
_FREE_BYTES, _LARGEST_RATIO = 2**25, 100
_COLUMNS = ("<u4", "<u4", "<u8", "<u4", "<f8", "<u4", "<u4", "<f8", "<f4", "<u4", "<u4")
"""As in `Chunk`. Format 1 ends after the seventh, and so does a trace with no exact values."""
_REAL_COLUMNS = 7
_WRONG_KIND = (TypeError, LookupError, AttributeError)
_MALFORMED = (*_WRONG_KIND, ValueError, OverflowError, RecursionError, zlib.error)


class TraceError(Exception):
    """A trace or its folder cannot be used. The message says why."""


class Header(NamedTuple):
    name: str  # of the test, or of the program
    seed: int
    base_seed: int
    rank: int | None
    environment: Mapping[str, str]  # the versions of Python and of the libraries
    most_rows: int = 0  # that a node keeps of its exact value. With 0 there are no exact values
    ranks: int = 1  # of the run, each of which has a trace of its own
    on_host: bool = True  # the host digested even a GPU's arrays, as it always did in format 1


class Writer:
    def __init__(self, path: Path, header: Header, shorten: Callable[[str], str]) -> None:
        """`shorten` takes all that is absolute out of a `file:line`."""
        self._shorten = shorten
        self._kinds = _COLUMNS if header.most_rows else _COLUMNS[:_REAL_COLUMNS]
        path.unlink(missing_ok=True)  # so that no link leads us to another's file
        self._file = path.open("xb", buffering=0)
        self._file.write(_MAGIC + b"%d\n" % FORMAT)
        self._frame(header._asdict())

    def add(self, chunk: Chunk) -> None:
        sites = [[*each.place.shortened(self._shorten), *each[1:-2]] for each in chunk.sites]
        counts = {"nodes": len(chunk.site), "edges": len(chunk.edges), "rows": len(chunk.rows)}
        tables = {"sites": sites, "details": chunk.details, "updates": chunk.updates}
        # With the first bytes of all numbers together, and so on, they pack far better.
        columns = (
            np.ascontiguousarray(x, kind) for x, kind in zip(chunk[3:], self._kinds, strict=False)
        )
        planes = (x.reshape(-1).view(np.uint8).reshape(-1, x.itemsize).T for x in columns)
        self._frame(counts | tables, b"".join(each.tobytes() for each in planes))

    def end(
        self,
        outputs: Sequence[Output],
        hidden_by: Sequence[str],
        ending: Ending,
        versions: Mapping[str, str],
    ) -> None:
        rows = [each[:8] for each in outputs]
        self._frame(
            {"results": rows, "hidden_by": hidden_by, "ending": ending, "versions": versions}
        )

    def close(self) -> None:
        self._file.close()

    def _frame(self, fields: Mapping[str, object], columns: bytes = b"") -> None:
        body = zlib.compress(
            json.dumps(fields, separators=(",", ":")).encode() + b"\n" + columns, 1
        )
        length = struct.pack("<I", len(body))
        rest = memoryview(_HEAD.pack(len(body), zlib.crc32(length), zlib.crc32(body)) + body)
        while rest:
            rest = rest[self._file.write(rest) :]


def read_header(path: Path) -> Header:
    return _read(path, lambda frames: _header(next(frames)[0]))


def read(path: Path) -> tuple[Header, Graph]:
    def parse(frames: Iterator[tuple[Any, bytes]]) -> tuple[Header, Graph]:
        header = _header(next(frames)[0])
        graph = replace(_graph(frames, header.most_rows > 0), most_rows=header.most_rows)
        return header, graph if header.most_rows else graph.without_exact_values()

    return _read(path, parse)


def _read(path: Path, parse: Callable[[Iterator[tuple[Any, bytes]]], _Read]) -> _Read:
    try:
        with path.open("rb") as file:
            line = file.readline(32)
            refuse_pointer(line, path)
            if not line.startswith(_MAGIC):
                raise TraceError(f"{path} is damaged, or is no trace")
            require_format(int(line[len(_MAGIC) :]), path)
            return parse(_frames(file, path))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except StopIteration:
        raise TraceError(f"{path} is damaged: it ends before its first record") from None
    except _MALFORMED:
        raise TraceError(f"{path} is damaged") from None


def refuse_pointer(start: bytes, path: Path) -> None:
    if start.startswith(_LFS_POINTER):
        raise TraceError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the file")


def require_format(number: int, path: Path) -> None:
    if number > FORMAT:
        raise TraceError(
            f"{path} has format {number}, and this release reads up to {FORMAT}. Upgrade "
            "pytest-gpudet, since a newer one wrote it"
        )
    _require(number >= 1)


def _frames(file: BinaryIO, path: Path) -> Iterator[tuple[Any, bytes]]:
    """Yields each frame that was written whole. A crash may have cut the last one short."""
    room = _FREE_BYTES
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        length, of_length, of_body = _HEAD.unpack(head)
        _require(zlib.crc32(head[:4]) == of_length and length <= _LARGEST_FRAME)
        if len(body := file.read(length)) < length:
            return
        _require(zlib.crc32(body) == of_body)
        room += _LARGEST_RATIO * length
        unpacker = zlib.decompressobj()
        unpacked = unpacker.decompress(body, min(room, _LARGEST_FRAME))
        if unpacker.unconsumed_tail or len(unpacked) == room:
            raise TraceError(
                f"{path} unpacks to far more than a trace of its size can hold (over "
                f"{_LARGEST_RATIO} times as much), so it is damaged or was not written by gpudet"
            )
        _require(unpacker.eof)
        room -= len(unpacked)
        fields, _, columns = unpacked.partition(b"\n")
        yield json.loads(fields), columns


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _text(value: object) -> str:
    """Returns a string that is safe to print."""
    if not isinstance(value, str):
        raise TypeError
    return value if value.isprintable() else ascii(value)[1:-1]


def _maybe(value: object) -> str | None:
    return None if value is None else _text(value)


def _whole(value: object, end: int = 2**64) -> int:
    if type(value) is not int or not 0 <= value < end:
        raise ValueError
    return value


def _header(fields: Any) -> Header:
    rank = None if fields["rank"] is None else _whole(fields["rank"])
    environment = {_text(name): _text(value) for name, value in fields["environment"].items()}
    seeds = _whole(fields["seed"], 2**32), _whole(fields["base_seed"], 2**32)
    counts = _whole(fields.get("most_rows", 0)), _whole(fields.get("ranks", 1))
    on_host = bool(fields.get("on_host", True))
    return Header(_text(fields["name"]), *seeds, rank, environment, *counts, on_host)


def _graph(frames: Iterator[tuple[Any, bytes]], is_exact: bool) -> Graph:
    chunks: list[Chunk] = []
    nodes = sites = 0
    for fields, columns in frames:
        if "results" in fields:
            return _ended(joined(chunks), fields)
        chunks.append(chunk := _chunk(fields, columns, nodes, sites, is_exact))
        nodes, sites = nodes + len(chunk.site), sites + len(chunk.sites)
    return replace(joined(chunks), ending="crashed")


def _ended(graph: Graph, fields: Any) -> Graph:
    outputs = [_output(each, len(graph)) for each in fields["results"]]
    if "whole" in fields:  # format 1, which knew a result's node only by its digest
        outputs = [x._replace(node=graph.latest.get(x.digest)) for x in outputs]
        outputs = named_as_wholes(outputs)
        # Only `--steps` ends a run just after a step.
        has_stopped = graph.ends[-1:] == [len(graph)]
        ending = "returned" if fields["whole"] else "stopped" if has_stopped else "crashed"
        fields = {**fields, "ending": ending, "versions": {}}
    _require(fields["ending"] in get_args(Ending))
    return replace(
        graph,
        outputs=outputs,
        hidden_by=frozenset(map(_text, fields["hidden_by"])),
        ending=fields["ending"],
        versions={_text(name): _text(value) for name, value in fields["versions"].items()},
    )


def _chunk(fields: Any, data: bytes, first: int, known_sites: int, is_exact: bool) -> Chunk:
    nodes, edges, start, columns = _whole(fields["nodes"]), _whole(fields["edges"]), 0, []
    shapes = [(nodes,)] * 4 + [(nodes, COLUMNS), (edges,), (edges,)]
    if is_exact:
        shapes += [(nodes, COLUMNS), (nodes, MEASURES), (nodes,), (_whole(fields["rows"]),)]
    for kind, shape in zip(_COLUMNS, shapes, strict=False):
        width, count = np.dtype(kind).itemsize, math.prod(shape)
        planes = np.frombuffer(data, np.uint8, count * width, start).reshape(width, count)
        columns.append(np.ascontiguousarray(planes.T).view(kind).reshape(shape))
        start += count * width
    if not is_exact:
        measures = np.zeros((nodes, MEASURES), np.float32)
        columns += [columns[4], measures, np.zeros(nodes, np.uint32), NO_ROWS]
    sites, details = list(map(_site, fields["sites"])), list(map(_detail, fields["details"]))
    updates = [_update(each, first + nodes) for each in fields["updates"]]
    chunk = Chunk(sites, details, updates, *columns)
    _require((chunk.site < known_sites + len(sites)).all() and (chunk.detail < len(details)).all())
    _require(chunk.counts.sum() == edges and chunk.row_counts.sum() == len(chunk.rows))
    own = np.repeat(np.arange(first, first + nodes), chunk.counts)
    _require(chunk.edges.all() and (chunk.edges <= own).all())
    return chunk


def _site(row: Any) -> Site:
    where, stack, op, phase, module, role, output, names, on, bits, form, *generator = row
    _require(role in get_args(Role))
    place = Place(_maybe(where), tuple(map(_text, stack)), *map(_maybe, (op, phase, module)))
    names = tuple(map(_text, names))
    site = Site(place, role, _whole(output), names, _text(on), _whole(bits, 64), _whole(form))
    return site._replace(generator=_text(generator[0])) if generator else site


def _detail(row: Any) -> Detail:
    dtype, shape, given = row
    arguments = (
        (_text(name), x if x is None or isinstance(x, int | float) else _text(x))
        for name, x in given
    )
    return Detail(_text(dtype), tuple(map(_whole, shape)), tuple(arguments))


def _update(row: Any, count: int) -> Update:
    optimizer, *tables, rates, end = row[:6]
    tables += row[6:] or [{}]  # format 1 has no gradients
    before, state, after, gradients = (
        {_text(x): _whole(y, count) for x, y in each.items()} for each in tables
    )
    rates, end = [*map(float, rates)], _whole(end, count + 1)
    return Update(_whole(optimizer), before, state, after, rates, end, gradients)


def _output(row: Any, count: int) -> Output:
    name, dtype, shape, digest, sketch, standing, *added = row
    node, unmasked = added or (None, None)  # format 1 lacks them
    _require(standing in get_args(Standing))
    described = _text(name), _text(dtype), tuple(map(_whole, shape)), _whole(digest)
    node = None if node is None else _whole(node, count)
    return Output(*described, _sketch(sketch), standing, node, _sketch(unmasked))


def _sketch(numbers: Any) -> list[float] | None:
    _require(numbers is None or len(numbers) == COLUMNS)
    return None if numbers is None else list(map(float, numbers))
