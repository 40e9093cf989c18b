"""`python -m tests.hardware` works, and calls nothing hardware that is not."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def hardware(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "tests.hardware", *arguments],
        cwd=Path(__file__).parents[3],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "reason"),
    [
        ([], {}, "these GPUs are simulated"),
        (["--rehearse"], {"CUDA_VISIBLE_DEVICES": ""}, "there is no GPU to verify"),
    ],
    ids=["simulator", "CPU"],
)
def test_it_refuses_what_is_not_hardware(arguments, variables, reason):
    done = hardware(*arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr


def test_a_rehearsal_runs_every_step_and_says_what_it_is():
    done = hardware("--rehearse", "-k", "philox or (reference_bits and dropout)")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED in a rehearsal on the simulator, NOT on hardware, for -k" in done.stdout
    assert "The table of unordered ops was not checked" in done.stdout
    assert re.search(r"^selfcheck +ok .* passed, 0 failed, 0 skipped$", done.stdout, re.M)
    skipped = 0 if importlib.util.find_spec("torch") else 2  # the modules that import it
    assert re.search(f"^GPU tests +ok .* 3 passed, 0 failed, {skipped} skipped$", done.stdout, re.M)
    assert re.search(r"^benchmarks +ok .*not measured on hardware", done.stdout, re.M | re.S)


def test_a_step_that_runs_out_of_time_fails():
    done = hardware("--rehearse", "--seconds=0")
    assert done.returncode == 1
    assert len(re.findall(r" FAILED .* out of time$", done.stdout, re.M)) == 3
