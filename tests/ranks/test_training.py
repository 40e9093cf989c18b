"""Parallel training against one process, by stored traces."""

import pytest

from pytest_gpudet._comparing.stored import compare_files
from pytest_gpudet._recording.folders import files_of_ranks
from pytest_gpudet._report.parting import describe
from tests.ranks.launching import cases_of, file_of

MODULES = "data_parallel", "tensor_parallel"


def test_two_ranks_against_one_process(launch):
    folder = launch("launching", ",".join(MODULES), "2:all")
    for module in MODULES:
        for name, (_, sound) in cases_of(pytest.importorskip(f"tests.ranks.{module}")).items():
            runs = file_of(folder, name, 2), file_of(folder, sound, 1)
            found = compare_files(*map(files_of_ranks, runs))
            assert found.verdict == ("rounding" if name == sound else "differs"), describe(found)
