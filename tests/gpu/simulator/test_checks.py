"""What is wrong is reported, and what cannot be simulated is refused by name."""

import subprocess
import sys
import textwrap

import cupy
import numpy as np
import pytest

SOURCE = """
extern "C" __global__ void scale(float* x, float factor) { *x *= factor; }
extern "C" __global__ void prints() { printf("hello"); }
extern "C" __global__ void counts(int* x) { *x = __syncthreads_count(*x); }
"""
module = cupy.RawModule(code=SOURCE)


def scale(*arguments, block=(1,), **options):
    module.get_function("scale")((1,), block, arguments, **options)


def test_arguments_are_counted_and_measured():
    x = cupy.ones(1, "float32")
    with pytest.raises(TypeError, match="scale takes 2 arguments, got 1"):
        scale(x)
    with pytest.raises(TypeError, match="argument 2 of scale takes 4 bytes, got float of 8"):
        scale(x, 0.5)
    with pytest.raises(TypeError, match="argument 1 of scale takes 8 bytes, got int32 of 4"):
        scale(np.int32(0), np.float32(0.5))
    with pytest.raises(TypeError, match="argument 1 of scale is None"):
        scale(None, np.float32(0.5))
    scale(x, np.float32(0.5))
    assert x.item() == 0.5


@pytest.mark.parametrize("launch", [{"block": (32, 33)}, {"shared_mem": 2**16}], ids=str)
def test_an_impossible_launch_fails_and_does_not_stick(launch):
    x = cupy.ones(1, "float32")
    with pytest.raises(RuntimeError, match="cudaErrorInvalidValue"):
        scale(x, np.float32(2), **launch)
    assert x.item() == 1


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("cuBLAS", lambda: cupy.ones((2, 2)) @ cupy.ones((2, 2))),
        ("cuFFT", lambda: cupy.fft.fft(cupy.ones(2, "complex128"))),
        ("Thrust", lambda: cupy.ones(2).sort()),
        ("cupy.random.Generator", lambda: cupy.random.default_rng(0).random(2)),
        ("the CUDA call mallocManaged", lambda: cupy.cuda.malloc_managed(8)),
        ("a call to vprintf", lambda: module.get_function("prints")),
        ("the PTX instruction `bar.red.popc.u32`", lambda: module.get_function("counts")),
    ],
    ids=["cuBLAS", "cuFFT", "Thrust", "Generator", "runtime", "function", "instruction"],
)
def test_what_cannot_run_is_refused_by_name(name, action):
    with pytest.raises(Exception, match=f"the GPU simulator cannot run {name}"):
        action()


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x[128] = 1;", "IllegalAddress"),
        ("other[0] = 1;", "IllegalAddress"),
        ("extern __shared__ int tile[]; x[0] = tile[0];", "IllegalAddress"),
        ("*(volatile int*)((char*)x + 1) = 1;", "MisalignedAddress"),
    ],
    ids=["past the end", "another device", "shared", "misaligned"],
)
def test_a_fault_shows_at_the_next_wait_and_then_sticks(statement, error):
    source = f'extern "C" __global__ void faulty(int* x, int* other) {{ {statement} }}'
    script = f"""
        import os, cupy
        with cupy.cuda.Device(1):
            other = cupy.empty(1, "int32")
        x = cupy.empty(128, "int32")
        cupy.RawKernel({source!r}, "faulty")((1,), (1,), (x, other))
        for step in (lambda: x.data.memset(0, 4), x.get, lambda: x.data.memset(0, 4), other.get):
            try:
                step()
                print("fine", flush=True)
            except RuntimeError as error:
                print(str(error).split(":")[0], "faulty" in error.__notes__[0], flush=True)
        os._exit(0)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output.splitlines() == ["fine", *[f"cudaError{error} True"] * 3]
