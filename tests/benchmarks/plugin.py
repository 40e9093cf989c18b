"""The plugin's rows: whole pytest processes, beside the same suite under plain pytest or a peer."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tests.benchmarks import row
from tests.benchmarks.row import Row
from tests.benchmarks.suite import Suite, trivial

interleaved = partial(row.interleaved, clock=time.perf_counter)
ROUNDS = 15
# Our third run passes, or we would stop early and do less than the peer.
FAILS = """
    import sys
    calls = []
    def test_it():
        calls.append(None)
        big = b"x" * {size}
        assert len(calls) == 3 and "pytest_gpudet" in sys.modules
"""
RECORDS = """
    import time, numpy as np, pytest
    array = np.arange(2**25)
    [array.copy(), array.copy()]  # a virtual machine is slow the first time that it touches memory
    @pytest.mark.deterministic(repeats=8)
    def test_it(gpudet):
        start = time.perf_counter()
        gpudet.record("array", array)
        middle = time.perf_counter()
        array.copy()
        with open("times", "a") as file:
            print(middle - start, time.perf_counter() - middle, file=file)
"""
USUAL = ["xdist", "anyio"]  # plugins that most environments load
SCIPY = ("test_matfuncs", "test_decomp_cholesky", "test_solvers")
HOLDS_ARRAYS = """
    import numpy as np
    def test_it():
        a, b = np.ones(2**23), np.arange(2.0**23)
"""
HOLDS = """
    import time, filelock, pytest
    @pytest.fixture
    def peer():
        with filelock.FileLock("lock"):
            yield
    @pytest.fixture
    def span({lock}):
        start = time.monotonic()
        yield
        with open("spans", "a") as file:
            print(start, time.monotonic(), file=file)
"""
TURN = """
    def test_holds_{n}(span): time.sleep(0.005)
    def test_needs_no_device_{n}(): time.sleep(0.003)
"""


def _seconds(ours: float, theirs: float) -> str:
    return f"{ours:.3g} s, {theirs:.3g} s"


def _unmarked(root: Path) -> Iterator[Row]:
    suite = Suite(root, trivial(5000, "import random, numpy.random"))
    ours, plain, peer = interleaved(
        suite.ours, suite.plain, partial(suite.run, "-prandomly"), rounds=ROUNDS
    )
    detail = f"{_seconds(ours, plain)}; pytest-randomly {peer / plain:.2f}x"
    yield Row("5,000 unmarked tests", "plain pytest", ours / plain, 1.06, detail)

    work = "the same, PyTorch imported"
    if not find_spec("torch"):
        yield Row(work, "plain pytest", None, 1.06, "needs PyTorch")
        return
    suite = Suite(root, trivial(5000, "import random, numpy.random, torch"))
    ours, plain = interleaved(suite.ours, suite.plain, rounds=ROUNDS)
    yield Row(work, "plain pytest", ours / plain, 1.06, _seconds(ours, plain))


def _start_up(root: Path) -> Iterator[Row]:
    check = "assert not {'numpy', 'cupy', 'filelock'} & set(sys.modules)"
    suite = Suite(root, f"import sys\ndef test_it(): {check}")
    ours, plain, both = interleaved(
        suite.ours, suite.plain, partial(suite.ours, "-ptime_machine"), rounds=5 * ROUNDS
    )
    detail = f"{_seconds(ours, plain)}; with time-machine's own plugin {both / plain:.2f}x"
    yield Row("start-up, one test", "plain pytest", ours / plain, 1.12, detail)


def _repeats(root: Path) -> Iterator[Row]:
    suite = Suite(root, trivial(20, "import numpy.random"))
    for work, others in ("20 tests x 1,000 repeats", []), ("the same, with xdist and anyio", USUAL):
        if not all(map(find_spec, others)):
            yield Row(work, "pytest-repeat", None, 0.55, "needs anyio")
            continue
        loaded = [f"-p{name}" for name in others]
        ours, peer = interleaved(
            partial(suite.ours, *loaded, "--gpudet-repeat=1000"),
            partial(suite.run, *loaded, "-prepeat", "--count=1000"),
            rounds=5,
        )
        yield Row(work, "pytest-repeat", ours / peer, 0.55, _seconds(ours, peer))


def _memory(root: Path) -> Iterator[Row]:
    value = "import numpy as np\ndef test_it(): return np.ones(2**18)"
    for work, text, repeats in (
        ("memory, 100 tests x 1,000 repeats", trivial(100), 1000),
        ("memory, 3,000 repeats of 2 MB", value, 3000),
    ):
        many, few = (Suite(root, text).ours(f"--gpudet-repeat={n}") for n in (repeats, 3))
        yield Row(work, "3 repeats", many / few, 1.15, f"{many:.0f} MB, {few:.0f} MB")


def _reruns(root: Path) -> Iterator[Row]:
    suite = Suite(root, FAILS.format(size=1))
    ours, peer = interleaved(
        partial(suite.ours, "--gpudet-rerun=1000", status=1),
        partial(suite.run, "-prerunfailures", "--reruns=1000", status=1),
        rounds=5,
    )
    yield Row("1,000 reruns", "pytest-rerunfailures", ours / peer, 0.5, _seconds(ours, peer))
    suite = Suite(root, FAILS.format(size=50 * 2**20))
    many, few = (suite.ours(f"--gpudet-rerun={n}", status=1) for n in (1000, 10))
    detail = f"{many:.0f} MB, {few:.0f} MB"
    yield Row("memory, 1,000 reruns with 50 MB", "10 reruns", many / few, 1.15, detail)


def _recording(root: Path) -> Iterator[Row]:
    suite = Suite(root, RECORDS)
    suite.ours()
    (first, *later), copies = suite.numbers("times")
    copy = statistics.median(copies)
    for work, seconds in ("first run", first), ("later runs", statistics.median(later)):
        yield Row(
            f"256 MB value, {work}", "a NumPy copy", seconds / copy, 2, _seconds(seconds, copy)
        )


def _all_values(root: Path) -> Iterator[Row]:
    work, beside = "all values, in SciPy's tests", "auto"
    if find_spec("scipy"):
        suite = Suite(root, "")
        flags = "--gpudet-repeat=5", "--pyargs", *(f"scipy.linalg.tests.{x}" for x in SCIPY)
        everything = partial(suite.ours, *flags, "--gpudet-values=all")
        everything()  # its rewritten modules are cached apart
        ours, usual = interleaved(everything, partial(suite.ours, *flags), rounds=3)
        yield Row(work, beside, ours / usual, 1.25, _seconds(ours, usual))
    else:
        yield Row(work, beside, None, 1.25, "needs SciPy")
    suite = Suite(root, HOLDS_ARRAYS)
    ours, usual = (
        suite.ours("--gpudet-repeat=20", f"--gpudet-values={x}") for x in ("all", "auto")
    )
    detail = f"{ours:.0f} MB, {usual:.0f} MB"
    yield Row(
        "memory added by all values, 20 runs",
        "one run's 128 MB",
        (ours - usual) / 128,
        1.05,
        detail,
    )


def _second_interpreter(root: Path) -> Iterator[Row]:
    work, beside = "an audit of SciPy's tests", "one interpreter"
    if not find_spec("scipy"):
        yield Row(work, beside, None, 1.35, "needs SciPy")
        return
    graphs = (f"scipy.sparse.csgraph.tests.test_{x}" for x in ("shortest_path", "matching"))
    flags = "--gpudet-audit", "--pyargs", *graphs, "scipy.cluster.tests.test_hierarchy"
    audit = partial(Suite(root, "").ours, *flags)
    audit("--collect-only")  # to cache its rewritten modules
    ours, alone = interleaved(audit, partial(audit, "--gpudet-processes=0"), rounds=3)
    yield Row(work, beside, ours / alone, 1.35, _seconds(ours, alone))


def _sharing(root: Path) -> Iterator[Row]:
    def share(lock: str, *arguments: str) -> float:
        turns = "".join(TURN.format(n=n) for n in range(300))
        suite = Suite(root, HOLDS.format(lock=lock) + turns)
        suite.run("-pxdist", "-n2", "--dist=each", *arguments)
        starts, ends = suite.numbers("spans")
        return (sum(ends) - sum(starts)) / (max(ends) - min(starts))

    flags = "-pgpudet", "--gpudet-devices=cpu:1", "--gpudet-lock-dir=locks"
    rounds = [(share("gpudet", *flags), share("peer")) for _ in range(5)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    work = "one device, two workers, 5 ms holds"
    yield Row(work, "always busy", ours, 0.8, f"a default FileLock {peer:.2f}", at_least=True)


def _growth(root: Path) -> Iterator[Row]:
    """Linear growth is at most tenfold, since start-up does not grow."""
    for work, small, large in (
        ("tests", (500, 10), (5000, 10)),
        ("repeats", (5, 1000), (5, 10_000)),
    ):
        peaks: dict[int, float] = {}

        def run(suite: Suite, repeats: int, which: int, peaks: dict[int, float] = peaks) -> None:
            peaks[which] = suite.ours(f"--gpudet-repeat={repeats}")

        runs = (
            partial(run, Suite(root, trivial(tests)), repeats, which)
            for which, (tests, repeats) in enumerate((large, small))
        )
        many, few = interleaved(*runs, rounds=5)
        detail = f"{_seconds(many, few)}; {peaks[0]:.0f} MB, {peaks[1]:.0f} MB"
        yield Row(f"ten times the {work}", "5,000 runs", many / few, 10.5, detail)


GROUPS = {
    "unmarked": _unmarked,
    "start-up": _start_up,
    "repeats": _repeats,
    "memory": _memory,
    "reruns": _reruns,
    "recording": _recording,
    "values": _all_values,
    "audit": _second_interpreter,
    "sharing": _sharing,
    "growth": _growth,
}
