"""The rows of margins: what measuring costs, and what a search finds for the runs that it makes."""

import resource
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._margins.meter import Meter
from pytest_gpudet._margins.search import Search
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.trials import Trial
from pytest_gpudet._values import active
from pytest_gpudet._values.checks import Check
from pytest_gpudet._values.run import Run
from tests.benchmarks.row import Row, interleaved
from tests.benchmarks.suite import Suite

SWEPT = """
    import numpy as np
    def test_product():
        a, b = np.random.randn(2, 64, 64).astype("float32")
        np.testing.assert_allclose(a @ b, np.einsum("ij,jk", a, b), rtol=1e-3, atol=1e-3)
    def test_mean():
        assert abs(np.random.randn(10_000).mean()) < 1
"""
UNMEASURED = """
from pytest_gpudet._harness.runners import margins
margins.measured_sweep = lambda case, noise, seeds, last: margins.sweep(
    noise.run, noise.fresh, case.schedule, case.seed, seeds, last=last
)
"""
_SEEDS = 1000
_RATES = (*[1e-2] * 4, *[1e-3] * 4, *[1e-4] * 2, *[0] * 90)  # of the tests of each kind


def _kinds(rng: Any) -> Iterator[tuple[Any, Any, float, float]]:
    """Yield the two sides of each kind of check at every seed, and the shape of its tolerance."""
    count = len(_RATES) * _SEEDS

    def normal(*shape: int) -> Any:
        return rng.standard_normal((count, *shape), "float32")

    def in_both(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
        return function(*inputs), function(*(each.astype(float) for each in inputs))

    def layer_norm(x: Any) -> Any:
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    for rtol, atol in ((0, 1), (1, 1e-3), (1, 0)):
        yield *in_both(np.matmul, normal(6, 6), normal(6, 6)), rtol, atol
    yield *in_both(partial(np.sum, axis=1), normal(100)), 1, 1e-3
    yield *in_both(partial(np.cumsum, axis=1), normal(50)), 1, 0.1
    yield *in_both(lambda x: np.exp(x) / np.exp(x).sum(-1)[..., None], 3 * normal(4, 8)), 1, 0
    yield *in_both(layer_norm, normal(8, 3)), 1, 0.1
    yield *in_both(layer_norm, normal(4, 16)), 1, 0.1
    yield *in_both(np.linalg.solve, normal(4, 4), normal(4, 1)), 1, 1
    x = normal(4, 4)
    yield np.linalg.inv(x) @ x, np.broadcast_to(np.eye(4), x.shape), 0, 1
    yield normal(100).mean(1), np.zeros(count), 0, 1
    yield normal(100).var(1), np.ones(count), 0, 1
    yield rng.binomial(5000, 0.5, count) / 5000, np.full(count, 0.5), 0, 1
    yield (normal(60) * normal(60)).mean(1), np.zeros(count), 0, 1
    x = normal(10)
    yield (np.tanh(x + 1e-3) - np.tanh(x - 1e-3)) / 2e-3, 1 - np.tanh(x) ** 2, 1, 0.1
    x = abs(normal(5).astype(float)) + 2e-3
    yield np.log((x + 1e-3) / (x - 1e-3)) / 2e-3, 1 / x, 1, 0
    x = normal(20)
    yield x.astype("float16").astype("float32"), x, 0, 1


def _search(a: Any, b: Any, fails: Any, rtol: float, atol: float) -> tuple[bool, int]:
    """Return whether a search over these seeds' sides finds a failure, and the runs it makes."""
    numbers: dict[int, int] = {}
    runs = []

    def run(conditions: Conditions, reference: Trial | None = None, *, last: bool = False) -> Trial:
        runs.append(n := numbers.setdefault(conditions.seed, len(numbers)))
        arguments = {"a": a[n], "b": b[n], "rtol": rtol, "atol": atol}
        meter.hear(Check("assertion", "numpy.testing.assert_allclose", arguments, sys._getframe()))
        return Trial(conditions, error="AssertionError" if fails[n] else None)

    meter, no_processes = Meter(run), lambda *given: []
    with active.As(Run(0)):
        findings = Search(meter, lambda: True)(no_processes, Schedule(), 0, _SEEDS)
    return findings.failed, len(runs)


def _finding() -> Iterator[Row]:
    found = swept = runs = tests = 0
    for a, b, rtol, atol in _kinds(np.random.default_rng(0)):
        margins = (abs(a - b) / (atol + rtol * abs(b))).reshape(len(a), -1).max(1)
        for number, rate in enumerate(_RATES):
            limit = float(np.quantile(margins, 1 - rate) if rate else 10 * margins.max())
            own = slice(number * _SEEDS, (number + 1) * _SEEDS)
            fails = margins[own] > limit
            failed, made = _search(a[own], b[own], fails, rtol * limit, atol * limit)
            found, swept, runs, tests = found + failed, swept + fails.any(), runs + made, tests + 1
    beside = "a sweep of 1,000"
    yield Row("flaky checks found", beside, found / swept, 0.9, f"{found}, {swept}", at_least=True)
    yield Row("runs for that", beside, runs / tests / _SEEDS, 0.2, f"{runs:,} in {tests:,} tests")


def _childrens_time() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def rows(root: Path) -> Iterator[Row]:
    suite = Suite(root, SWEPT)
    (suite.folder / "unmeasured.py").write_text(UNMEASURED)
    sweep = partial(suite.ours, "--gpudet-sweep=2000")
    sweep()  # its rewritten module is cached apart
    ours, bare = interleaved(sweep, partial(sweep, "-punmeasured"), rounds=7, clock=_childrens_time)
    yield Row(
        "a sweep with margins", "one without", ours / bare, 1.15, f"{ours:.3g} s, {bare:.3g} s"
    )
    yield from _finding()
