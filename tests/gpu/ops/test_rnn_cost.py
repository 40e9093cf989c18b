"""What can be told of the recurrent networks' speed without a clock."""

import cupy
import numpy as np
import pytest

from gpuops._cuda import cells, launch
from tests import simgpu
from tests.gpu.ops.test_static import compiled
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


def launches(net, steps, batch):
    """How many kernels run forward, and how many backward."""
    x = cupy.zeros((steps, batch, net.input_size), "float32")
    with simgpu.activity() as forward:
        _, backward = net.vjp(x)
    with simgpu.activity() as back:
        backward(x)
    return np.array([len(forward), len(back)])


@needs_the_simulator
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("batch", "per_step"), [(2, 0), (300, 1)])
def test_a_time_step_is_at_most_one_launch_forward_and_one_backward(kind, batch, per_step):
    net = build(kind, 4, 4, device="cuda:0")
    assert (launches(net, 5, batch) - launches(net, 3, batch)).tolist() == [2 * per_step] * 2


@needs_the_simulator
def test_two_narrow_layers_take_sixteen_launches():
    assert launches(build("lstm", 128, 128, 2, device="cuda:0"), 5, 1).tolist() == [6, 10]


@pytest.mark.parametrize(
    ("steps", "batch", "gates", "width", "expected"),
    [
        (35, 32, 4, 128, True),
        (500, 1, 4, 256, False),
        (100, 64, 1, 512, False),
        (100, 256, 4, 1024, False),
    ],
)
def test_only_a_narrow_layer_runs_in_one_launch(steps, batch, gates, width, expected):
    assert cells._in_one_launch(steps, batch, gates * width * width * 4) == expected


@pytest.mark.parametrize("file", ["products.cu", "cells.cu", "sequence.cu"])
def test_products_load_128_bits_at_a_time_and_stay_in_registers(file):
    entries = compiled(launch.source(file), 90).ptx.split(".entry ")[1:]
    products = {entry.split("(")[0]: entry for entry in entries if "mul.rn" in entry}
    assert len(products) >= 4
    for name, ptx in products.items():
        vector = "v4.f32" if name.endswith("32") else "v2.f64"
        assert f"ld.global.{vector}" in ptx, name
        assert f"ld.shared.{vector}" in ptx or file == "sequence.cu", name
        assert ".local" not in ptx, name
