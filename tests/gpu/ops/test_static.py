"""What the compiler makes of every kernel of gpuops, for old and new GPUs. It needs no device."""

import functools
import re
from importlib import resources
from typing import NamedTuple

import pytest
from cupy_backends.cuda.libs import nvrtc

from gpuops._cuda import launch

FILES = sorted(each.name for each in (resources.files("gpuops._cuda") / "kernels").iterdir())
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
FORBIDDEN = {
    "a float atomic": r"\b(atom|red)\.\S*\.b?f\d+\S*",
    "an approximation": r"\b\w+(\.\w+)*\.(approx|full)\.\S+",
}


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str

    @property
    def kernels(self):
        return set(re.findall(r"\.entry (\w+)", self.ptx))

    @property
    def spills(self):
        """In bytes, for each function."""
        found = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", self.log)
        return {name: int(size) for name, size in found}

    @property
    def forbidden(self):
        found = {what: re.search(pattern, self.ptx) for what, pattern in FORBIDDEN.items()}
        return {what: match[0] for what, match in found.items() if match}


@functools.cache
def compiled(source, architecture, *extra):
    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC does not know sm_{architecture}")
    options = [*launch.OPTIONS, *ADDED_BY_CUPY, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    options += ["--no-cache"] * (nvrtc.getVersion() >= (12, 9))  # a cached result has no log
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, *extra])
        ptx = nvrtc.getPTX(program).decode()
        return Compiled(nvrtc.getCUBIN(program), ptx, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program), pytrace=False)
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", FILES)
def test_no_kernel_spills_or_has_a_float_atomic_or_an_approximation(file, architecture):
    result = compiled(launch.source(file), architecture)
    assert result.cubin.startswith(b"\x7fELF")
    assert result.kernels
    assert result.spills == dict.fromkeys(result.kernels | result.spills.keys(), 0)
    assert not result.forbidden


def test_the_kernels_that_macros_define_are_found():
    assert "dropout.cu" in FILES
    assert "dropout_shared_float16" in compiled(launch.source("dropout.cu"), 80).kernels


def planted(body, *options):
    return compiled(f'extern "C" __global__ void planted(float* x) {{ {body} }}', 80, *options)


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("atomicAdd(x, 1.0f);", ["a float atomic"]),
        ("atomicAdd((double*)x, 1.0);", ["a float atomic"]),
        ("x[0] = expf(x[1]);", ["an approximation"]),
        ("x[0] = __fdividef(x[1], x[2]);", ["an approximation"]),
        ("atomicAdd((int*)x, 1); x[1] /= x[2];", []),
    ],
)
def test_a_planted_instruction_is_noticed(body, found):
    assert list(planted(body).forbidden) == found


def test_a_planted_spill_is_noticed():
    reverse = """
        float kept[64];
        for (int i = 0; i < 64; ++i) kept[i] = ((volatile float*)x)[i];
        for (int i = 0; i < 64; ++i) ((volatile float*)x)[i] = kept[63 - i];
    """
    assert planted(reverse, "--maxrregcount=24").spills["planted"] > 0
