"""Faults in real CuPy code. They run on the simulator, where each fires every time."""

import cupy

from tests.faults import fault

_ROTATE = cupy.RawKernel(
    """extern "C" __global__ void rotate(float* x, bool barrier) {
      __shared__ float tile[64];
      tile[threadIdx.x] = 0;
      __syncthreads();
      tile[threadIdx.x] = x[threadIdx.x];
      if (barrier) __syncthreads();
      x[threadIdx.x] = tile[(threadIdx.x + 33) % 64];
    }""",
    "rotate",
)
_states = {}


@fault("unordered-sum")
def test_float_atomics(gpudet, fixed):
    x, out = cupy.asarray(gpudet.rng.normal(size=999), "float32"), cupy.zeros(3, "float32")
    if fixed:
        return x.reshape(-1, 3).sum(axis=0)
    cupy.add.at(out, cupy.arange(999) % 3, x)  # culprit
    return out


@fault("race")
def test_a_missing_barrier(gpudet, fixed):
    x = cupy.asarray(gpudet.rng.normal(size=64), "float32")
    _ROTATE((1,), (64,), (x, fixed))  # culprit
    return x


@fault("race")
def test_a_missing_wait_between_streams(gpudet, fixed):
    rows = cupy.zeros((16, 4), "float32")
    cupy.cuda.Device().synchronize()
    for row in rows:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            row.fill(1)
        if fixed:
            stream.synchronize()
    return rows.get()  # culprit


@fault("uninitialized-memory")
def test_a_read_of_cupy_empty(gpudet, fixed):
    out = (cupy.zeros if fixed else cupy.empty)(8, "float32")  # culprit
    out[:7] = 1
    return out


@fault("hidden-state")
def test_a_cached_random_state(gpudet, fixed):
    state = cupy.random if fixed else _states.setdefault("own", cupy.random.RandomState(0))
    return state.rand(4)  # culprit
