"""The functions that tests call. They work outside pytest too."""

import dataclasses
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

from pytest_gpudet._libraries import registry
from pytest_gpudet._seeding.generators import Seeding
from pytest_gpudet._seeding.seeds import check_seed, nth_seed
from pytest_gpudet._values import active

if TYPE_CHECKING:
    from pytest_gpudet._assertions.draws import NoDraws
    from pytest_gpudet._comparing.parting import Parting
    from pytest_gpudet._values.recorder import Values

_Value = TypeVar("_Value")
# A fair coin seems to ignore the seed once in 2**63 tests. Most functions need only a few calls.
_FEWEST_SEEDS, _MOST_SEEDS = 3, 64


def record(name: str, value: _Value) -> _Value:
    """Record a value that must have the same bits in every run, and return it.

    A name may be used many times. This also works in a module- or session-scoped fixture, in
    another thread and in a child process. Outside a test or an audit it only returns the value.
    """
    __tracebackhide__ = True
    run = active.run
    if run is None and not _is_a_tests_child():
        return value
    if not isinstance(name, str):
        raise TypeError(f"record(name, value) takes a string first, got {type(name).__name__}")
    if run is None:
        from pytest_gpudet._values.run import record_in_child

        record_in_child(name, value, _call_site())
    else:
        run.record(name, value, _call_site())
    return value


def _is_a_tests_child() -> bool:
    from pytest_gpudet._values import channel

    return channel.in_child()


def _call_site() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pytest_gpudet._"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators within the block, and restore their states afterwards."""
    with closing(Seeding(check_seed(seed))):
        yield


def assert_same_bits(a: object, b: object) -> None:
    """Fail unless the two values have the same structure, dtypes, shapes and bytes."""
    __tracebackhide__ = True
    _offer("assert_same_bits", a=a, b=b)
    first = _snapshot(a)
    _require_same("The values differ.", first, _snapshot(b, first))


def assert_equivalent(
    a: Callable[[], object],
    b: Callable[[], object],
    *,
    exact: bool = False,
    tolerance: float | None = None,
) -> "Parting":
    """Fail unless `a()` and `b()` differ by no more than rounding, and say where they diverge.

    Both start from the same generator states, and may be called more than once. With `exact`, no
    bit may differ. With `tolerance`, the check passes if and only if each result's relative L2
    error is within it. Returns the comparison, with the keys of `parting` as attributes.
    """
    __tracebackhide__ = True
    from pytest_gpudet._assertions.equivalence import compared
    from pytest_gpudet._patching.ownership import shorten
    from pytest_gpudet._report.parting import describe

    for function in (a, b):
        if not callable(function):
            raise TypeError(
                f"assert_equivalent takes two functions, got {type(function).__name__}. It must "
                "see the ops run, so write assert_equivalent(lambda: old(x), lambda: new(x))"
            )
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number that is not negative, got {tolerance}")
    parting, first, second = compared(a, b, lambda x: x.fails(exact=exact, tolerance=tolerance))
    _offer("assert_equivalent", a=first, b=second)
    fails = parting.fails(exact=exact, tolerance=tolerance)
    parting = dataclasses.replace(parting, was_raised=fails)
    if active.run is not None and (fails or active.run.parting is None):
        active.run.parting = parting
    elif active.run is None and fails:
        active.parting = parting
    parting = parting.shortened(lambda site: shorten(site, os.getcwd()))
    if fails:
        raise AssertionError(describe(parting, tolerance, exact=exact))
    return parting


def assert_respects_seed(fn: Callable[[], object]) -> None:
    """Fail unless `fn()` repeats at one seed, varies between seeds, and varies between calls."""
    __tracebackhide__ = True
    from pytest_gpudet._values.recorder import fingerprint

    if not callable(fn):
        raise TypeError(f"assert_respects_seed takes a function, got {type(fn).__name__}")
    start = active.run.seed if active.run else 0
    outputs, advances = set(), False
    for n in range(_MOST_SEEDS):
        with seeded(seed := nth_seed(start, n)):
            _offer("assert_respects_seed", result=(result := fn()))
            first = _snapshot(result)
            advances |= fingerprint(_snapshot(fn(), first)) != fingerprint(first)
        with seeded(seed):
            again = _snapshot(fn(), first)
        _require_same(f"The same seed ({seed}) gave different bits.", first, again)
        outputs.add(fingerprint(first))
        if n + 1 >= _FEWEST_SEEDS and len(outputs) > 1 and advances:
            return
    if len(outputs) == 1:
        raise AssertionError(
            f"All {_MOST_SEEDS} seeds gave the same bits. The function ignores the global seed, "
            "or draws no random numbers."
        )
    raise AssertionError(
        f"At each of {_MOST_SEEDS} seeds, a second call without reseeding gave the same bits. The "
        "function does not advance its generator."
    )


def assert_batch_invariant(fn: Callable[..., object], *arrays: object, axis: int = 0) -> None:
    """Fail unless each row of `fn(*arrays)` has the same bits in any batch.

    Each row is tried alone, in batches of other sizes, at another position, and beside other rows.
    Every array is batched along `axis`.
    """
    __tracebackhide__ = True
    from pytest_gpudet._assertions.batches import objection
    from pytest_gpudet._assertions.rows import Rows

    if not callable(fn):
        raise TypeError(f"assert_batch_invariant takes a function first, got {type(fn).__name__}")
    rows = Rows(fn, arrays, operator.index(axis))
    _offer("assert_batch_invariant", result=rows.result)
    if message := objection(rows):
        raise AssertionError(message)
    if rows.are_all_equal():
        raise ValueError(
            "assert_batch_invariant needs rows that differ. These are all equal, so a leak "
            "between rows would not show"
        )


def assert_no_draws() -> "NoDraws":
    """Fail if the block advances a global generator, and name the generator and the line."""
    from pytest_gpudet._assertions.draws import NoDraws

    return NoDraws()


def _offer(name: str, /, **operands: object) -> None:
    from pytest_gpudet._values.unasked.assertions import offer

    offer(name, operands, _call_site())


def _snapshot(value: object, reference: "Values | None" = None) -> "Values":
    __tracebackhide__ = True
    from pytest_gpudet._values.recorder import Recorder

    recorder = Recorder(reference)
    recorder.add("value", value, registry.loaded())
    return recorder.values


def _require_same(headline: str, a: "Values", b: "Values") -> None:
    __tracebackhide__ = True
    from pytest_gpudet._values.recorder import same_values

    if not same_values(a, b):
        from pytest_gpudet._report.differences import describe
        from pytest_gpudet._values.difference import compare

        raise AssertionError(f"{headline}\n\n{describe(compare(a, b))}")
