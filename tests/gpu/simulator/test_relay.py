"""A plain `pytest` runs tests/gpu on the simulator, and CI cannot skip it."""

import shutil
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]


@pytest.fixture
def checkout(project):
    """Our test tooling in a project of its own, on a machine without a GPU."""
    shutil.copytree(TESTS / "simgpu", project.path / "tests/simgpu")
    for name in "__init__", "forks", "hardware", "project", "gpu/__init__", "gpu/conftest":
        project.write((TESTS / f"{name}.py").read_text(), f"tests/{name}.py")
    project.write("[pytest]\npythonpath = .", "pytest.ini")
    for name in ("SIMGPU_GPUS", "PYTHONPATH"):
        del project.env[name]
    project.devices = "auto"
    return project


def test_each_test_is_reported_by_itself_and_a_failure_spoils_no_other(checkout):
    checkout.write(
        """
        import os
        import cupy
        import kernels
        import pytest

        def test_fails():
            assert cupy.cuda.runtime.getDeviceCount() == 3

        def test_dies():
            os._exit(9)

        def test_leaves_a_fault():
            kernels.write_to_nowhere()

        def test_skips():
            pytest.skip()

        def test_passes():
            assert os.environ["SIMGPU_ORDER"] == "shuffle" and cupy.zeros(1).get() == 0
        """,
        "tests/gpu/test_it.py",
    )
    for neighbour in ("tests/test_before.py", "test_after.py"):
        checkout.write("import os\ndef test(): assert 'SIMGPU_GPUS' not in os.environ", neighbour)
    result = checkout.run("tests/test_before.py", "tests/gpu", "test_after.py")
    result.expect(1, "2 failed, 4 passed, 1 skipped", "assert 2 == 3", "exited with 9")
    [reproduce] = (line for line in result.output.splitlines() if line.startswith("Reproduce: "))
    checkout.shell(reproduce.removeprefix("Reproduce: ")).expect(1, "1 failed", "assert 2 == 3")


@pytest.mark.parametrize("missing", ["g++", "CuPy"])
def test_without_a_tool_the_tests_skip_except_in_ci(checkout, missing):
    checkout.write("def test_it(): pass", "tests/gpu/test_it.py")
    checkout.write("def test_it(): pass")
    if missing == "g++":
        checkout.env["PATH"] = str(checkout.path)
    else:
        checkout.write("import sys\nsys.modules['cupy'] = None", "conftest.py")
    checkout.run("-rs").expect(0, "1 passed, 1 skipped", missing)
    in_ci = checkout.run("--continue-on-collection-errors", env={"CI": "true"})
    in_ci.expect(1, "CI may not skip the GPU tests", missing)
