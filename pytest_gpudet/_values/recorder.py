"""A run's values, as named leaves with digests."""

import enum
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._values.flatten import flatten

_IMPLICIT_BYTES = 256 * 2**20  # of values that nobody asked for; past that, only digests are kept


class Origin(enum.IntEnum):
    """How a value came to be taken."""

    CLASSIC = 0  # recorded, returned or asserted on, in a way that every release has taken
    OPERAND = 2  # an assertion's second operand


class Key(NamedTuple):
    name: str  # with the path into the value: params['w'][0]
    occurrence: int  # from 1, for a name that is recorded many times

    def __str__(self) -> str:
        return self.name if self.occurrence == 1 else f"{self.name} #{self.occurrence}"


class Leaf(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    digest: str
    data: Any = None  # as in `Raw`; None if only the digest was kept
    where: str = ""  # file:line of the call that gave it
    from_gpu: bool = False
    origin: Origin = Origin.CLASSIC
    rank: int = 0  # its place among the run's leaves, with each mapping in its own order

    @property
    def bits(self) -> tuple[str, tuple[int, ...], str]:
        """All that equality looks at."""
        return self.dtype, self.shape, self.digest

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


Values: TypeAlias = dict[Key, Leaf]


def same_values(a: Values, b: Values) -> bool:
    return len(a) == len(b) and all(key in b and b[key].bits == a[key].bits for key in a)


def fingerprint(values: Values) -> str:
    entries = sorted((*key, *leaf.bits) for key, leaf in values.items())
    return xxhash.xxh3_128_hexdigest(ascii(entries).encode())


def comparable(value: object) -> object:
    """Its digest if it is a value, and otherwise itself."""
    recorder = Recorder(copy=False)
    return (
        fingerprint(recorder.values) if recorder.offer("", value, registry.loaded(), "") else value
    )


class Recorder:
    """Collects one run's values. What equals the reference's is hashed but never copied."""

    def __init__(self, reference: Values | None = None, *, copy: bool = True) -> None:
        self.values: Values = {}
        self.skipped = 0
        self._reference = reference or {}
        self._copy = copy
        self._counts: dict[str, int] = {}
        self._bumped: dict[tuple[str, str], int] = {}
        self._implicit_bytes = 0
        self._lock = threading.Lock()

    def add(self, name: str, value: object, libraries: Sequence[Library], where: str = "") -> None:
        """Add a value that the user gave. If it is none, this raises and adds nothing."""
        __tracebackhide__ = True
        self._add(name, value, libraries, where, self._copy, Origin.CLASSIC)

    def offer(
        self,
        name: str,
        value: object,
        libraries: Sequence[Library],
        where: str,
        origin: Origin = Origin.CLASSIC,
    ) -> bool:
        """Add something that the user never meant as a value. False if it cannot be one."""
        try:
            copy = self._copy and self._implicit_bytes < _IMPLICIT_BYTES
            self._implicit_bytes += self._add(name, value, libraries, where, copy, origin)
        except Exception:
            self.skipped += origin is Origin.CLASSIC
            return False
        return True

    def _add(
        self,
        name: str,
        value: object,
        libraries: Sequence[Library],
        where: str,
        copy: bool,
        origin: Origin,
    ) -> int:
        __tracebackhide__ = True
        with self._lock:
            found: list[tuple[Any, str, Leaf]] = []
            size, occurrence = 0, self._counts.get(name, 0) + 1
            for path, raw, place in flatten(name, value, libraries):
                digest = xxhash.xxh3_128_hexdigest(raw.data)
                leaf = self._reference.get(Key(path, occurrence))
                if leaf is None or leaf.bits != (raw.dtype, raw.shape, digest):
                    data = None if not copy else raw.data.copy() if raw.borrowed else raw.data
                    rank = len(self.values) + len(found)
                    leaf = Leaf(
                        raw.dtype, raw.shape, digest, data, where, raw.from_gpu, origin, rank
                    )
                found.append((place, path, leaf))
                size += len(raw.data)
            for _, path, leaf in sorted(found, key=lambda each: each[0]):
                self.values[self._free_key(name, path, occurrence)] = leaf
            self._counts[name] = occurrence
            return size

    def _free_key(self, name: str, path: str, occurrence: int) -> Key:
        """Two names can spell one path, as "y[0]" and a list "y" do. The later one moves up."""
        if (key := Key(path, occurrence)) in self.values:
            key = Key(path, max(occurrence, self._bumped.get((name, path), 0)))
            while key in self.values:
                key = Key(path, key.occurrence + 1)
            self._bumped[name, path] = key.occurrence
        return key
