"""Run cases as tests of `assert_equivalent`, and grade the report against the truth."""

import io
import json
import linecache
import re
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from pytest_gpudet import assert_equivalent
from tests.corpus import pairs

SMALLEST = 1e-5  # the smallest change that must never pass
SMALL = 0.045  # a change under this is of the size of bfloat16's rounding in a real model


class Result(NamedTuple):
    case: pairs.Case
    pair: pairs.Pair
    parting: dict  # as in the report; empty if the comparison crashed
    message: str
    seconds: float  # of CPU, in `assert_equivalent`

    @property
    def grade(self):
        verdict = self.parting.get("verdict", "crash")
        if verdict in ("crash", "undecided"):
            return verdict
        if not self.case.fault:
            return "false alarm" if verdict == "differs" else "right pass"
        return _grade_line(self.case.fault, self.parting) if verdict == "differs" else "false pass"

    @property
    def has_wrong_index(self):
        return self.pair.index is not None and self.parting.get("index") != self.pair.index

    @property
    def has_one_precision(self):
        return len(set(self.pair.precisions)) == 1

    @property
    def must_fail(self):
        """Whether this is a change of exact values that is large enough to be promised."""
        return self.case.program.has_exact_values and self.pair.size > SMALLEST


def _grade_line(fault, parting):
    """Grade the line that is named, with the library's frames below it."""
    where, stack = parting["where"], parting["stack"] or []
    named = [where, *(stack[stack.index(where) :] if where in stack else [])] if where else []
    if fault.loses_digits:
        named += (parting.get("costly_lines") or [])[:1]
    sites = [re.search(r"([^\s'\"]+):(\d+)", str(site)).groups() for site in named]
    own = [int(line) for file, line in sites if fault.file.endswith(file)]
    texts = [linecache.getline(file, int(line)) for file, line in sites]
    if any(line in fault.lines for line in own):
        return "right line"
    if fault.at and any(re.search(fault.at, text) for text in texts):
        return "right line"
    if any(line in fault.function for line in own):
        return "nearby line"  # wrong, but in the function that has the fault
    return "wrong line" if named else "missing line"


def test_pair(case, drawn, device):
    # A port hands its inputs to NumPy, or to JAX, which takes a GPU by itself.
    is_moved = device != "cpu" and not case.program.prepare.__module__.endswith("ports")
    with torch.device(device) if is_moved else nullcontext():
        pair = pairs.draw(case)
        drawn[case.id] = pair._replace(a=None, b=None), time.process_time()
        assert_equivalent(pair.a, pair.b)


class _Session:
    """A pytest plugin that gives `test_pair` its cases, and keeps how each one ended."""

    def __init__(self, cases, device):
        self.cases, self.on, self.pairs, self.results = cases, device, {}, {}

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("case", self.cases, ids=lambda case: case.id)

    @pytest.fixture
    def drawn(self):
        return self.pairs

    @pytest.fixture
    def device(self):
        return self.on

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        now, report = time.process_time(), (yield)
        if call.when == "call":
            case = item.callspec.params["case"]
            if case.id not in self.pairs and self.on != "cpu":
                return report  # some programs are written for the CPU alone
            if case.id not in self.pairs:
                pytest.exit(f"{case.id} could not be drawn:\n{report.longreprtext}")
            pair, start = self.pairs[case.id]
            is_verdict = call.excinfo and call.excinfo.type is AssertionError
            message = str(call.excinfo.value) if is_verdict else report.longreprtext
            self.results[item.nodeid] = Result(case, pair, {}, message, now - start)
        return report


def run(cases, device="cpu"):
    """Return each case's result. They run under pytest, whose report has failures' places."""
    torch.set_num_threads(1)
    session = _Session(cases, device)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        report = Path(folder, "report.json")
        options = ["--gpudet-repeat=1", f"--gpudet-report={report}"]
        options += ["--tb=native", "-Wignore", "-pno:cacheprovider"]
        if pytest.main([__file__, *options], [session]) > pytest.ExitCode.TESTS_FAILED:
            raise RuntimeError(output.getvalue()[-5000:])
        tests = json.loads(report.read_text())["tests"]
    drawn = (each for each in tests if each["nodeid"] in session.results)
    return [session.results[x["nodeid"]]._replace(parting=x["parting"] or {}) for x in drawn]


def tally(results):
    """Count our grades, and the errors of PyTorch's `same()`."""
    counts = Counter(result.grade for result in results)
    counts["all"] = len(results)
    for result in results:
        is_faulty = bool(result.case.fault)
        counts["faulty" if is_faulty else "sound"] += 1
        counts["small"] += is_faulty and result.pair.size < SMALL
        counts["hedged"] += result.grade == "wrong line" and "first shows" in result.message
        if result.pair.index is not None:
            counts["wrong index" if result.has_wrong_index else "right index"] += 1
        counts["promised"] += result.must_fail
        counts["promised false pass"] += result.must_fail and result.grade == "false pass"
        counts["peer false pass"] += is_faulty and result.pair.peer_passes
        counts["peer false alarm"] += not is_faulty and not result.pair.peer_passes
    return counts
