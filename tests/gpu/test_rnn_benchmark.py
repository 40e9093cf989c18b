"""The benchmark's GPU rows run, at a tiny size. Their times mean nothing here."""

import pytest

from tests import simgpu
from tests.benchmarks import gpuops_gpu

pytestmark = pytest.mark.usefixtures("gpudet")


def tiny_rows(torch):
    options = {"torch": torch, "device": "cpu", "rounds": 1}
    return [*gpuops_gpu.dropout_rows((2, 3, 4), **options), gpuops_gpu.lstm_row(2, 3, 4, **options)]


def test_without_pytorch_only_the_bandwidth_has_a_ratio():
    dropout, bandwidth, lstm = tiny_rows(None)
    assert (dropout.ratio, lstm.ratio) == (None, None)
    assert bandwidth.ratio > 0


@pytest.mark.filterwarnings("ignore:CUDA initialization")  # its CUDA build finds no real driver
def test_with_pytorch_every_row_has_a_ratio():
    assert all(row.ratio > 0 for row in tiny_rows(pytest.importorskip("torch")))


@pytest.mark.skipif(not simgpu.simulated(), reason="needs the simulator")
def test_the_simulator_is_never_reported_as_hardware():
    found = [(row.ratio, row.detail) for row in gpuops_gpu.rows()]
    assert found == [(None, "not measured on hardware")] * 3
