"""What can be told of the recurrent networks' speed without a clock."""

import cupy
import numpy as np
import pytest

from gpuops._cuda import launch
from tests import simgpu
from tests.gpu.test_static import compiled
from tests.gpuops.networks import KINDS, arguments, build, each, results

needs_the_simulator = pytest.mark.skipif(not simgpu.simulated(), reason="needs the simulator")


@needs_the_simulator
def test_building_and_running_never_wait_for_the_device():
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.5, "batch_first": True}
    given = each(cupy.asarray, arguments(build("lstm", 3, 4, **options), 2, 3))
    with simgpu.assert_no_waiting():
        net = build("lstm", 3, 4, **options, device=cupy.cuda.Device())
        results(net, *given, training=True)
        results(net, *given, lengths=[1, 2, 0])


@needs_the_simulator
@pytest.mark.parametrize("kind", KINDS)
def test_a_time_step_is_one_launch_forward_and_one_backward(kind):
    def launches(steps):
        x = cupy.zeros((steps, 2, 4), "float32")
        with simgpu.activity() as forward:
            _, backward = net.vjp(x)
        with simgpu.activity() as back:
            backward(x)
        return np.array([len(forward), len(back)])

    net = build(kind, 4, 4, device="cuda:0")
    assert (launches(7) - launches(2)).tolist() == [5, 5]


@pytest.mark.parametrize("file", ["products.cu", "cells.cu"])
def test_products_load_128_bits_at_a_time_and_stay_in_registers(file):
    entries = compiled(launch.source(file), 90).ptx.split(".entry ")[1:]
    products = {entry.split("(")[0]: entry for entry in entries if "mul.rn" in entry}
    assert len(products) >= 4
    for name, ptx in products.items():
        vector = "v4.f32" if name.endswith("32") else "v2.f64"
        assert f"ld.global.{vector}" in ptx, name
        assert f"ld.shared.{vector}" in ptx, name
        assert ".local" not in ptx, name
