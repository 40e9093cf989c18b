"""The recurrent networks give NumPy's bits, forward and backward."""

import copy

import cupy
import numpy as np
import pytest

import gpuops
from gpuops._cuda import cells
from pytest_gpudet import assert_no_draws, assert_same_bits, deterministic
from tests.gpu import kernels
from tests.gpuops.networks import (
    DTYPES,
    KINDS,
    arguments,
    build,
    each,
    one_nan,
    results,
    spoil_padding,
)

every_kind = pytest.mark.parametrize("kind", KINDS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
# Two runs, so that fresh memory is filled in two ways.
pytestmark = deterministic(repeats=2)


@pytest.fixture(params=["a-launch-a-step", "one-launch"])
def either_kernel(request, monkeypatch):
    """Sends a small network to the kernels of the wide ones, or to its own."""
    monkeypatch.setattr(cells, "_MIN_STEPS", 1 if request.param == "one-launch" else np.inf)


def on_gpu(net):
    moved = net.to(cupy.cuda.Device())
    moved.generator = copy.copy(net.generator)
    return moved


def assert_agrees(net, given, upload=cupy.asarray, **options):
    found = results(on_gpu(net), *each(upload, given), **options)
    expected = results(net, *given, **options)
    assert_same_bits(each(one_nan, found), each(one_nan, expected))
    return expected


@every_kind
@every_dtype
@pytest.mark.parametrize(
    ("steps", "batch", "inputs", "hidden", "options"),
    [
        (1, 1, 1, 1, {}),
        (3, 2, 5, 7, {"num_layers": 3, "bidirectional": True, "dropout": 0.3}),
        (2, 3, 4, 8, {"num_layers": 2, "bias": False, "batch_first": True}),
        (2, 35, 67, 37, {}),
        (3, 0, 2, 3, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
        (0, 3, 2, 3, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
    ],
    ids=["least", "deep", "no-bias", "ragged-tiles", "no-batch", "no-steps"],
)
@pytest.mark.usefixtures("either_kernel")
def test_every_size_and_option_agrees(kind, dtype, steps, batch, inputs, hidden, options):
    net = build(kind, inputs, hidden, dtype=dtype, **options)
    expected = assert_agrees(net, arguments(net, steps, batch), training=True)
    assert all(np.isfinite(array).all() for array in expected.values())


@pytest.mark.parametrize(
    ("kind", "hidden", "dtype"),
    [("lstm", 276, "float32"), ("gru", 347, "float32"), ("lstm", 261, "float64")],
)
@deterministic(repeats=1)
def test_a_step_with_more_runs_than_a_block_sums_at_once_agrees(kind, hidden, dtype):
    net = build(kind, 2, hidden, dtype=dtype)
    assert_agrees(net, arguments(net, 2, 2))


@pytest.mark.parametrize(
    ("kind", "hidden", "dtype"),
    [
        ("lstm", 181, "float32"),
        ("gru", 209, "float32"),
        ("tanh", 362, "float32"),
        ("lstm", 128, "float64"),
        ("gru", 147, "float64"),
        ("relu", 256, "float64"),
    ],
)
@deterministic(repeats=1)
def test_the_widest_layers_that_run_in_one_launch_agree(kind, hidden, dtype):
    net, wider = (build(kind, 2, size, dtype=dtype) for size in (hidden, hidden + 1))
    sizes = [each.params["weight_hh_l0"].nbytes for each in (net, wider)]
    assert [cells._in_one_launch(3, 2, size) for size in sizes] == [True, False]
    assert_agrees(net, arguments(net, 3, 2), lengths=[3, 2])


@every_kind
@deterministic(repeats=1)
def test_the_tiles_of_large_steps_agree(kind, monkeypatch):
    monkeypatch.setattr(cells, "_MIN_STEPS", np.inf)
    monkeypatch.setattr(cells, "_LARGE_STEP", 0)
    net = build(kind, 3, 37, dtype="float32")  # which leaves part of a tile along both axes
    assert_agrees(net, arguments(net, 2, 35), lengths=[2] * 33 + [1, 2])


@every_kind
@every_dtype
@pytest.mark.usefixtures("either_kernel")
def test_subnormal_values_agree(kind, dtype):
    tiny = np.finfo(dtype).smallest_normal
    net = build(kind, 5, 7, num_layers=2, bidirectional=True, bias=False, dtype=dtype)
    expected = assert_agrees(net, each(lambda array: array * (tiny / 8), arguments(net, 3, 2)))
    for name in ("out", "h", "d_x", "d_h"):
        assert ((expected[name] != 0) & (abs(expected[name]) < tiny)).any()


@every_kind
@every_dtype
@pytest.mark.parametrize("extreme", [1e30, np.inf, np.nan])
@pytest.mark.usefixtures("either_kernel")
def test_saturating_and_infinite_values_agree(kind, dtype, extreme):
    net = build(kind, 5, 7, num_layers=2, dtype=dtype)
    x, *others = arguments(net, 3, 5)
    x *= np.array([[1], [30], [300], [3000], [-0.0]], dtype)
    x[1, 0, 2] = extreme
    assert_agrees(net, (x, *others))


@pytest.mark.parametrize(
    "upload",
    [
        lambda array: cupy.asarray(np.asfortranarray(array)),
        lambda array: cupy.asarray(np.repeat(array, 2, -1))[..., ::2],
        lambda array: cupy.asarray(np.append(array.flat[0], array))[1:].reshape(array.shape),
    ],
    ids=["fortran", "strided", "misaligned"],
)
@pytest.mark.usefixtures("either_kernel")
def test_any_layout_of_arguments_and_parameters_agrees(upload):
    net = build("lstm", 4, 8, bidirectional=True)
    given, moved = arguments(net, 3, 2), on_gpu(net)
    moved.params, uploaded = each(upload, net.params), each(upload, given)
    assert_same_bits(moved(*uploaded[:2]), net(*given[:2]))
    assert_same_bits(results(moved, *uploaded), results(net, *given))
    assert_same_bits([uploaded, moved.params], [given, net.params])


@every_kind
@every_dtype
@pytest.mark.usefixtures("either_kernel")
def test_lengths_agree(kind, dtype):
    lengths = [3, 5, 0, 1, 5, 2]
    net = build(kind, 5, 7, num_layers=2, bidirectional=True, dropout=0.3, dtype=dtype)
    given = spoil_padding(arguments(net, max(lengths), len(lengths)), lengths)
    expected = assert_agrees(net, given, training=True, lengths=lengths)
    assert all(np.isfinite(array).all() for array in expected.values())


def test_more_lengths_than_one_launch_carries_agree_from_either_side(gpudet):
    net, lengths = build("gru", 2, 3, batch_first=True), gpudet.rng.integers(4, size=1000)
    given = arguments(net, 3, len(lengths))
    out = assert_agrees(net, given, lengths=lengths)["out"]
    x, state = each(cupy.asarray, given[:2])
    assert_same_bits(on_gpu(net)(x, state, lengths=cupy.asarray(lengths))[0], out)


def test_one_sequence_without_a_batch_axis_agrees():
    net = build("gru", 3, 4, bidirectional=True)
    assert_agrees(net, each(lambda array: array[:, 0], arguments(net, 3, 1)))


@every_kind
def test_a_sequence_alone_and_in_chunks_equals_itself_in_a_batch(kind):
    net = on_gpu(build(kind, 5, 7, num_layers=2))
    x = cupy.asarray(arguments(net, 3, 40)[0])
    out, final = net(x)
    first, state = net(x[:1, 37:38])
    assert_same_bits(first, out[:1, 37:38])
    rest = out[1:, 37:38], each(lambda array: array[:, 37:38], final)
    assert_same_bits(net(x[1:, 37:38], state), rest)


@every_dtype
def test_weights_are_the_same_built_here_moved_here_or_loaded(dtype):
    net = build("gru", 3, 4, dtype=dtype)
    built, loaded = build("gru", 3, 4, dtype=dtype, device="cuda:0"), gpuops.GRU(3, 4, dtype=dtype)
    loaded.load_params(built.params)
    assert_same_bits([built.params, built.to("cpu").params, loaded.params], [net.params] * 3)
    kinds = [type(model.params["bias_ih_l0"]) for model in (built, built.to("cpu"), loaded)]
    assert kinds == [cupy.ndarray, np.ndarray, np.ndarray]


@deterministic(devices=2, repeats=1)
def test_a_network_runs_on_its_own_device_and_draws_from_its_generator(gpudet):
    current, other = cupy.cuda.Device(), str(gpudet.devices[1])
    net = gpuops.LSTM(3, 4, num_layers=2, dropout=0.5)
    moved, given = net.to(current).to(other), arguments(net, 2, 3)
    with gpudet.devices[1]:
        uploaded = each(cupy.asarray, given)
    gpuops.seed(1)
    found = results(moved, *uploaded, training=True)
    assert {f"cuda:{array.device.id}" for array in found.values()} == {other}
    assert cupy.cuda.Device() == current
    assert [gpuops.default_generator(device).state[1] for device in (current, other)] == [0, 1]
    assert_same_bits(found, results(net, *given, training=True))


def test_an_array_on_the_wrong_device_is_refused():
    net = gpuops.GRU(3, 4, num_layers=2, dropout=0.5, device="cuda:0")
    on_cpu, (x, h, d_out, _) = net.to("cpu"), arguments(net, 2, 3)
    with cupy.cuda.Device(0):
        here = cupy.asarray(x)
    _, backward = net.vjp(here)
    with assert_no_draws():
        for name, call in [
            ("x", lambda: net(x, training=True)),
            ("state", lambda: net(here, h, training=True)),
            ("d_out", lambda: backward(d_out)),
        ]:
            with pytest.raises(ValueError, match=f"{name} must be on cuda:0, got an array on cpu"):
                call()
        with pytest.raises(ValueError, match="x must be on cpu, got an array on cuda:0"):
            on_cpu(here, training=True)
        with pytest.raises(
            ValueError, match="lengths must be on the host or with x on cpu, got cu"
        ):
            on_cpu(x, training=True, lengths=cupy.ones(3, int))
        with pytest.raises(ValueError, match="a length must be from 0 to the 2 steps of x, got 3"):
            net(here, training=True, lengths=cupy.full(3, 3))
        with pytest.raises(ValueError, match=r"one of the \d+ visible GPUs, got cuda:99"):
            gpuops.GRU(3, 4, device="cuda:99")


def test_a_gpu_that_is_out_of_memory_moves_no_generator():
    pool, x = cupy.cuda.MemoryPool(), cupy.ones(2**16, "float32")
    pool.set_limit(2**16)
    with cupy.cuda.using_allocator(pool.malloc), assert_no_draws():
        with pytest.raises(MemoryError):
            gpuops.LSTM(4, 128, device=cupy.cuda.Device())
        with pytest.raises(MemoryError):
            gpuops.dropout(x)


def test_it_runs_on_the_current_stream(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    net = build("lstm", 3, 4, num_layers=2, bidirectional=True)
    moved, given = on_gpu(net), arguments(net, 2, 3)
    with cupy.cuda.Stream(non_blocking=True):
        uploaded = each(cupy.asarray, given)
        kernels.write_late(uploaded[0], 0)  # on any other stream, the network would get there first
        found = each(cupy.asnumpy, results(moved, *uploaded))
    given[0].flat[0] = 0
    assert_same_bits(found, results(net, *given))
