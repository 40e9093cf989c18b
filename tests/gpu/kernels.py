"""Kernels with the faults and delays that tests need, on a GPU and on the simulator alike."""

import cupy
import numpy as np

_module = cupy.RawModule(
    code=r"""
    extern "C" __global__ void write_late(int* out, int value) {
      for (const long long start = clock64(); clock64() - start < 100000000;) {}
      *out = value;
    }

    extern "C" __global__ void mirror(const int* x, int* y, bool wait) {
      __shared__ volatile int tile[1024];
      const int i = blockIdx.x * 1024 + threadIdx.x;
      tile[threadIdx.x] = x[i];
      if (wait) __syncthreads();
      y[i] = tile[1023 - threadIdx.x];
    }
    """
)


def write_late(out, value):
    """Returns long before `out[0]` is written. On the simulator that takes a stream, in reverse."""
    _module.get_function("write_late")((1,), (1,), (out, np.int32(value)))


def write_to_nowhere():
    """Returns before the illegal address is noticed."""
    _module.get_function("write_late")((1,), (1,), (np.uint64(8), np.int32(0)))


def mirror(x, *, syncthreads):
    """Reverses each run of 1024 elements, through shared memory."""
    y = cupy.empty_like(x)
    _module.get_function("mirror")((x.size // 1024,), (1024,), (x, y, syncthreads))  # mirror
    return y
