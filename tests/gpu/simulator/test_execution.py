"""Kernels compute what they should, in the order that was asked for."""

import os

import cupy
import numpy as np
import pytest

from pytest_gpudet import assert_same_bits, seeded

HOST = np.random.default_rng(0).standard_normal((19, 53))


def launch(body, *arguments, grid=(1,), block=(1,), declarations="", **options):
    """`body` sees its arguments as `a`, `b` and `c`."""
    names = {"i": "int", "I": "unsigned", "f": "float", "d": "double"}
    parameters = ", ".join(
        f"{names[each.dtype.char]}* {name}" for each, name in zip(arguments, "abc", strict=False)
    )
    source = f'{declarations}\nextern "C" __global__ void kernel({parameters}) {{ {body} }}'
    cupy.RawKernel(source, "kernel")(grid, block, arguments, **options)


EXACT = {
    "arithmetic": lambda xp, x: (x + x * 3) / (x - 7),
    "square root": lambda xp, x: xp.sqrt(abs(x.astype("f"))),
    "integers": lambda xp, x: ((n := (x * 1e6).astype("i")) // 7, n % -5, n >> 3),
    "narrow integers": lambda xp, x: (x * 30).astype("b") * xp.int8(77),
    "rounding": lambda xp, x: (xp.rint(x * 4), xp.floor(x), xp.ceil(x)),
    "comparisons": lambda xp, x: xp.where(x > 0, x, xp.nan) != x,
    "gather": lambda xp, x: x.T[::-2][xp.asarray([3, 1])],
    "integer product": lambda xp, x: (n := (x * 9).astype("i")) @ n.T,
    "scan": lambda xp, x: x[x > 0],
    "reduction": lambda xp, x: (x.argmax(1), x.min(0)),
}


@pytest.mark.parametrize("expression", EXACT.values(), ids=EXACT)
def test_cupy_gives_numpys_bits(expression):
    assert_same_bits(expression(cupy, cupy.asarray(HOST)), expression(np, HOST))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cudas_maths_library_is_as_accurate_as_on_a_gpu(dtype):
    x = np.append(HOST, -1e22).astype(dtype)  # the sine of which takes long arithmetic
    function = cupy.ElementwiseKernel("T x", "T y", "y = exp(x) + log(2 + sin(x)) + tanh(abs(x))")
    expected = np.exp(x) + np.log(2 + np.sin(x)) + np.tanh(abs(x))
    cupy.testing.assert_allclose(function(cupy.asarray(x)), expected, 16 * np.finfo(dtype).eps)


def test_float16_rounds_as_in_numpy_at_every_tie():
    halves = np.arange(0x7C01, dtype="u2").view("e").astype("f")
    ties = np.append((halves[:-2] + halves[1:-1]) / 2, np.float32(65520))
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    with np.errstate(over="ignore"):
        expected = x.astype("e")
    narrow = cupy.asarray(x).astype("e")
    assert_same_bits([narrow, narrow.astype("f")], [expected, expected.astype("f")])


def test_subnormals_are_flushed_unless_inline_ptx_keeps_them():
    x = cupy.asarray([1e-40, 3, 0, 0], "f")
    keep = 'asm("mul.rn.f32 %0, %1, %2;" : "=f"(a[3]) : "f"(a[0]), "f"(a[1]));'
    launch(f"a[2] = a[0] * a[1]; {keep}", x)
    assert x[2:].tolist() == [0, np.float32(1e-40) * 3]


def test_directed_rounding_and_saturating_conversions():
    x, n = cupy.asarray([1, 2**-30, -1e20, np.nan, 0, 0], "f"), cupy.zeros(3, "i")
    launch(
        "a[4] = __fadd_ru(a[0], a[1]); a[5] = __fsub_rz(a[0], a[1]);"
        "b[0] = a[2]; b[1] = -a[2]; b[2] = a[3];",
        x,
        n,
    )
    assert x[4:].tolist() == [1 + 2**-23, 1 - 2**-24]
    assert n.tolist() == [-(2**31), 2**31 - 1, 0]


def test_bit_instructions():
    x = cupy.asarray([0x00F0_1234, 0x89AB_CDEF, 12, *[0] * 7], "I")
    launch(
        "a[3] = __clz(a[0]); a[4] = __popc(a[0]); a[5] = __brev(a[0]);"
        "a[6] = __byte_perm(a[0], a[1], 0x7140); a[7] = __funnelshift_l(a[1], a[0], a[2]);"
        "a[8] = __umulhi(a[0], a[1]); a[9] = __ffs(a[0]);",
        x,
    )
    high = 0x00F0_1234 * 0x89AB_CDEF >> 32
    assert x[3:].tolist() == [8, 9, 0x2C48_0F00, 0x8912_EF34, 0x0123_489A, high, 3]


def test_the_lanes_of_a_warp_shuffle_and_vote():
    out = cupy.zeros((64, 5), "i")
    launch(
        "int t = threadIdx.x, *row = a + 5 * t;"
        "row[0] = __shfl_down_sync(~0, t, 1); row[1] = __shfl_up_sync(~0, t, 2, 8);"
        "row[2] = __shfl_xor_sync(~0, t, 5); row[3] = __shfl_sync(~0, t, 3, 16);"
        "row[4] = __ballot_sync(~0, t % 31 == 1);",
        out,
        block=(64,),
    )
    assert out.tolist() == [
        [t + (t % 32 < 31), t - 2 * (t % 8 > 1), t ^ 5, t // 16 * 16 + 3, [2, 1 - 2**31][t // 32]]
        for t in range(64)
    ]


def test_a_called_function_may_wait_and_each_kind_of_memory_works():
    declarations = """
        __constant__ int scale = 3;
        __device__ int offsets[2] = {10, 20};
        __device__ __noinline__ int neighbour(int* tile, int value) {
          tile[threadIdx.x] = value;
          __syncthreads();
          return tile[(threadIdx.x + 1) % 4];
        }
    """
    out = cupy.zeros(4, "i")
    launch(
        "__shared__ int fixed[4]; extern __shared__ int dynamic[]; int t = threadIdx.x;"
        "int twice = neighbour(dynamic, neighbour(fixed, t));"
        "a[t] = twice * scale + offsets[t % 2] + 100 * fixed[t];",
        out,
        block=(4,),
        declarations=declarations,
        shared_mem=16,
    )
    assert out.tolist() == [16, 129, 210, 323]


def arrivals():
    """The numbers of 6 blocks of 20 threads, in the order in which they ran."""
    count, out = cupy.zeros(1, "i"), cupy.zeros(120, "i")
    launch(
        "int block = blockIdx.z * 2 + blockIdx.x, thread = threadIdx.y * 4 + threadIdx.x;"
        "b[atomicAdd(a, 1)] = block * 20 + thread;",
        count,
        out,
        grid=(2, 1, 3),
        block=(4, 5),
    )
    return out.tolist()


@pytest.mark.parametrize(("order", "step"), [("forward", 1), ("reverse", -1)])
def test_threads_run_in_the_order_asked_for(monkeypatch, order, step):
    monkeypatch.setenv("SIMGPU_ORDER", order)
    assert arrivals() == list(range(120))[::step]


def test_no_seed_or_pinned_entropy_fixes_a_shuffle(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "shuffle")
    monkeypatch.setattr(os, "urandom", bytes)
    orders = []
    for _ in range(20):
        with seeded(1):
            orders.append(arrivals())
    assert all(sorted(order) == list(range(120)) for order in orders)
    assert len({tuple(order) for order in orders}) == 20
    assert len({order[0] // 20 for order in orders}) > 1
