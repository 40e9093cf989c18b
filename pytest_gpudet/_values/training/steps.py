"""A run's optimizer steps: how many it has taken, and the parameters after each, as one value."""

import threading
from typing import NamedTuple, TypeVar, cast

import xxhash

from pytest_gpudet._libraries.ops import resolved
from pytest_gpudet._libraries.training import OptimizerStep, Parameters
from pytest_gpudet._values import channel
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values
from pytest_gpudet._values.training.replicas import Replicas

TOPIC = "step"
_Shared = TypeVar("_Shared")
_WIDTH = 8  # bytes of one parameter's digest
_UNREAD = bytes(_WIDTH)
_MOST_BYTES = 16 * 2**20  # Beyond this total, a step keeps one digest for all its parameters.
_LAG = 32  # Digests stay on the device for up to this many steps, to avoid frequent waits.


class Digests(NamedTuple):
    """The data of a step's value, which identifies the parameters that differ."""

    parameters: Parameters
    each: bytes

    def split(self) -> list[bytes]:
        return [self.each[n : n + _WIDTH] for n in range(0, len(self.each), _WIDTH)]

    def unlike(self, other: "Digests") -> list[str]:
        """Return the names of the parameters whose digests differ from the other's."""
        rows = zip(self.parameters.names, self.split(), other.split(), strict=True)
        return [name for name, ours, theirs in rows if ours != theirs]


class _Fetched(NamedTuple):
    """A step whose digests have come from the device, without its parameters' names."""

    number: int  # from 1
    rank: int | None
    digests: bytes
    where: str
    from_gpu: bool

    @classmethod
    def of(cls, step: OptimizerStep, number: int, rank: int | None) -> "_Fetched":
        texts = (str(resolved(each)).encode() for each in step.digests)
        digests = b"".join(xxhash.xxh3_64_digest(each) if each else _UNREAD for each in texts)
        return cls(number, rank, digests, step.where, step.from_gpu)


class Steps:
    def __init__(self, reference: Values | None, left_out: dict[str, str]) -> None:
        self.count = 0  # the steps that this process has taken so far
        self.last: int | None = None  # the run is to end after this one
        self.alone = False  # the steps are the run's only values
        self.most = 0  # the highest step that any rank has reported
        self.replicas = Replicas()
        self._reference, self._left_out = reference or {}, left_out
        self._values: Values = {}
        self._pending: list[tuple[OptimizerStep, int, int | None]] = []
        self._shared: dict[object, object] = {}  # interns the objects that many steps share
        self._sent: dict[Parameters, int] = {}  # In a rank, this numbers the sets that it has sent.
        self._heard: dict[tuple[int | None, int], Parameters] = {}  # keyed by rank and number
        self._bytes = 0
        self._lock = threading.RLock()

    @property
    def have_ended(self) -> bool:
        """Whether this process, or a rank, has taken the last step."""
        return self.last is not None and max(self.count, self.most) >= self.last

    @property
    def need_names(self) -> bool:
        """Whether this run must collect the parameters' names, since no earlier run has."""
        return not (self._reference or self.alone)

    def add(self, step: OptimizerStep, rank: int | None) -> None:
        """Add the step that this process has just counted as a value."""
        with self._lock:
            self._pending.append((step, self.count, rank))
            if len(self._pending) >= _LAG or not any(map(callable, step.digests)):
                self._fetch()

    def _fetch(self) -> None:
        with self._lock:
            while self._pending:
                step, number, rank = self._pending.pop(0)
                self._keep(step.parameters, _Fetched.of(step, number, rank))

    def send(self, step: OptimizerStep, rank: int | None) -> None:
        """From a rank, send the step that it has just counted. The names are sent only once."""
        new = None if step.parameters in self._sent else step.parameters
        number = self._sent.setdefault(step.parameters, len(self._sent))
        channel.send(TOPIC, (number, new, _Fetched.of(step, self.count, rank)))

    def hear(self, number: int, new: Parameters | None, taken: _Fetched) -> None:
        """Receive a step that a rank has sent."""
        if new is not None:
            self._heard[taken.rank, number] = new
        self._keep(self._heard[taken.rank, number], taken)

    def _keep(self, parameters: Parameters, taken: _Fetched) -> None:
        self.most, each = max(self.most, taken.number), taken.digests
        digests = Digests(parameters, each).split()
        unread = [name for name, x in zip(parameters.names, digests, strict=True) if x == _UNREAD]
        self._left_out |= dict.fromkeys(unread, "its elements cannot be read at a step")
        if len(unread) == len(digests):
            return
        if taken.rank is not None and any(parameters.replicas):
            self.replicas.check(taken.rank, taken.number, parameters, digests)
        rank = "" if taken.rank is None else f" of rank {taken.rank}"
        key = Key(f"optimizer step {taken.number}{rank}", 1)
        while key in self._values:  # the program has started its ranks again
            key = Key(key.name, key.occurrence + 1)
        bits = "parameters", (len(parameters.names),), xxhash.xxh3_128_hexdigest(each)
        if (leaf := self._reference.get(key)) is None or leaf.bits != bits:
            self._bytes += len(each)
            data = Digests(self._one_copy(parameters), each) if self._bytes <= _MOST_BYTES else None
            where = self._one_copy(taken.where)
            leaf = Leaf(*bits, data, where, taken.from_gpu, Origin.STEPPED, taken.number)
        self._values[key] = leaf

    def _one_copy(self, value: _Shared) -> _Shared:
        return cast(_Shared, self._shared.setdefault(value, value))

    def values(self) -> Values:
        """Return the values in step order, whichever rank reported first."""
        self._fetch()
        return dict(sorted(self._values.items(), key=lambda item: (item[1].rank, item[0])))


def first_difference(a: Values, b: Values) -> int | None:
    """Return the number of the first step after which the two runs differ."""
    steps = ((key, leaf) for key, leaf in a.items() if leaf.origin is Origin.STEPPED)
    return min((x.rank for key, x in steps if key in b and b[key].bits != x.bits), default=None)


def up_to(values: Values, last: int) -> Values:
    """Return only the step values, as if the run had ended after step `last`."""
    return {key: x for key, x in values.items() if x.origin is Origin.STEPPED and x.rank <= last}
