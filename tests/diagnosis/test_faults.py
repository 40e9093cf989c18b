"""Every planted fault gets its cause, its line and a verified command, and no twin is accused."""

import ast
import importlib.util
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

FAULTS = Path(__file__).parents[1] / "faults"
EVERYTHING = [
    *("--gpudet-test-seed=42", "--gpudet-repeat=30", "--gpudet-shake=all", "--gpudet-diagnose"),
    "--gpudet-processes=2",
]
NEEDS = {"libraries.py": ("torch", "scipy")}


class Fault(NamedTuple):
    file: str
    name: str
    cause: str
    culprit: str | None


def planted():
    for path in sorted(FAULTS.glob("[a-z]*.py")):
        lines, start = path.read_text().splitlines(), 0
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                marked = [n + 1 for n in range(start, node.end_lineno) if "# culprit" in lines[n]]
                culprit = f"tests/faults/{path.name}:{marked[0]}" if marked else None
                yield Fault(path.name, node.name, node.decorator_list[0].args[0].value, culprit)
                start = node.end_lineno


def install(project, file):
    for module in NEEDS.get(file, ()):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    shutil.copytree(FAULTS, project.path / "tests/faults")
    project.write("", "tests/__init__.py")
    return f"tests/faults/{file}"


@pytest.mark.parametrize("fault", list(planted()), ids=lambda fault: fault.name[5:])
def test_a_fault_gets_its_cause(project, fault):
    nodeid = f"{install(project, fault.file)}::{fault.name}[{fault.cause}]"
    result = project.run(nodeid, *EVERYTHING).expect(1, f"Cause: {fault.cause}", "Verified")
    assert result.test["cause"] == fault.cause, result
    if fault.culprit:
        assert result.test["culprit"] == fault.culprit, result


@pytest.mark.parametrize("file", sorted({fault.file for fault in planted()}))
def test_no_twin_is_accused(project, file):
    result = project.run(
        install(project, file), "-k", "fixed]", *EVERYTHING[:-1], "--gpudet-processes=1"
    )
    result.expect(0)
    assert len(result.tests) == sum(fault.file == file for fault in planted())
