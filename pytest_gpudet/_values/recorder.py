"""A run's values, as named leaves with digests."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Library, Raw, Unreadable
from pytest_gpudet._values.flatten import Piece, flatten

# Values that the user did not record are copied up to this size. Later ones keep only a digest.
_IMPLICIT_BYTES = 256 * 2**20
_NUMERIC = re.compile(r"(list of )?(bool|(u?int|b?float|complex)\d)")
_MOST_TEXT = 2**20  # bytes in an array of text that the user did not record


class Origin(enum.IntEnum):
    """How a value was obtained."""

    GIVEN = 1  # recorded, returned, or an assertion's first operand
    # These may turn out not to be results of the test, such as durations.
    OPERAND = 2  # an assertion's second operand
    CHECKED = 3  # an operand of any other check, under --gpudet-values=all
    HELD = 4  # a variable of the test, which no check has looked at
    # This is certainly a result, although nobody recorded it.
    STEPPED = 5  # the parameters after an optimizer step. The leaf's `rank` is the step's number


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
    where: str = ""  # the file and line of the call that recorded it
    from_gpu: bool = False
    origin: Origin = Origin.GIVEN
    rank: int = 0  # its position among the run's leaves, with mappings in insertion order
    unordered: bool = False  # It came from another thread or process, and is sorted by contents.
    unasked: bool = False  # an assertion's first operand, under --gpudet-values=all
    # An array of text or times that nobody recorded. It may rightly change from one day or machine
    # to the next, so it is compared between repeats, and is not stored.
    is_incidental: bool = False

    @property
    def is_doubtful(self) -> bool:
        """Whether it may turn out to be a timing or scratch memory."""
        return self.unasked or Origin.OPERAND <= self.origin <= Origin.HELD

    @property
    def bits(self) -> tuple[str, tuple[int, ...], str]:
        """Return everything that equality compares."""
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
    """Return the object's digest if it is a supported value, and otherwise the object itself."""
    recorder = Recorder(copy=False)
    is_value = recorder.offer("", value, registry.loaded(), "")
    return fingerprint(recorder.values) if is_value else value


def _is_text_or_times(raw: Raw) -> bool:
    is_text = raw.dtype.startswith(("<U", "|S")) and not raw.spread and len(raw.data) <= _MOST_TEXT
    return is_text or raw.dtype.startswith(("datetime64", "timedelta64"))


class _Copies:
    """The array data that a run keeps. Identical arrays share one copy."""

    def __init__(self) -> None:
        self.by_digest: dict[str, Any] = {}
        self.implicit_bytes = 0


class Recorder:
    """Collects one run's values. A value that equals the reference run's is hashed, not copied."""

    def __init__(
        self, reference: Values | None = None, *, copy: bool = True, copies: _Copies | None = None
    ) -> None:
        self.values: Values = {}
        self.skipped = 0
        self.unreadable: str | None = None  # why the last refused offer could not be read
        self.reference = reference or {}
        self._copies = copies or (_Copies() if copy else None)
        self._counts: dict[str, int] = {}
        self._bumped: dict[tuple[str, str], int] = {}

    def sibling(self) -> "Recorder":
        """Return an empty recorder for the same run."""
        return Recorder(self.reference, copy=False, copies=self._copies)

    def add(self, name: str, value: object, libraries: Sequence[Library], where: str = "") -> None:
        """Add a value that the user gave. An unsupported type raises, and adds nothing."""
        __tracebackhide__ = True
        with registry.unobserved():
            self._add(name, flatten(name, value, libraries), where, Origin.GIVEN, asked=True)

    def offer(
        self,
        name: str,
        value: object,
        libraries: Sequence[Library],
        where: str,
        origin: Origin = Origin.GIVEN,
    ) -> bool:
        """Add something that the user did not record. Return False if it cannot be compared."""
        try:
            with registry.unobserved():
                self._add(name, flatten(name, value, libraries), where, origin, asked=False)
        except Exception as error:
            self.unreadable = str(error) if isinstance(error, Unreadable) else None
            return False
        return True

    def adopt(self, leaves: Iterable[tuple[Key, Leaf]]) -> None:
        """Add another recorder's values."""
        for key, leaf in leaves:
            self.values[self._free_key(key.name, *key)] = leaf

    def _add(
        self, name: str, pieces: Iterable[Piece], where: str, origin: Origin, *, asked: bool
    ) -> None:
        __tracebackhide__ = True
        found: list[tuple[Any, str, Leaf]] = []
        occurrence = self._counts.get(name, 0) + 1
        for path, raw, place in pieces:
            is_incidental = origin >= Origin.CHECKED and not _NUMERIC.match(raw.dtype)
            if is_incidental and not _is_text_or_times(raw):
                continue
            bits = raw.dtype, raw.shape, raw.digest()
            leaf = self.reference.get(Key(path, occurrence))
            if leaf is None or leaf.bits != bits or leaf.origin != origin or leaf.unordered:
                data = leaf.data if leaf and leaf.bits == bits else self._keep(raw, bits[2], asked)
                leaf = Leaf(*bits, data, where, raw.from_gpu, origin, len(self.values) + len(found))
                leaf = leaf._replace(is_incidental=True) if is_incidental else leaf
            found.append((place, path, leaf))
        for _, path, leaf in sorted(found, key=lambda each: each[0]):
            self.values[self._free_key(name, path, occurrence)] = leaf
        self._counts[name] = occurrence

    def _keep(self, raw: Raw, digest: str, asked: bool) -> Any:
        if (copies := self._copies) is None or raw.spread:
            return None
        if digest not in copies.by_digest:
            if not asked and copies.implicit_bytes >= _IMPLICIT_BYTES:
                return None
            copies.implicit_bytes += 0 if asked else len(raw.data)
            copies.by_digest[digest] = raw.data.copy() if raw.borrowed else raw.data
        return copies.by_digest[digest]

    def _free_key(self, name: str, path: str, occurrence: int) -> Key:
        """Return an unused key. Two names can give one path, as "y[0]" and a list "y" do."""
        if (key := Key(path, occurrence)) in self.values:
            key = Key(path, max(occurrence, self._bumped.get((name, path), 0)))
            while key in self.values:
                key = Key(path, key.occurrence + 1)
            self._bumped[name, path] = key.occurrence
        return key
