"""How long each thing that users run takes as a whole process, beside a plain run of it."""

import json
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.locating import MODEL
from tests.benchmarks.row import Row, whole_processes
from tests.benchmarks.suite import Suite, trivial

_TRAINS = """
    import functools, os, random, time
    {module}
    def train():
        model = build()
        {line}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(Tokens(), 4, num_workers=FAULT == "worker"):
            step(model, optimizer, batch)
        return {{name: (each, each.grad) for name, each in model.named_parameters()}}
"""
_AS_TEST = """
    def test_it(): return train()
"""
_AS_SCRIPT = """
    torch.manual_seed(0)
    results = train()
"""
_CHECKS = """
    def test_it():
        model, batch = build().eval(), torch.randint(99, (4, 64))
        whole, rows = model(batch), torch.cat([model(row[None]) for row in batch])
        {check}
"""
_EXACTLY = "torch.testing.assert_close(whole, {}, rtol=0, atol=0)"
_POLLUTER = """
    def test_earlier(): torch.set_default_dtype(torch.float64)
"""
_SCALES = "for n, name in enumerate(NAMES): model[0].weight.data[ord(name)] *= n"
_ALIKE = """
    import numpy as np, pytest
    def noise(shape): return np.random.default_rng().normal(0, 1e-9, shape)
    @pytest.mark.parametrize("size", range(1, 1 + {count}))
    def test_it(size):
        out = np.ones((size, 8)) + noise((size, 8))
        assert np.allclose(out, 1)
"""
_REPEATS = "--gpudet-repeat=30", "--gpudet-shake=memory"
_ROUNDS = 1  # a group of these takes minutes


def _trains(fault: str | None = None, line: str = "", module: str = "") -> str:
    return MODEL.format(fault=fault) + _TRAINS.format(line=line, module=module)


def _checks(check: str, earlier: str = "") -> str:
    return MODEL.format(fault=None) + earlier + _CHECKS.format(check=check)


class _Fault(NamedTuple):
    source: str
    cause: str
    limit: float = 2
    flags: tuple[str, ...] = _REPEATS


_IN_TRAINING = {
    "an op that varies": _Fault(_trains("atomic"), "unordered-sum"),
    "a module's own generator": _Fault(_trains("generator"), "hidden-state"),
    "an unwritten parameter": _Fault(_trains("empty"), "uninitialized-memory"),
    "entropy in a worker": _Fault(_trains("worker"), "unseeded-entropy"),
    "a seed from the clock": _Fault(_trains(line="torch.manual_seed(time.time_ns())"), "clock"),
    "entropy read at import": _Fault(
        _trains(line="torch.manual_seed(G.integers(2**31))", module="G = np.random.default_rng()"),
        "unseeded-entropy",
    ),
    "a table built on first use": _Fault(
        _trains(line="table()", module="table = functools.cache(lambda: torch.randn(9))"),
        "first-run",
    ),
    "a set's order": _Fault(
        _trains(line=f"NAMES = list(set('ABCDEFGH')); {_SCALES}".replace("; ", "\n        ")),
        "hash-order",
        4,
        ("--gpudet-audit",),
    ),
    "a seed from hash()": _Fault(
        _trains(line="torch.manual_seed(hash('layer'))"), "hash-order", 4, ("--gpudet-audit",)
    ),
}
_IN_CHECKS = {
    "a check that fails by a bug": _Fault(_checks(_EXACTLY.format("rows * 1.1")), "always-fails"),
    "a check that fails by rounding": _Fault(
        _checks(_EXACTLY.format("rows / 3 * 3")), "always-fails"
    ),
    "a bound that is never met": _Fault(_checks("assert whole.std() > 9"), "always-fails"),
    "a check that fails at some seeds": _Fault(
        _checks("assert whole[0, 0, 0] > 0"),
        "seed-dependent",
        flags=("--gpudet-test-seed=1",),
    ),
    "an earlier test's setting": _Fault(
        _checks("assert whole.dtype == torch.float32", _POLLUTER), "order-dependent", 4, ()
    ),
}
_MODES = {
    "an audit": "--gpudet-audit",
    "margins": "--gpudet-margins",
    "storing a trace": "--gpudet-trace=stored",
    "comparing with that": "--gpudet-against=stored",
}
_IN_SCRIPTS = ("an op that varies", "entropy in a worker", "a seed from the clock", "a set's order")


def _check(suite: Suite, work: str, cause: str) -> None:
    tests = json.loads((suite.folder / "report.json").read_text())["tests"]
    has_line = cause not in ("always-fails", "seed-dependent")
    if [(x["cause"], bool(x["culprit"]) or not has_line) for x in tests[-1:]] != [(cause, True)]:
        raise RuntimeError(f"{work} found {tests[-1]['cause']}, at {tests[-1]['culprit']}")


def _of_test(root: Path, work: str, fault: _Fault, *, fails: bool) -> Row:
    suite, flags = Suite(root, fault.source), ("--gpudet-diagnose", "--gpudet-report=report.json")
    ours = partial(suite.ours, *flags, *fault.flags, status=1)
    plain = partial(suite.run, "-pempty", status=None if fails else 0)
    row = whole_processes(work, "one plain run", fault.limit, ours, plain, rounds=_ROUNDS)
    _check(suite, work, fault.cause)
    return row


def of_tests(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("diagnosis in a transformer", "", None, 1, "needs PyTorch")
        return
    for work, fault in _IN_TRAINING.items():
        yield _of_test(root, work, fault._replace(source=fault.source + _AS_TEST), fails=False)
    for work, fault in _IN_CHECKS.items():
        yield _of_test(root, work, fault, fails=True)


def of_passing_tests(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("a transformer's test that passes", "", None, 1, "needs PyTorch")
        return
    for size, width in ("small", 64), ("large", 768):
        source = _checks("torch.testing.assert_close(whole, rows, rtol=0, atol=1e-3)")
        suite = Suite(root, source.replace("build()", f"build({width})"))
        for work, flag in _MODES.items():
            work, ours = f"{work}, {size} model", partial(suite.ours, flag)
            yield whole_processes(work, "one plain run", 4, ours, suite.plain, rounds=_ROUNDS)


def of_scripts(root: Path) -> Iterator[Row]:
    if not find_spec("torch"):
        yield Row("the command, on a transformer", "", None, 1, "needs PyTorch")
        return

    def row(work: str, suite: Suite, *flags: str, status: int = 0) -> Row:
        ours = partial(suite.command, *flags, status=status)
        return whole_processes(work, "under python", 4, ours, suite.script, rounds=_ROUNDS)

    sound = Suite(root, _trains() + _AS_SCRIPT)
    yield row("a script that passes", sound)
    yield row("storing a script's trace", sound, "--trace=stored")
    yield row("comparing a script with that", sound, "--against=stored")
    faults = {work: _IN_TRAINING[work] for work in _IN_SCRIPTS}
    for work, fault in faults.items():
        suite = Suite(root, fault.source + _AS_SCRIPT)
        yield row(f"a script with {work}", suite, "--report=report.json", status=1)
        _check(suite, work, fault.cause)
    unseeded = Suite(root, _trains() + "    results = train()")
    yield row("a script that forgets to seed", unseeded, status=1)


def of_suites(root: Path) -> Iterator[Row]:
    one, many = (Suite(root, _ALIKE.format(count=count)) for count in (1, 30))
    runs = (partial(suite.ours, "--gpudet-audit", status=1) for suite in (many, one))
    yield whole_processes("30 failures with one culprit", "one of them", 3, *runs, rounds=3)

    text = trivial(1000, "import numpy as np")
    text = text.replace("test_377(): pass", "test_377(): np.set_printoptions(precision=2)")
    suite = Suite(root, text + "\ndef test_it(): assert str(np.array([0.125])) == '[0.125]'")
    ours = partial(suite.ours, "--gpudet-diagnose", "--gpudet-report=report.json", status=1)
    work, plain = "a polluter among 1,000 tests", partial(suite.run, "-pempty", status=1)
    yield whole_processes(work, "one plain run", 20, ours, plain, rounds=_ROUNDS)
    _check(suite, work, "order-dependent")

    if not find_spec("scipy"):
        yield Row("a real suite", "", None, 1, "needs SciPy")
        return
    real = Suite(root, "")
    tests = "--pyargs", "scipy.cluster", "scipy.linalg.tests.test_decomp_cholesky"
    ours, plain = partial(real.ours, "--gpudet-audit", *tests), partial(real.run, "-pempty", *tests)
    yield whole_processes("an audit of SciPy's tests", "one plain run", 8, ours, plain, rounds=1)
