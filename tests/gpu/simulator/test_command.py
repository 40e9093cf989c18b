"""`python -m tests.simgpu`, and the cache behind it."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.simgpu import simulator_command
from tests.simgpu.build import build

ROOT = Path(__file__).parents[3]


def simgpu(*arguments):
    command = [sys.executable, "-m", "tests.simgpu", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def python(script, folder, **variables):
    command = [*simulator_command(gpus=3), sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


def test_the_exit_status_is_the_commands():
    assert simgpu("--", "sh", "-c", "exit 7").returncode == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "99", "--", "true"], "--gpus takes 0 to 16, got 99"),
        (["--order", "sideways", "--", "true"], "invalid choice"),
        (["--"], "required: COMMAND"),
        (["--", "no-such-command"], "no-such-command: No such file"),
    ],
    ids=["gpus", "order", "no command", "unknown command"],
)
def test_a_bad_argument_is_named(arguments, message):
    done = simgpu(*arguments)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_visible_devices_are_read_once_at_first_use_and_a_fork_cannot_use_cuda(tmp_path):
    script = """if True:
        import os, cupy
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
        print(cupy.cuda.runtime.getDeviceCount())
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(cupy.cuda.runtime.getDeviceProperties(0)["uuid"].hex()[:4], flush=True)
        if os.fork() == 0:
            try:
                cupy.empty(1)
            except RuntimeError as error:
                print(str(error).split(":")[0])
        else:
            os.wait()
    """
    assert python(script, tmp_path).split() == ["2", "2222", "cudaErrorInitializationError"]


def test_a_python_without_cupy_loads_nothing_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    script = "import sys; print({'simgpu', 'tests', 'cupy', 'ctypes'} & set(sys.modules))"
    lines = python(script, tmp_path, PYTHONPATH=str(tmp_path)).splitlines()
    assert lines[-2:] == ["theirs", "set()"]


def test_parallel_builds_compile_once_and_all_get_a_whole_library(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_CACHE", str(tmp_path))

    def use(_):
        library = build('extern "C" int answer() { return 42; }', "answer.so")
        return library.stat().st_ino, ctypes.CDLL(str(library)).answer()

    with ThreadPoolExecutor(4) as pool:
        [(_, answer)] = set(pool.map(use, range(4)))
    assert answer == 42
