"""A slice of the pairs that have been seen get the right verdicts, and most faults their lines."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("torch", "jax", "transformers"))),
    reason="needs PyTorch, JAX and transformers",
)


def graded(pytestconfig, *options):
    command = [sys.executable, "-m", "tests.corpus", "-v", *options]
    return subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)


def test_a_slice(pytestconfig):
    output = graded(pytestconfig, "--first=40")
    totals = output.partition("In all: 20 sound and 20 faulty pairs")[2]
    assert "false pass 0, false alarm 0, undecided 0, crash 0" in totals, output
    assert int(re.search(r"right line (\d+)", totals)[1]) >= 14, output


def test_a_slice_of_the_data_in_pieces(pytestconfig):
    output = graded(pytestconfig, "--half=pieces", "--shard=0/2")
    totals = output.partition("In all: 10 sound and 20 faulty pairs")[2]
    assert "false pass 0, false alarm 0, undecided 0, crash 0" in totals, output


def test_faults_that_a_guess_would_place_on_another_line(pytestconfig):
    cases = [f"studied-{each}" for each in (357, 733, 747)]
    assert "right line 3," in graded(pytestconfig, "--half=studied", *cases)
    assert "right line 1," in graded(pytestconfig, "--half=unseen", "unseen-657")
