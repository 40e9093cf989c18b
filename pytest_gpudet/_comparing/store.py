"""Write a run's graph to a file as the run goes, and read one that may have come from anywhere.

docs/compare.md describes the format. Nothing in a file is ever run.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, get_args

import numpy as np

from pytest_gpudet._comparing.graph import Chunk, Detail, Graph, Output, joined
from pytest_gpudet._comparing.sketches import COLUMNS
from pytest_gpudet._libraries.nodes import Role, Site, Update
from pytest_gpudet._patching.callers import Place

FORMAT = 1
_Read = TypeVar("_Read")
_MAGIC = b"gpudet trace "
_HEAD = struct.Struct("<III")  # a frame's length, the checksum of that length, and its own
_LARGEST_FRAME = 2**28  # bytes, once it is unpacked
_COLUMNS = ("<u4", "<u4", "<u8", "<u4", "<f8", "<u4", "<u4")  # as in `Chunk`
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


class Writer:
    def __init__(self, path: Path, header: Header, shorten: Callable[[str], str]) -> None:
        """`shorten` takes all that is absolute out of a `file:line`."""
        self._shorten = shorten
        path.unlink(missing_ok=True)  # so that no link leads us to another's file
        self._file = path.open("xb", buffering=0)
        self._file.write(_MAGIC + b"%d\n" % FORMAT)
        self._frame(header._asdict())

    def add(self, chunk: Chunk) -> None:
        sites = [[*each.place.shortened(self._shorten), *each[1:]] for each in chunk.sites]
        counts = {"nodes": len(chunk.site), "edges": len(chunk.edges)}
        tables = {"sites": sites, "details": chunk.details, "updates": chunk.updates}
        # With the first bytes of all numbers together, and so on, they pack far better.
        columns = (
            np.ascontiguousarray(x, kind) for x, kind in zip(chunk[3:], _COLUMNS, strict=True)
        )
        planes = (x.reshape(-1).view(np.uint8).reshape(-1, x.itemsize).T for x in columns)
        self._frame(counts | tables, b"".join(each.tobytes() for each in planes))

    def end(self, outputs: Sequence[Output], hidden_by: Sequence[str], *, is_whole: bool) -> None:
        rows = [each[:6] for each in outputs]
        self._frame({"results": rows, "hidden_by": hidden_by, "whole": is_whole})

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
    return _read(path, lambda frames: (_header(next(frames)[0]), _graph(frames)))


def _read(path: Path, parse: Callable[[Iterator[tuple[Any, bytes]]], _Read]) -> _Read:
    try:
        with path.open("rb") as file:
            line = file.readline(32)
            if not line.startswith(_MAGIC):
                raise TraceError(f"{path} is damaged, or is no trace")
            require_format(int(line[len(_MAGIC) :]), path)
            return parse(_frames(file))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except StopIteration:
        raise TraceError(f"{path} is damaged: it ends before its first record") from None
    except _MALFORMED:
        raise TraceError(f"{path} is damaged") from None


def require_format(number: int, path: Path) -> None:
    if number > FORMAT:
        raise TraceError(
            f"{path} has format {number}, and this release reads up to {FORMAT}. Upgrade "
            "pytest-gpudet, since a newer one wrote it"
        )
    _require(number == FORMAT)


def _frames(file: BinaryIO) -> Iterator[tuple[Any, bytes]]:
    """Yields each frame that was written whole. A crash may have cut the last one short."""
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        length, of_length, of_body = _HEAD.unpack(head)
        _require(zlib.crc32(head[:4]) == of_length and length <= _LARGEST_FRAME)
        if len(body := file.read(length)) < length:
            return
        _require(zlib.crc32(body) == of_body)
        unpacker = zlib.decompressobj()
        fields, _, columns = unpacker.decompress(body, _LARGEST_FRAME).partition(b"\n")
        _require(unpacker.eof)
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
    return Header(_text(fields["name"]), *seeds, rank, environment)


def _graph(frames: Iterator[tuple[Any, bytes]]) -> Graph:
    chunks: list[Chunk] = []
    nodes = sites = 0
    for fields, columns in frames:
        if "results" in fields:
            outputs = list(map(_output, fields["results"]))
            hidden_by = frozenset(map(_text, fields["hidden_by"]))
            graph = replace(joined(chunks), outputs=outputs, hidden_by=hidden_by)
            return replace(graph, is_cut_short=not fields["whole"])
        chunks.append(chunk := _chunk(fields, columns, nodes, sites))
        nodes, sites = nodes + len(chunk.site), sites + len(chunk.sites)
    return replace(joined(chunks), is_cut_short=True)


def _chunk(fields: Any, data: bytes, first: int, known_sites: int) -> Chunk:
    nodes, edges, start, columns = _whole(fields["nodes"]), _whole(fields["edges"]), 0, []
    for kind, count in zip(_COLUMNS, (*[nodes] * 4, nodes * COLUMNS, edges, edges), strict=True):
        width = np.dtype(kind).itemsize
        planes = np.frombuffer(data, np.uint8, count * width, start).reshape(width, count)
        columns.append(np.ascontiguousarray(planes.T).view(kind).reshape(-1))
        start += count * width
    site, detail, digest, counts, sketch, back, views = columns
    sites, details = list(map(_site, fields["sites"])), list(map(_detail, fields["details"]))
    _require((site < known_sites + len(sites)).all() and (detail < len(details)).all())
    _require(counts.sum() == edges and back.all())
    _require((back <= np.repeat(np.arange(first, first + nodes), counts)).all())
    updates = [_update(each, first + nodes) for each in fields["updates"]]
    rows = sketch.reshape(nodes, COLUMNS)
    return Chunk(sites, details, updates, site, detail, digest, counts, rows, back, views)


def _site(row: Any) -> Site:
    where, stack, op, phase, module, role, output, names, on, bits, form = row
    _require(role in get_args(Role))
    place = Place(_maybe(where), tuple(map(_text, stack)), *map(_maybe, (op, phase, module)))
    names = tuple(map(_text, names))
    return Site(place, role, _whole(output), names, _text(on), _whole(bits, 64), _whole(form))


def _detail(row: Any) -> Detail:
    dtype, shape, given = row
    arguments = (
        (_text(name), x if x is None or isinstance(x, int | float) else _text(x))
        for name, x in given
    )
    return Detail(_text(dtype), tuple(map(_whole, shape)), tuple(arguments))


def _update(row: Any, count: int) -> Update:
    optimizer, *tables, rates, end = row
    before, state, after = (
        {_text(x): _whole(y, count) for x, y in each.items()} for each in tables
    )
    return Update(
        _whole(optimizer), before, state, after, [*map(float, rates)], _whole(end, count + 1)
    )


def _output(row: Any) -> Output:
    name, dtype, shape, digest, sketch, standing = row
    _require(
        standing in ("given", "checked", "held") and (sketch is None or len(sketch) == COLUMNS)
    )
    numbers = sketch and list(map(float, sketch))
    return Output(
        _text(name), _text(dtype), tuple(map(_whole, shape)), _whole(digest), numbers, standing
    )
