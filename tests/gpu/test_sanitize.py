"""--gpudet-sanitize. The simulator has no sanitizer, so a stand-in there gives real reports."""

import os
import sys

import pytest

from pytest_gpudet._devices import sanitizer
from tests import simgpu
from tests.devices.test_sanitizer import REPORTS, SOURCE

# It runs the program, and then saves the report that the test has named for that tool.
STAND_IN = f"""#!{sys.executable}
import os, pathlib, shutil, subprocess, sys
words = sys.argv[1:]
tool, report = words[words.index("--tool") + 1], words[words.index("--save") + 1]
assert words[words.index("--report-api-errors") + 1] == "no"
log = "========= COMPUTE-SANITIZER\\n"
if "BROKEN" in os.environ:  # the real one says so, and runs the program unchecked
    log += "========= Error: Device not supported. Please refer to the documentation\\n"
pathlib.Path(words[words.index("--log-file") + 1]).write_text(log)
(note := pathlib.Path("expected")).unlink(missing_ok=True)
status = subprocess.call(words[words.index("--save") + 2 :])
name = note.read_text() if note.exists() else ""
shutil.copy("{REPORTS}/%s.xml" % (name if name.startswith(tool) else "racecheck-sound"), report)
sys.exit(status)
"""
SUITE = f'''import os, pathlib, cupy, pytest
KERNELS = cupy.RawModule(code=r"""{SOURCE}""")
def launch(name, expected, size, *more):
    pathlib.Path("expected").write_text(expected)
    x, y = cupy.arange(size, dtype="float32"), cupy.zeros(64, "float32")
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:
        assert type(x.data.mem) is cupy.cuda.Memory
    KERNELS.get_function(name)((1,), (64,), (x, y, *map(cupy.int32, more)))
    return y
def test_overrun(gpudet): launch("twice", "memcheck-overrun", 62)
def test_barrier(gpudet): gpudet.record("y", launch("rotate", "racecheck-missing_barrier", 64, 0))
def test_sound(gpudet): launch("rotate", "", 64, 1)
def test_without_a_lease(): pass
'''


@pytest.fixture
def suite(project):
    project.write(SUITE)
    if simgpu.simulated():
        project.write(STAND_IN, "bin/compute-sanitizer").chmod(0o755)
        project.env["PATH"] = os.pathsep.join([str(project.path / "bin"), project.env["PATH"]])
    elif sanitizer.find() is None:
        pytest.skip("needs compute-sanitizer")
    return project


def test_a_finding_fails_the_test_with_its_kernel_and_lines(suite):
    result = suite.run("--gpudet-sanitize").expect(
        1,
        "twice, at test_it.py:9",
        "write at line 4: tile[threadIdx.x] = x[threadIdx.x];",
        "read at line 6: y[threadIdx.x] = tile[(threadIdx.x + 1) % 64];",
        "3 tests ran under compute-sanitizer",
        "2 failed, 2 passed in",
    )
    found = [(each["cause"], each["culprit"]) for each in result.tests.values()]
    assert found[:2] == [("out-of-bounds", "test_it.py:9"), ("race", "test_it.py:7")]
    suite.shell(result.tests["test_overrun"]["reproduce"]).expect(1, "out-of-bounds")


@pytest.mark.usefixtures("on_simulator")
def test_diagnosis_asks_it_about_a_race_by_itself(suite):
    flags = "-k", "barrier", "--gpudet-repeat=20", "--gpudet-diagnose"
    suite.run(*flags).expect(1, "Cause: race", "read at line 6: y[threadIdx.x]")


@pytest.mark.usefixtures("on_simulator")
def test_a_sanitizer_that_cannot_run_is_told_and_is_no_finding(suite):
    suite.may_warn = True
    result = suite.run("--gpudet-sanitize", "-k", "sound", env={"BROKEN": "1"})
    result.expect(0, "could not finish compute-sanitizer's memcheck", "Device not supported")
    assert "ran under compute-sanitizer" not in result.output


def test_it_needs_a_gpu_and_the_program(project):
    project.run("--gpudet-sanitize", "--gpudet-devices=cpu").expect(4, "needs a GPU")
    if sanitizer.find() is None:
        project.run("--gpudet-sanitize").expect(4, "needs compute-sanitizer")
