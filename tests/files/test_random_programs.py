"""A few dozen of the programs that `programs.py` generates."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's seccomp")


@pytest.mark.parametrize("first", [0, 12, 24])
def test_the_disk_ends_as_one_run_and_another_process_leave_it(pytestconfig, project, first):
    command = [sys.executable, "-m", "tests.files.programs", str(first), "12"]
    options = {"cwd": pytestconfig.rootpath, "env": project.env, "text": True}
    done = subprocess.run(command, capture_output=True, **options)
    assert done.stdout.startswith("12 of 12 programs"), done.stdout + done.stderr
