import os
import subprocess
import sys

import pytest

from tests.ranks.launching import ROOT


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs a module of this folder that starts ranks, and returns the folder that it has filled."""
    pytest.importorskip("torch", minversion="2.8")  # for FSDP and reduce-scatter on the CPU

    def run(module, *arguments):
        folder = tmp_path_factory.mktemp(module)
        command = [sys.executable, "-Wignore", "-m", f"tests.ranks.{module}", folder, *arguments]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": ROOT}
        subprocess.run(command, env=environment, check=True, timeout=900)
        return folder

    return run
