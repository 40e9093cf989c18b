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
_MOST_BYTES = 2**23  # in a value that may hold times


def run_lagging(run: Runner, conditions: Conditions, reference: Trial, *, last: bool) -> Trial:
    """Make a run with the clock set back, and fall back to the real clock if that is uninformative.

    Correct code may raise there, when it compares a server's time with ours, or it may keep waiting
    for a time that an earlier run stored.
    """
    patience = 3 * reference.seconds + 2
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


def find_times(run: Runner, true: Trial, lagging: Trial, keys: Iterable[Key]) -> dict[Key, str]:
    """Find the values that differ on the lagging clock only because they tell the time.

    The clock is set to evenly spaced times. A time then advances evenly, in any unit or format,
    and a value that is seeded from it does not.
    """
    keys = [x for x in keys if true.values[x].is_doubtful and len(_elements(lagging.values[x]))]
    if not keys or lagging.seconds >= lagging.conditions.clock_lags_for:
        return {}
    start = (time.time() // _PERIOD - 1) * _PERIOD + 0.1
    made = {
        n: run(lagging.conditions._replace(clock_lag=time.time() - start - n * _STEP), true)
        for n in _ORDER
    }
    trials = [made[n] for n in sorted(made)]
    control = cache(lambda: run(lagging.conditions._replace(clock_lags_for=0), true))

    def elements(trial: Trial, key: Key) -> Any:
        """A fresh process sends only the digest of a value that equals the first run's."""
        leaf, known = trial.values.get(key), true.values[key]
        return _elements(known if leaf and leaf.bits == known.bits else leaf)

    def why(key: Key) -> str | None:
        if any((each.error or each.skipped) and key not in each.values for each in trials):
            return "it may tell the time, but the test fails on the clock that would show that"
        now, before, *series = (elements(each, key) for each in (true, lagging, *trials))
        if any(len(each) != len(before) for each in (now, *series)):
            return None
        is_constant = (series == series[0]).all(axis=0)
        if not (is_constant | _advance_evenly(np.array(series), start)).all():
            return None
        # The lag crossed into another hour or day, if each clock gives its own value again.
        if (coarse := is_constant & (now != before)).any():
            again = elements(control(), key)
            if len(again) != len(now) or ((series[0] != before) | (again != now))[coarse].any():
                return None
        return "it tells the time"

    with np.errstate(all="ignore"):
        return {key: reason for key in keys if (reason := why(key))}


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
