"""The benchmark's GPU rows run, at a tiny size. Their times mean nothing here."""

import pytest

from tests import simgpu
from tests.benchmarks import gpuops_gpu

pytestmark = pytest.mark.usefixtures("gpudet")


def tiny_rows(torch):
    options = {"torch": torch, "device": "cpu", "rounds": 1}
    return [
        *gpuops_gpu.dropout_rows((2, 3, 4), **options),
        *(gpuops_gpu.channels_row((2, 3, 4, 5), each, **options) for each in gpuops_gpu.CHANNELS),
        gpuops_gpu.small_dropout_row(**options),
        gpuops_gpu.lstm_row(gpuops_gpu.LSTMS[35, 32, 128], 2, 3, 4, **options),
    ]


def test_without_pytorch_only_the_bandwidth_has_a_ratio():
    dropout, bandwidth, *others = tiny_rows(None)
    assert {row.ratio for row in (dropout, *others)} == {None}
    assert bandwidth.ratio > 0


@pytest.mark.filterwarnings("ignore:CUDA initialization")  # its CUDA build finds no real driver
def test_with_pytorch_every_row_has_a_ratio():
    assert all(row.ratio > 0 for row in tiny_rows(pytest.importorskip("torch")))


def test_the_sums_have_a_ratio_to_cupys():
    rows = gpuops_gpu.index_add_row(20, 3, 4, rounds=1), gpuops_gpu.cumsum_row(50, rounds=1)
    assert all(row.ratio > 0 for row in rows)


@pytest.mark.skipif(not simgpu.simulated(), reason="needs the simulator")
def test_the_simulator_is_never_reported_as_hardware():
    found = [(row.ratio, row.detail) for row in gpuops_gpu.rows()]
    assert found == [(None, "not measured on hardware")] * 10
