"""Set the wall clock back by about a minute, in one of an audit's runs.

The runs of a quick test fall within one second, so `int(time.time())` gives them all one seed.
"""

import re
import time
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.trials import Runner, Trial
from pytest_gpudet._values.distance import is_numeric, numbers
from pytest_gpudet._values.recorder import Key, Leaf

# Five times that are 61 seconds apart fit between two multiples of five minutes. There the second
# and the minute advance evenly in every time zone, and the hour and the date stay the same.
_PERIOD, _STEP = 300, 61
_ORDER = (2, 0, 4, 1, 3)  # so that a count of the runs does not advance with the clock
_PHASE = 0.111111  # a simulated clock's steps are longer by this, to move each decimal of a second
_MOST_BYTES = 2**23  # in a value that may hold times
_TELLS = "it tells the time"


def run_lagging(run: Runner, conditions: Conditions, reference: Trial, *, last: bool) -> Trial:
    """Make a run with the clock set back, and fall back to the real clock if that is uninformative.

    Correct code may raise there, when it compares a server's time with ours, or it may keep waiting
    for a time that an earlier run stored.
    """
    patience = reference.patience
    lagging = conditions._replace(clock_lags_for=patience)
    trial = run(lagging, reference, last=last)
    if not (trial.error or trial.skipped or (trial.seconds >= patience and trial.fails(reference))):
        return trial
    true = run(conditions, reference)
    if trial.error and not true.fails(reference) and not run(lagging, reference).error:
        return trial  # it raised by chance, and not because of the clock
    why = "the test behaves differently on that clock"
    reference.left_out = reference.left_out | {"the run with the clock set back": why}
    return true


def find_times(run: Runner, true: Trial, other: Trial, keys: Iterable[Key]) -> dict[Key, str]:
    """Find the values that differ in another run only because they tell the time.

    The clock is set to evenly spaced times. A time then advances evenly, in any unit or format,
    and a value that is seeded from it does not. One that differs even on the real clock may be too
    fine for a running clock, or simply random. It gets simulated clocks, and twice as many.
    """
    keys = [x for x in keys if len(_elements(other.values[x]))]
    lags = other.conditions.clock_lags_for
    if not keys or 0 < lags <= other.seconds:
        return {}
    base = other.conditions if lags else true.conditions
    latest = (time.time() // _PERIOD - 1) * _PERIOD

    @cache
    def at(start: float, n: int, turn: int = 0) -> Trial:
        if lags:
            return run(base._replace(clock_lag=time.time() - start - n * _STEP - 0.1), true)
        return run(base._replace(clock_start=start + n * _STEP, clock_phase=(n + 1) * _PHASE), true)

    control = cache(lambda turn: run(base._replace(clock_lags_for=0), true))

    def elements(trial: Trial, key: Key) -> Any:
        """A fresh process sends only the digest of a value that equals the first run's."""
        leaf, known = trial.values.get(key), true.values[key]
        return _elements(known if leaf and leaf.bits == known.bits else leaf)

    def why(key: Key, start: float) -> str | None:
        trials = [trial for _, trial in sorted({n: at(start, n) for n in _ORDER}.items())]
        if lags and any((each.error or each.skipped) and key not in each.values for each in trials):
            return "it may tell the time, but the test fails on the clock that would show that"
        first, second, *rows = (elements(each, key) for each in (true, other, *trials))
        if any(len(each) != len(second) for each in (first, *rows)):
            return None
        series = np.array(rows)
        is_constant = (series == series[0]).all(axis=0)
        is_even = _advance_evenly(series, start) | (not lags and _are_decimals(series))
        if not (is_constant | is_even).all():
            return None
        # The runs fell in different hours or days, if each clock gives its own value again.
        if (coarse := is_constant & (first != second)).any():
            earlier, later = (second, first) if lags else (first, second)
            for again in (elements(control(turn), key) for turn in _ORDER):
                if len(again) != len(later):
                    return None
                if ((series[0] != earlier) | (again != later))[coarse].any():
                    return None
        return _TELLS

    def is_fine_time(key: Key) -> bool:
        seen = elements(other, key)
        if all(np.array_equal(elements(at(latest, n), key), seen) for n in _ORDER[:2]):
            return False  # no time is the same on three clocks
        if not (why(key, latest) and why(key, latest - _PERIOD + 7)):
            return False
        return np.array_equal(elements(at(latest, 0), key), elements(at(latest, 0, turn=1), key))

    with np.errstate(all="ignore"):
        if lags:
            return {key: reason for key in keys if (reason := why(key, latest))}
        if not at(latest, _ORDER[0]).sites.get("clock"):
            return {}
        return {key: _TELLS for key in keys if is_fine_time(key)}


def _are_decimals(series: Any) -> Any:
    """Return True for each column that advances as the decimals of a second do, and wraps."""
    whole = 10 ** np.ceil(np.log10(series.max(axis=0).clip(1) + 1))
    return (abs(np.diff(series, axis=0) % whole - _PHASE * whole) < 1).all(axis=0)


def _advance_evenly(series: Any, start: float) -> Any:
    """Return True for each column that is a linear function of the time, apart from rounding."""
    steps = np.diff(series, axis=0)
    low, high = steps.min(axis=0), steps.max(axis=0)
    # Rounding leaves steps of two sizes.
    are_even = (np.isclose(steps, low, 0.01, 0) | np.isclose(steps, high, 0.01, 0)).all(axis=0)
    # A count of periods since 1970 stands still at some steps, if a period is longer than a step.
    expected = series[0] / start * _STEP * len(steps)
    counts_periods = (expected >= 1) & (low >= 0) & (abs(steps.sum(axis=0) - expected) <= 1)
    return are_even & ((low * high > 0) | counts_periods)


def _elements(leaf: Leaf | None) -> Any:
    """Return a value as numbers. A text gives its numbers, and a checksum of each other part."""
    if leaf is None or leaf.data is None or not 0 < len(leaf.data) <= _MOST_BYTES:
        return np.empty(0)
    if is_numeric(leaf.dtype) or re.search("bool|datetime64|timedelta64", leaf.dtype):
        return np.nan_to_num(np.concatenate(list(numbers(leaf))))
    parts = re.findall(rb"\d+|\D+", bytes(leaf.data).replace(b"\0", b""))
    return np.array([float(x) if x.isdigit() else zlib.crc32(x) for x in parts], float)
