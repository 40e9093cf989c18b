"""Dropout gives NumPy's bits."""

import itertools
import re

import cupy
import numpy as np
import pytest

import gpuops
from gpuops._cuda import launch
from gpuops._cuda.dropout import _kernel, _merged_axes, _reciprocal
from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits, deterministic
from tests.gpu import kernels
from tests.gpu.ops.test_static import compiled

# Both halves of the key and of the call count are in use.
STATE = (0xDEADBEEF_01234567, 2**40 + 5)
every_dtype = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
pytestmark = deterministic(repeats=2)


def generator():
    made = gpuops.Generator(0)
    made.state = STATE
    return made


def dropout(x, p=0.3, **options):
    return gpuops.dropout(x, p, generator=generator(), **options)


def both(gpudet, shape, dtype):
    x = gpudet.rng.standard_normal(shape).astype(dtype)
    return x, cupy.asarray(x)


@every_dtype
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), 1, 7, 8, 1023, 2049, (33, 7, 129)], ids=str)
def test_every_size_agrees(gpudet, dtype, shape):
    x, on_gpu = both(gpudet, shape, dtype)
    assert_same_bits(dropout(on_gpu), dropout(x))


@every_dtype
@pytest.mark.parametrize("p", [0, 2**-33, 0.5, 0.999, 1 - 2**-33, 1])
def test_every_probability_agrees(gpudet, dtype, p):
    x, on_gpu = both(gpudet, 5000, dtype)
    assert_same_bits(dropout(on_gpu, p), dropout(x, p))


@every_dtype
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda xp, x: x.T, id="transposed"),
        pytest.param(lambda xp, x: x[::2, 1::3], id="strided"),
        pytest.param(lambda xp, x: x[::-1, ::-1], id="reversed"),
        pytest.param(lambda xp, x: xp.broadcast_to(x[3], (5, 41)), id="broadcast"),
    ],
)
def test_every_layout_agrees_and_is_left_as_it_was(gpudet, dtype, view):
    x, on_gpu = both(gpudet, (37, 41), dtype)
    assert_same_bits(dropout(view(cupy, on_gpu)), dropout(view(np, x)))
    assert_same_bits(on_gpu, x)


@every_dtype
def test_every_misalignment_agrees(gpudet, dtype):
    x, on_gpu = both(gpudet, 1000, dtype)
    for start in range(1, 9):
        assert_same_bits(dropout(on_gpu[start:]), dropout(x[start:]))


@every_dtype
@pytest.mark.parametrize("axes", [0, -1, (0, 1), (0, 2), (1, 3), (0, 1, 2, 3)], ids=str)
def test_a_shared_mask_agrees(gpudet, dtype, axes):
    x, on_gpu = both(gpudet, (5, 6, 1, 7), dtype)
    assert_same_bits(dropout(on_gpu, axes=axes), dropout(x, axes=axes))


@every_dtype
@pytest.mark.parametrize(
    "shape", [(3, 2, 5, 2, 3), (2, 3, 7, 49), (3, 2, 8, 16), (2, 3, 4099), (4099, 2, 3)], ids=str
)
@deterministic(repeats=1)
def test_every_set_of_shared_axes_agrees_aligned_or_not(gpudet, dtype, shape):
    x, on_gpu = both(gpudet, np.prod(shape) + 1, dtype)
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            for part in slice(-1), slice(1, None):
                found, expected = (dropout(a[part].reshape(shape), axes=axes) for a in (on_gpu, x))
                assert_same_bits({str(axes): found}, {str(axes): expected})


def test_the_multiplier_divides_exactly_at_sizes_too_large_to_run():
    for divisor in 2, 3, 7, 2**31 - 1, 2**32, 2**32 + 1, 10**12 + 39, 2**47 - 1:
        multiplier, shift = _reciprocal(divisor)
        last = (2**63 - 1) // divisor * divisor
        assert multiplier < 2**64
        for i in 0, divisor - 1, divisor, last - 1, last, 2**63 - 1:
            assert i * multiplier >> 64 >> shift == i // divisor


def test_a_shared_mask_takes_no_division_and_moves_128_bits_at_a_time():
    entries = compiled(launch.source("dropout.cu"), 90).ptx.split(".entry ")
    shared = [entry for entry in entries if entry.startswith("dropout_shared")]
    assert len(shared) >= 3
    for ptx in shared:
        assert not re.search(r"\b(div|rem)\.|\.local", ptx)
        for access in "ld", "st":
            assert re.search(rf"{access}\.global\.(v4\.[bfu]32|v2\.[bfu]64)", ptx)


def test_an_empty_array_allocates_nothing():
    x, sizes = cupy.empty((0, 2**50), "float32"), []
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or x.data):
        y, backward = gpuops.dropout_vjp(x, axes=0)
        assert y.shape == backward(x).shape == x.shape
    assert not any(sizes)


@every_dtype
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize("training", [True, False])
def test_subnormals_infinities_and_signed_zeros_agree(dtype, step, training):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny * 0.9, info.max, np.inf]
    x = np.repeat(np.array([*sizes, *np.negative(sizes)], dtype), 64)
    expected = dropout(x[::step], training=training)
    assert ((expected != 0) & (abs(expected) < info.tiny)).any()
    assert_same_bits(dropout(cupy.asarray(x)[::step], training=training), expected)


def test_every_float16_agrees_apart_from_which_nan_it_gives():
    x = np.arange(2**16, dtype="u2").view("float16")
    results = dropout(cupy.asarray(x), 0.01).get(), dropout(x, 0.01)
    assert_same_bits(*(np.where(np.isnan(y), np.float16("nan"), y) for y in results))


@every_dtype
def test_backward_agrees(gpudet, dtype):
    def gradient(x, dy):
        return gpuops.dropout_vjp(x, 0.3, generator=generator())[1](dy.T)

    (x, x_on_gpu), (dy, dy_on_gpu) = both(gpudet, (9, 31), dtype), both(gpudet, (31, 9), dtype)
    assert_same_bits(gradient(x_on_gpu, dy_on_gpu), gradient(x, dy))


@every_dtype
@deterministic(devices=2, repeats=1)
def test_an_array_on_another_device_is_computed_there(gpudet, dtype):
    current = cupy.cuda.Device()
    with gpudet.devices[1]:
        x, on_gpu = both(gpudet, (50, 21), dtype)
    y = dropout(on_gpu.T)
    assert y.device == on_gpu.device != current == cupy.cuda.Device()
    assert_same_bits(y, dropout(x.T))


@every_dtype
def test_it_runs_on_the_current_stream(gpudet, dtype, monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    x = np.ones(64, dtype)
    with cupy.cuda.Stream(non_blocking=True):
        on_gpu = cupy.asarray(x)
        kernels.write_late(on_gpu, 0)  # on any other stream, dropout would get there first
        y = dropout(on_gpu, 2**-33).get()
    x.view("i4")[0] = 0
    assert_same_bits(y, dropout(x, 2**-33))


@pytest.mark.parametrize(("blocks", "threads"), [(1, 1), (3, 33), (100, 512)])
def test_the_launch_geometry_does_not_matter(gpudet, blocks, threads):
    x, on_gpu = both(gpudet, 5001, "float32")
    y = cupy.empty_like(on_gpu)
    _kernel("float32", False)(blocks, threads, on_gpu, y, x.size, *STATE, 2**31, 2.0)
    assert_same_bits(y, dropout(x, 0.5))
    axes = _merged_axes((3, 1667), (1, 1667))
    _kernel("float32", True)(blocks, threads, on_gpu, y, x.size, *STATE, 2**31, 2.0, axes)
    assert_same_bits(y, dropout(x.reshape(3, -1), 0.5, axes=0).ravel())


def test_it_respects_the_seed_and_draws_nothing_in_inference():
    x = cupy.ones(256, "float32")
    assert_respects_seed(lambda: gpuops.dropout(x))
    with assert_no_draws():
        gpuops.dropout(x, training=False)


@deterministic(devices=2, across_devices=False)
def test_devices_can_be_seeded_apart(gpudet):
    def masks():
        for device in gpudet.devices:
            with device:
                yield gpuops.dropout(cupy.ones(256, "float32")).get()

    gpuops.seed(1)
    first, second = masks()
    assert_same_bits(first, second)
    gpuops.seed(1)
    gpuops.seed(2, gpudet.devices[1])
    first_again, other = masks()
    assert_same_bits(first_again, first)
    assert (other != second).any()


PHILOX = """
extern "C" __global__ void known_answer(const u64* words, Block* out) {
  *out = philox({words[2], words[1]}, words[0]);
}
"""


@pytest.mark.parametrize(
    ("counter_and_key", "answer"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
    ids=["zeros", "ones", "pi"],
)
def test_philox_gives_the_known_answers_of_random123(counter_and_key, answer):
    words = cupy.array([int(word, 16) for word in counter_and_key.split()], "u4")
    out = cupy.empty(4, "u4")
    source = launch.source("philox.cuh") + PHILOX
    cupy.RawKernel(source, "known_answer", launch.OPTIONS)((1,), (1,), (words, out))
    assert " ".join(f"{word:08x}" for word in out.tolist()) == answer
