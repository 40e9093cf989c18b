"""The first pairs of the seen half get the right verdicts, and most faults their lines."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(
    not all(map(find_spec, ("torch", "jax", "transformers"))),
    reason="needs PyTorch, JAX and transformers",
)
def test_a_slice(pytestconfig):
    command = [sys.executable, "-m", "tests.corpus", "--first=40", "-v"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    totals = output.partition("In all: 20 sound and 20 faulty pairs")[2]
    assert "false pass 0, false alarm 0, undecided 0, crash 0" in totals, output
    assert int(re.search(r"right line (\d+)", totals)[1]) >= 14, output
