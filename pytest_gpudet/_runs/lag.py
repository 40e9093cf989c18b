"""Set the wall clock back by about a minute, in one of an audit's runs.

The runs of a quick test fall within one second, so `int(time.time())` gives them all one seed.
"""

import time

import numpy as np

from pytest_gpudet._conditions.conditions import CLOCK_LAG, Conditions
from pytest_gpudet._runs.trials import Runner, Trial
from pytest_gpudet._values.distance import numbers
from pytest_gpudet._values.recorder import Leaf

_UNITS = (60, 1, 1e-3, 1e-6, 1e-9)  # in seconds


def run_lagging(run: Runner, conditions: Conditions, reference: Trial, *, last: bool) -> Trial:
    """Make a run with the clock set back, and fall back to the real clock if that is uninformative.

    Correct code may raise there, when it compares a server's time with ours, or it may keep waiting
    for a time that an earlier run stored.
    """
    began, patience = time.time(), 3 * reference.seconds + 2
    lagging = conditions._replace(clock_lags_for=patience)
    trial = run(lagging, reference, last=last)
    if not (trial.fails(reference) or trial.skipped):
        return trial
    if not (trial.error or trial.skipped or trial.seconds >= patience):
        a, b = reference.values, trial.values
        only_times = a.keys() == b.keys() and all(_agree(a[key], b[key], began) for key in a)
        return run(conditions, reference, last=last) if only_times else trial
    true = run(conditions, reference)
    if trial.error and not true.fails(reference) and not run(lagging, reference).error:
        return trial  # it raised by chance, and not because of the clock
    why = "the test behaves differently on that clock"
    reference.left_out = reference.left_out | {"the run with the clock set back": why}
    return true


def _agree(true: Leaf, lagging: Leaf, now: float) -> bool:
    """Whether two values are equal, or were never recorded and only tell the time of day."""
    if true.bits == lagging.bits or not true.is_doubtful:
        return true.bits == lagging.bits
    is_float = "float" in true.dtype or "complex" in true.dtype
    if not (is_float or (true.shape and ("int" in true.dtype or "bool" in true.dtype))):
        return True  # text, a datetime or one integer, such as the minute
    if true.type != lagging.type or true.data is None or lagging.data is None:
        return False
    x, y = (np.concatenate(list(numbers(each))) for each in (true, lagging))
    moved = (x - y)[(x != y) & ~np.isnan(x)]
    # A timestamp may be rounded to the minute, and so move by one minute or by two.
    is_timestamp = np.any([abs(moved * unit - CLOCK_LAG) < 60 for unit in _UNITS], axis=0)
    fields = np.subtract(time.localtime(now)[:8], time.localtime(now - CLOCK_LAG)[:8])
    return bool((is_timestamp | np.isin(moved, fields)).all())
