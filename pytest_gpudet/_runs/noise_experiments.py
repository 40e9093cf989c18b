"""Distinguish results from timings and scratch memory, by running with those under control."""

import math
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_gpudet._runs.trials import FreshRunner, Process, Runner, Trial
from pytest_gpudet._values.distance import numbers
from pytest_gpudet._values.flatten import LIST_OF
from pytest_gpudet._values.recorder import Key, Leaf, Origin

_TIME_TYPES = ("float64", "float32", "int64", "datetime64", "timedelta64")
_MOST_TIMES = 2**20  # elements in one value
_UNITS = (1, 1e3, 1e6, 1e9)  # in a second
_DAY = 86400
_STEPS = (20, 40, 10)  # seconds by which the clock is set ahead
_MINUTES_LATER = 187  # seconds, which change both the minute and the second
_NUDGE = 1 + 2**-8  # a change of rate too small to alter a loop's iteration count
_FASTEST = 72
# Rates that move a duration even if it is rounded, or if threads make it uneven.
_RATES = ((1, 3, 9), (8, 24, _FASTEST), (1, 8, 64))
_PATTERNS = 5
_FINITE_FILL = 0x41  # a byte that makes an ordinary number in each floating-point type
_UUID_OR_ADDRESS = r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}| at 0x"

_Mask = Any  # a boolean for each element of a value


class _Change(NamedTuple):
    """How an experiment departs from the first run on a simulated clock and filled memory."""

    fill: int = 255
    ahead: int = 0
    rate: float = 1
    pattern: int = 0  # 0 stands for the first run's
    turn: int = 0  # tells apart runs that are otherwise alike
    memory_use: int = 0
    returns_to: frozenset[str] = frozenset()


class _Outcome(NamedTuple):
    trial: Trial
    spans: Sequence[tuple[float, float]]  # of the wall and the monotonic times that it may hold
    process_ids: range  # those given out meanwhile


class NoiseExperiments:
    """The experiments on one test at one seed. Each run is made only when it is first needed."""

    def __init__(self, run: Runner, fresh: FreshRunner, trial: Trial) -> None:
        self._run, self._fresh, self._trial, self._values = run, fresh, trial, trial.values
        self._outcomes: dict[_Change, _Outcome] = {}
        self._pattern = 1

    def why_no_result(self, key: Key, other: Leaf | None, process: Process | None) -> str | None:
        """Say why a varying value is not a result, or return None. `process` gave `other`."""
        if (leaf := self._values.get(key)) is None:
            return None
        if leaf.is_incidental and leaf.dtype.startswith(("<U", "|S")):
            is_result = other is not None and self._is_chosen_text(key, other, process)
            return None if is_result else "it is text that varies by itself, as names and dates do"
        if leaf.is_incidental and other is not None and _is_shifted(leaf, other):
            return "its times all move together, as they do if they are counted from the present"
        if leaf.dtype == "str":
            is_name = _is_a_name(bytes(leaf.data or b"").decode("utf-8", "replace"))
            return "it is a path, an id or an address" if is_name else None
        if key not in self._first.values:
            return self._why_unreached(key, leaf)
        still, seen = self._leaf(key, _Change()), [leaf, *filter(None, [other])]
        if leaf.origin is Origin.HELD and self._is_scratch(key, seen):
            is_result = self._was_returned(key)
            return None if is_result else "it is scratch memory, which the test never wrote"
        if still is not None and self._is_memory_use(key):
            return "it is a reading of the memory in use"
        if still is None or all(each.bits == still.bits for each in seen):
            return None
        if leaf.dtype == f"{LIST_OF}int64" and self._are_identifiers(key, seen):
            return "it holds addresses or process ids"
        return self._why_a_time(key, still, seen)

    # The runs

    @cached_property
    def _first(self) -> Trial:
        """A test that compares two durations may pass only under some patterns of ticks."""
        while (trial := self._after(_Change()).trial).error and not self._trial.error:
            if self._pattern == 3 or not trial.sites.get("clock"):
                break
            self._pattern += 1
            self._outcomes.clear()
        return trial

    def _after(self, change: _Change) -> _Outcome:
        if change not in self._outcomes:
            began, uptime, last_id = time.time(), time.monotonic(), _last_process_id()
            conditions = self._trial.conditions._replace(
                host_fill=change.fill,
                gpu_fill=change.fill,
                fill_ops=True,
                children=True,
                memory_use=change.memory_use,
                clock_shift=None,
                clock_start=math.ceil(began) + change.ahead,  # whole, so durations keep their bits
                clock_rate=change.rate,
                clock_pattern=self._pattern + change.pattern,
            ).using(returns_to=change.returns_to)
            trial = self._run(conditions, self._trial)
            given_out = range(last_id + 1, _last_process_id() + 1)
            spans = (began - _DAY, time.time()), (uptime, time.monotonic())
            self._outcomes[change] = _Outcome(trial, spans, given_out)
        return self._outcomes[change]

    def _leaf(self, key: Key, change: _Change) -> Leaf | None:
        """A fresh process sends only the digest of a value that equals the first run's."""
        leaf, known = self._after(change).trial.values.get(key), self._values[key]
        return known if leaf is not None and leaf.bits == known.bits else leaf

    def _elements(self, key: Key, change: _Change = _Change()) -> Any:  # noqa: B008
        """Return the elements, or NaNs if that run has no value comparable to the first run's."""
        still, leaf = self._leaf(key, _Change()), self._leaf(key, change)
        assert still is not None
        return _elements(leaf, still)

    # What a value may be

    def _is_chosen_text(self, key: Key, other: Leaf, process: Process | None) -> bool:
        """Whether texts are reordered, or follow only a shake or the hash seed, as a split may."""
        texts = _sorted_texts(leaf := self._values[key])
        if texts and texts == _sorted_texts(other):
            return True
        if not texts or any(_is_a_name(str(each)) for each in texts):
            return False
        later = (self._leaf(key, _Change(ahead=each)) for each in (0, _MINUTES_LATER))
        if {each and each.bits for each in later} not in ({leaf.bits}, {other.bits}):
            return False
        if process is None:
            return True
        [again] = self._fresh(process._replace(parent=None), [self._trial.conditions], self._trial)
        return again.values.get(key, leaf).bits == other.bits

    def _why_unreached(self, key: Key, leaf: Leaf) -> str | None:
        """Judge a value that the test did not get as far as on a simulated clock."""
        if not (self._first.error and self._first.sites.get("clock") and _is_floats(leaf)):
            return None
        pinned = self._trial.conditions._replace(entropy=0)
        tries = [self._run(pinned, self._trial).values.get(key) for _ in range(3)]
        if len({each and each.bits for each in tries}) == 1:
            return None
        return "it may be a timing, but the test fails on the simulated clock that would tell"

    def _is_scratch(self, key: Key, seen: Sequence[Leaf]) -> bool:
        """Whether it differs only where it holds the byte that new memory is filled with."""
        ones = self._leaf(key, _Change())
        if ones is None or (len(seen) > 1 and _is_floats(ones)):
            return False
        zeros = self._leaf(key, _Change(fill=0))
        if not zeros or ones.bits == zeros.bits or {x.type for x in (zeros, *seen)} != {ones.type}:
            return False
        if ones.data is None or zeros.data is None:  # it was too large to keep
            again = (self._leaf(key, _Change(fill=x, turn=1)) for x in (255, 0))
            return [each and each.bits for each in again] == [ones.bits, zeros.bits]
        x, y = _bytes(ones), _bytes(zeros)
        unwritten = (x ^ y == 255) & ((x == 0) | (y == 0))  # PyTorch's GPUs get the complement
        others = [y, *(_bytes(each) for each in seen if each.data is not None)]
        if not all(((x == each) | unwritten).all() for each in others):
            return False
        return not (unwritten.all() and self._is_computed(key))

    def _is_computed(self, key: Key) -> bool:
        """Arithmetic passes on the bits of the other two fills, which are a NaN and a zero."""
        leaf = self._leaf(key, _Change(fill=_FINITE_FILL))
        if leaf is None or leaf.data is None:
            return False
        return not np.isin(_bytes(leaf), (_FINITE_FILL, 255 - _FINITE_FILL)).all()

    def _was_returned(self, key: Key) -> bool:
        """Whether a variable is just as one of the user's functions returned it."""
        lines = frozenset(x.where for x in self._values.values() if x.origin is Origin.HELD)
        trial = self._after(_Change(returns_to=lines)).trial
        leaf, observed = trial.values.get(key), trial.observed
        return leaf is not None and observed is not None and leaf.digest in observed.returned

    def _is_memory_use(self, key: Key) -> bool:
        """Whether some floats repeat while those readings are simulated, and grow with them."""
        if not (_is_floats(self._values[key]) and self._first.sites.get("memory use")):
            return False
        low, again, high = (
            self._elements(key, _Change(memory_use=scale, turn=turn))
            for scale, turn in ((1, 0), (1, 1), (3, 0))
        )
        return bool((low == again).all() and (abs(high) > 2 * abs(low)).all())

    def _are_identifiers(self, key: Key, seen: Sequence[Leaf]) -> bool:
        """Whether each integer that varies is an aligned address, or a process that the run had."""
        x, given_out = self._elements(key), self._after(_Change()).process_ids
        still = self._leaf(key, _Change())
        assert still is not None
        others = [_elements(each, still) for each in seen]
        varying = np.any([each != x for each in others], axis=0)
        if all(int(each) in given_out or each == os.getpid() for each in x[varying]):
            return bool(varying.any())
        moved = np.concatenate([each[varying] for each in (x, *others)])
        return bool(((moved % 8 == 0) & (moved >= 2**22) & (moved < 2**48)).all())

    def _why_a_time(self, key: Key, still: Leaf, seen: Sequence[Leaf]) -> str | None:
        """Say what kind of time a value is, if each element that varies is shown to be one."""
        if not still.dtype.removeprefix(LIST_OF).startswith(_TIME_TYPES) or still.data is None:
            return None
        if math.prod(still.shape) > _MOST_TIMES:
            return None
        x = self._elements(key)
        with np.errstate(all="ignore"):
            left = np.any([_elements(each, still) != x for each in seen], axis=0) & ~np.isnan(x)
            if not left.any():
                return None
            left &= ~self._real_times(key, left)
            if left.any() and self._first.sites.get("clock"):
                left &= ~self._timestamps(key, left)
                if left.any() and self._are_durations(key, left, _is_floats(still)):
                    return "it is a duration, or a rate"
        return None if left.any() or (x.size > 1 and self._is_drawn(key)) else "it is a timestamp"

    def _is_drawn(self, key: Key) -> bool:
        """Whether times follow OS entropy while the clock stays the same, as random ones do."""
        digests: list[object] = []
        for entropy in 0, 1, 0, 1:
            trial = self._run(self._first.conditions._replace(entropy=entropy), self._trial)
            digests.append((leaf := trial.values.get(key)) and leaf.digest)
            if not trial.sites.get("entropy") or len(set(digests)) != min(len(digests), 2):
                return False
        return digests[:2] == digests[2:]

    def _real_times(self, key: Key, among: _Mask) -> _Mask:
        """Find the times that cannot be simulated: a file's, an event loop's, or an import's."""
        for change in _Change(), _Change(ahead=_STEPS[0]):
            if among.any():
                x, spans = self._elements(key, change), self._after(change).spans
                within = [(x / y > low) & (x / y < high + 2) for y in _UNITS for low, high in spans]
                among = among & np.any(within, axis=0)
        return among

    def _timestamps(self, key: Key, among: _Mask) -> _Mask:
        """Return the elements that move as far as the clock is set ahead, in some unit."""
        x, start = self._elements(key), self._first.conditions.clock_start or 0

        def keep_step(ahead: int, units: Sequence[float], tolerance: float) -> _Mask:
            moved = self._elements(key, change := _Change(ahead=ahead)) - x
            step = (self._after(change).trial.conditions.clock_start or 0) - start
            return np.any([np.isclose(moved, step * each, tolerance, 0) for each in units], axis=0)

        exactly = keep_step(_STEPS[0], (1 / 86400, 1 / 3600, 1 / 60, *_UNITS), 1e-4)
        exactly &= (x != np.rint(x)) | (abs(x) > 1e6)  # a small integer may do so by chance
        roughly = among & ~exactly
        for ahead in _STEPS:
            if roughly.any():
                roughly &= keep_step(ahead, _UNITS, 0.25)
        return exactly | roughly

    def _are_durations(self, key: Key, left: _Mask, is_floats: bool) -> bool:
        """Return True if the elements scale as a power of the clock's rate, unlike a result."""
        x = self._elements(key)
        steady = self._elements(key, _Change(ahead=_STEPS[0])) == x
        left = left & ~self._powers(key, left & steady, (1, _NUDGE), 0)
        if is_floats:
            left &= ~self._ratios(key, left & steady)
            left &= ~self._remainders(key, left & steady)
        if left.any() and self._takes_same_path(fastest := _Change(rate=_FASTEST)):
            growth = self._elements(key, fastest) / x
            if (left & (growth > 0.5) & (growth < 2)).any():  # as the rates below would show
                return False
        for rates in _RATES:  # twice each, since chance could keep within so wide a tolerance once
            left &= ~self._powers(key, self._powers(key, left, rates, 0), rates, 1)
        return not left.any()

    def _takes_same_path(self, change: _Change) -> bool:
        """Whether the test reads the clock as often. A loop that ends by the clock does not."""
        return self._after(change).trial.clock_readings == self._first.clock_readings

    def _powers(self, key: Key, among: _Mask, rates: Sequence[float], turn: int) -> _Mask:
        power = None
        for slow, fast in pairwise(_Change(rate=each, turn=turn) for each in rates):
            if not (among.any() and self._takes_same_path(fast)):
                return among & False
            growth = self._elements(key, fast) / self._elements(key, slow)
            found = np.log(growth) / math.log(fast.rate / slow.rate)
            power = np.rint(found) if power is None else power
            among = among & (abs(found - power) < 0.35) & np.isin(abs(power), (1, 2))
        return among

    def _ratios(self, key: Key, among: _Mask) -> _Mask:
        """Find ratios of durations, which ignore the rate but change with each tick pattern."""
        x = self._elements(key)
        if among.any():
            among = among & np.isclose(self._elements(key, _Change(rate=_NUDGE)), x, 5e-4, 0)
        if among.any():
            among &= np.isclose(self._elements(key, _Change(rate=3)), x, 5e-4, 0)
        if not among.any():
            return among
        seen = np.sort([self._elements(key, _Change(pattern=n)) for n in range(_PATTERNS)], axis=0)
        return among & ((np.diff(seen, axis=0) > 0).sum(axis=0) >= _PATTERNS - 2)

    def _remainders(self, key: Key, among: _Mask) -> _Mask:
        """Find the elements that are a constant less a duration, as the time that is left is."""
        if not (among.any() and self._takes_same_path(_Change(rate=3))):
            return among & False
        x = self._elements(key)
        nudged, tripled = (self._elements(key, _Change(rate=each)) - x for each in (_NUDGE, 3))
        return among & (nudged != 0) & np.isclose(nudged / (_NUDGE - 1), tripled / 2, 0.05, 0)


def _last_process_id() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/loadavg").read_text().split()[-1])
    return 0


def _elements(leaf: Leaf | None, like: Leaf) -> Any:
    if leaf is None or leaf.data is None or leaf.type != like.type or not len(leaf.data):
        return np.full(math.prod(like.shape), np.nan)
    return np.concatenate(list(numbers(leaf)))


def _bytes(leaf: Leaf) -> Any:
    return np.frombuffer(leaf.data, np.uint8)


def _is_floats(leaf: Leaf) -> bool:
    """Whether it is one Python float, or a list of them."""
    return (leaf.dtype == "float64" and not leaf.shape) or leaf.dtype == f"{LIST_OF}float64"


def _is_shifted(leaf: Leaf, other: Leaf) -> bool:
    """NumPy reads the time in C, where no simulated clock reaches it."""
    if leaf.data is None or other.data is None or leaf.type != other.type:
        return False
    steps = np.frombuffer(other.data, np.int64) - np.frombuffer(leaf.data, np.int64)
    return len(np.unique(steps[steps != 0])) == 1


def _sorted_texts(leaf: Leaf) -> list[object]:
    return [] if leaf.data is None else sorted(np.frombuffer(leaf.data, leaf.dtype).tolist())


def _is_a_name(text: str) -> bool:
    """Whether a text is a path, a random id or an address."""
    is_path = os.path.isabs(text) or tempfile.gettempdir() + os.sep in text
    return is_path or bool(re.search(_UUID_OR_ADDRESS, text))
