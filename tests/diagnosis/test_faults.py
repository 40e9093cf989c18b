"""Every planted fault gets its cause, its line and a verified command, and no twin is accused."""

import ast
import importlib.util
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_gpudet._diagnosis.causes import Cause
from tests.simgpu import simulator_command

FAULTS = Path(__file__).parents[1] / "faults"
EVERYTHING = [
    "--gpudet-test-seed=42",
    "--gpudet-repeat=30",
    "--gpudet-shake=all",
    "--gpudet-diagnose",
]
NEEDS = {"pytorch.py": "torch", "sampling.py": "scipy"}


class Fault(NamedTuple):
    file: str
    name: str
    cause: str
    culprits: list[str]  # any of them is right


def planted():
    for path in sorted(FAULTS.glob("[a-z]*.py")):
        lines, start = path.read_text().splitlines(), 0
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                marked = [n + 1 for n in range(start, node.end_lineno) if "# culprit" in lines[n]]
                culprits = [f"tests/faults/{path.name}:{each}" for each in marked]
                yield Fault(path.name, node.name, node.decorator_list[0].args[0].value, culprits)
                start = node.end_lineno


def run(project, file, selection, *flags):
    if file in NEEDS and not importlib.util.find_spec(NEEDS[file]):
        pytest.skip(f"needs {NEEDS[file]}")
    shutil.copytree(FAULTS, project.path / "tests/faults")
    project.write("", "tests/__init__.py")
    under = ()
    if file == "cuda.py":  # the simulator is slow to start, and contention shows nothing on it
        project.devices, under = "cuda", simulator_command(2, "shuffle")
        project.may_warn = bool(shutil.which("compute-sanitizer"))  # which needs a real GPU
        flags = (*flags, "--gpudet-shake=memory", "--gpudet-processes=0")
    return project.run(f"tests/faults/{file}{selection}", *EVERYTHING, *flags, under=under)


@pytest.mark.parametrize("fault", list(planted()), ids=lambda fault: fault.name[5:])
def test_a_fault_gets_its_cause(project, fault):
    result = run(project, fault.file, f"::{fault.name}[{fault.cause}]", "--gpudet-processes=2")
    result.expect(1, f"Cause: {fault.cause}", "Verified")
    assert result.test["cause"] == fault.cause, result
    if fault.culprits:
        assert result.test["culprit"] in fault.culprits, result


@pytest.mark.parametrize("file", sorted({fault.file for fault in planted()}))
def test_no_twin_is_accused(project, file):
    result = run(project, file, "", "-k", "fixed]", "--gpudet-processes=1").expect(0)
    assert len(result.tests) == sum(fault.file == file for fault in planted())


def test_every_cause_has_two_faults():
    count = Counter(fault.cause for fault in planted())
    # These are planted in test_order.py, test_reruns.py and test_sanitize.py.
    elsewhere = {"order-dependent", "inconclusive", "out-of-bounds"}
    assert {cause for cause in Cause if count[cause] < 2} == elsewhere
