"""How long a whole pytest takes to name a cause and verify its command."""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tests.benchmarks.row import Row, interleaved
from tests.benchmarks.suite import Suite, trivial

_IMPORTS = "import itertools, os, time, numpy as np\ncalls = itertools.count()\n"
_SEEDS = {  # what a test seeds its generator with, to have each cause
    "unseeded-entropy": "None",
    "clock": "time.time_ns()",
    "hidden-state": "next(calls)",
    "first-run": "min(next(calls), 1)",
    "hash-order": "abs(hash('layer'))",
    "process-dependent": "os.getpid()",
}
_ALIKE = """
    import numpy as np, pytest
    def noise(shape): return np.random.default_rng().normal(0, 1e-9, shape)
    @pytest.mark.parametrize("size", range(1, 1 + {count}))
    def test_it(size):
        out = np.ones((size, 8)) + noise((size, 8))
        assert np.allclose(out, 1)
"""
# xdist's `loadfile` keeps the file on one worker, which so has all the earlier tests to search.
_WORKERS = {"": (), ", -n 2": ("-pxdist", "-n2", "--dist=loadfile")}


def rows(root: Path) -> Iterator[Row]:
    for cause, seed in _SEEDS.items():
        text = f"{_IMPORTS}def test_it(): return np.random.default_rng({seed}).random(100)"
        flags = "--gpudet-repeat=3", "--gpudet-processes=2"
        yield timed(f"diagnosis of {cause}", 10, Suite(root, text), cause, *flags)

    one, many = (Suite(root, _ALIKE.format(count=count)) for count in (1, 30))
    runs = (partial(suite.ours, "--gpudet-audit", status=1) for suite in (many, one))
    thirty, alone = interleaved(*runs, rounds=3, clock=time.perf_counter)
    detail = f"{thirty:.1f} s, {alone:.1f} s"
    yield Row("30 failures with one culprit", "one of them", thirty / alone, 3, detail)

    text = trivial(1000, "import numpy as np")
    text = text.replace("test_377(): pass", "test_377(): np.set_printoptions(precision=2)")
    text += "\ndef test_it(): assert str(np.array([0.125])) == '[0.125]'"
    for label, flags in _WORKERS.items():
        work = f"a polluter among 1,000 tests{label}"
        yield timed(work, 30, Suite(root, text), "order-dependent", *flags)


def timed(work: str, limit: float, suite: Suite, cause: str, *flags: str) -> Row:
    start = time.perf_counter()
    suite.ours("--gpudet-diagnose", "--gpudet-report=report.json", *flags, status=1)
    seconds = time.perf_counter() - start
    tests = json.loads((suite.folder / "report.json").read_text())["tests"]
    if (found := [each["cause"] for each in tests if each["cause"]]) != [cause]:
        raise RuntimeError(f"{work} found {found}")
    return Row(work, f"{limit} s", seconds / limit, 1, f"{seconds:.1f} s")
