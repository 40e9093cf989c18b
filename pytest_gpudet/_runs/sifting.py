"""Tell results from times, names and scratch memory, by running a test with those controlled."""

import linecache
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_gpudet._runs.trials import Runner, Trial
from pytest_gpudet._values.distance import is_numeric, numbers
from pytest_gpudet._values.recorder import Key, Leaf, Origin, Values

_START, _LATER = 1_800_000_000, 34_567_890  # seconds; whole, so that durations keep their bits
_CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "fill": {"host_fill": 0, "gpu_fill": 0},
    "later": {"clock_start": _START + _LATER},
    "slower": {"clock_rate": 2},
    "uneven": {"clock_drags": True},  # which moves a ratio of durations too
    "entropy": {"entropy": 0},
}
_CONFIRMATIONS = 3  # so that a result that varies by chance is not taken to follow a change
# No simulated clock reaches these measurements. The first are known by what takes them.
_MEASURES = re.compile(r"os\.times|(st_|get)[acm]time|getrusage|getloadavg|disk_usage|memory_info")
_MEASURED = re.compile(
    r"(?i)(?<![a-z])(elapsed|duration|latency|seconds|secs|ms|speed(up)?|throughput|timings?"
    r"|time(r|it)?|rss|mem(ory)?)(?![a-z])"
)
_UUID_OR_ADDRESS = r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}| at 0x"


def no_results(run: Runner, trial: Trial, *, has_assertions: bool) -> Iterator[Key]:
    """Without assertions to tell what matters, whatever was computed from a time or from scratch
    memory is a result. Only the times and the memory themselves are none."""
    sifting, measured = _Sifting(run, trial), set[str]()
    doubtful = [(key, leaf) for key, leaf in trial.values.items() if leaf.is_doubtful]
    for key, leaf in sorted(doubtful, key=lambda each: each[1].origin is not Origin.HELD):
        if key not in sifting.first.values:  # the test did not get that far on a simulated clock
            is_no_result = sifting.reads_clock and bool(sifting.first.error) and _is_floats(leaf)
        elif leaf.dtype == "str":
            is_no_result = _is_a_name(leaf)
        elif _is_floats(leaf) and _comes_from_measuring(_source(key, leaf), measured):
            is_no_result = True
            measured.update(_words(key.name)[: leaf.origin is Origin.HELD])
        elif sifting.moves(key, "none"):
            calls = " ".join(re.findall(r"\.\w+|\w+\(", _source(key, leaf)))
            is_named = _is_floats(leaf) and bool(_MEASURED.search(f"{key.name} {calls}"))
            is_no_result = is_named and not sifting.is_drawn(key)
        else:
            unchecked = leaf.origin is Origin.HELD and has_assertions
            is_no_result = sifting.is_scratch_or_time(key, unchecked)
        if is_no_result:
            yield key


class _Sifting:
    """Runs on a simulated clock and filled memory, each made only when it is first needed."""

    def __init__(self, run: Runner, trial: Trial) -> None:
        self._run = run
        self._still = trial.conditions._replace(
            host_fill=255, gpu_fill=255, fill_ops=True, clock_shift=None, clock_start=_START
        )
        self.first = run(self._still)
        self.reads_clock = bool(self.first.sites.get("clock"))
        self._runs: dict[tuple[str, int], Values] = {}

    def _after(self, key: Key, change: str, turn: int = 0) -> Leaf:
        if (change, turn) not in self._runs:
            conditions = self._still._replace(**_CHANGES[change])
            self._runs[change, turn] = self._run(conditions, self.first).values
        return self._runs[change, turn].get(key, self.first.values[key])

    def moves(self, key: Key, change: str, turn: int = 0) -> bool:
        return self._after(key, change, turn).bits != self.first.values[key].bits

    def _follows(self, key: Key, change: str) -> bool:
        return all(
            self._after(key, change, turn).bits == self._after(key, change).bits
            and not self.moves(key, "none", turn)
            for turn in range(1, 1 + _CONFIRMATIONS)
        )

    def is_drawn(self, key: Key) -> bool:
        """From OS entropy, as no measurement is."""
        tries = (self._after(key, "entropy", turn).bits for turn in range(1, 1 + _CONFIRMATIONS))
        return all(each == self._after(key, "entropy").bits for each in tries)

    def is_scratch_or_time(self, key: Key, unchecked: bool) -> bool:
        changes = ["fill", *["later", "slower", "uneven"] * self.reads_clock]
        if (change := next((each for each in changes if self.moves(key, each)), None)) is None:
            return False
        a, b = self.first.values[key], self._after(key, change)
        if change == "fill":
            is_plain = a.origin is Origin.HELD and _is_fill(a, b)
        else:
            is_plain = _is_timestamp(a, b) if change == "later" else _is_duration(a, b)
        is_from_durations = change in ("slower", "uneven") and _is_floats(a)
        return is_plain or ((unchecked or is_from_durations) and self._follows(key, change))


def _is_floats(leaf: Leaf) -> bool:
    """One Python float, or a list of them."""
    return (leaf.dtype == "float64" and not leaf.shape) or leaf.dtype == "list of float64"


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _source(key: Key, leaf: Leaf) -> str:
    """The code that gave a value."""
    file, _, line = leaf.where.rpartition(":")
    if leaf.origin is Origin.CHECKED or not line.isdecimal():
        return key.name
    return linecache.getline(file, int(line)).partition("#")[0].split("=", 1)[-1]


def _comes_from_measuring(code: str, measured: set[str]) -> bool:
    """Directly, or through one of these variables."""
    return bool(_MEASURES.search(code) or measured.intersection(_words(code)))


def _is_a_name(leaf: Leaf) -> bool:
    """A path, a random id or an address."""
    text = bytes(leaf.data or b"").decode("utf-8", "replace")
    is_path = os.path.isabs(text) or tempfile.gettempdir() + os.sep in text
    return is_path or bool(re.search(_UUID_OR_ADDRESS, text))


def _is_fill(a: Leaf, b: Leaf) -> bool:
    """Whether they differ only where they hold the two bytes that memory was filled with."""
    if a.data is None or b.data is None or a.type != b.type:
        return True
    x, y = np.frombuffer(a.data, np.uint8), np.frombuffer(b.data, np.uint8)
    return bool(((x == y) | ((x ^ y == 255) & ((x == 0) | (y == 0)))).all())


def _moved_elements(a: Leaf, b: Leaf) -> tuple[Any, Any]:
    """Those that differ, or two that fit no pattern if the values are not comparable."""
    if a.data is None or b.data is None or a.type != b.type or not is_numeric(a.dtype):
        return np.array([np.nan]), np.array([np.nan])
    x, y = (np.concatenate(list(numbers(each))) for each in (a, b))
    return x[x != y], y[x != y]


def _is_timestamp(a: Leaf, b: Leaf) -> bool:
    """Whether it moved just as far as the clock did, in some unit."""
    x, y = _moved_elements(a, b)
    with np.errstate(all="ignore"):
        by_a_step = any(np.allclose(y - x, _LATER * 1000**n, 1e-3, 0) for n in range(4))
        return by_a_step or np.allclose(y / x - 1, _LATER / _START, 1e-3, 0)


def _is_duration(a: Leaf, b: Leaf) -> bool:
    """Whether it doubled on a clock of twice the rate, or halved, as a rate does."""
    x, y = _moved_elements(a, b)
    with np.errstate(all="ignore"):
        return bool((np.isclose(y / x, 2, 1e-2) | np.isclose(x / y, 2, 1e-2)).all())
