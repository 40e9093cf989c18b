"""CuPy's arrays as values."""

import sys

import cupy
import numpy as np
import pytest

from pytest_gpudet import assert_batch_invariant, assert_same_bits
from pytest_gpudet._recording import store
from tests import simgpu
from tests.gpu import kernels


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex128"])
def test_an_array_equals_its_host_twin_in_any_layout(dtype):
    x = np.arange(24).reshape(4, 6).astype(dtype)
    on_gpu = cupy.asarray(x)
    assert_same_bits(
        [on_gpu.T, on_gpu[::-2, 1:], on_gpu[:0], on_gpu[1, 1]],
        [x.T, x[::-2, 1:], x[:0], x[1, 1, ...]],
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_strided_copy_keeps_subnormals_and_the_bits_of_nans(dtype):
    bits = np.array([1, 0, -1, 0, -2, 0], dtype.replace("float", "int"))
    assert_same_bits(cupy.asarray(bits).view(dtype)[::2], bits.view(dtype)[::2])


def test_a_value_is_read_after_every_stream_has_finished(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    x = cupy.asarray(np.zeros(1, "int32"))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        kernels.write_late(x, 7)
    assert_same_bits(x, np.array([7], "int32"))


def test_assertions_are_values_and_parameters_are_restored(project):
    project.write(
        """
        import itertools

        import cupy
        import pytest
        from cupy.testing import assert_allclose
        from pytest_gpudet import deterministic

        pytestmark = deterministic
        counter = itertools.count()

        def test_within_tolerance():
            actual = cupy.asarray([1 + next(counter) * 2.0**-52])
            assert_allclose(actual, cupy.asarray([1.0]), rtol=1e-6)

        def test_steady():
            cupy.testing.assert_array_equal(cupy.asarray([1.0, 2.0]), [1, 2])

        @pytest.mark.parametrize("x", [cupy.asarray([1.0]), cupy.ones(2)[:, None]], ids=["x", "y"])
        def test_in_place(x):
            x += x
            return x
        """
    )
    result = project.run().expect(1, "1 failed, 3 passed")
    assert result.tests["test_within_tolerance"]["difference"]["max_ulps"] == 1
    assert [value["shape"] for value in result.tests["test_steady"]["values"]] == [[2], [2]]


def test_contention_runs_beside_the_test_and_changes_nothing(project):
    project.write(
        """
        import threading
        from pathlib import Path

        import cupy
        import gpuops
        from pytest_gpudet import deterministic

        @deterministic(repeats=4)
        def test_it(gpudet):
            contended = any(each.name == "gpudet contention" for each in threading.enumerate())
            with Path("runs").open("a") as runs:
                print(contended, cupy.get_default_memory_pool().total_bytes() < 2**20, file=runs)
            for _ in range(20):
                gpudet.record("y", gpuops.dropout(cupy.random.rand(1000)))
        """
    )
    project.run("--gpudet-shake=contention", "-Werror", "-Wignore:`NBitBase`").expect(0)
    assert project.read("runs").splitlines() == ["False True", "True True"] * 2


class Foreign:
    """Another library's array, which speaks only one protocol."""

    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("with_cupy", [True, False])
def test_anything_with_a_cuda_array_interface_is_a_value(monkeypatch, with_cupy):
    x = np.arange(24.0).reshape(4, 6)
    on_gpu = cupy.asarray(x)
    foreign = [Foreign(on_gpu), Foreign(on_gpu[::-2, 1:]), Foreign(on_gpu[:0])]
    if not with_cupy:
        monkeypatch.delitem(sys.modules, "cupy")
    assert_same_bits(foreign, [x, x[::-2, 1:], x[:0]])


def test_a_sparse_array_equals_its_host_twin():
    if simgpu.simulated():
        pytest.skip("needs cuSPARSE")
    sparse = pytest.importorskip("scipy.sparse")
    on_gpu = pytest.importorskip("cupyx.scipy.sparse", exc_type=ImportError)
    matrix = sparse.csr_matrix([[0, 1.5], [2, 0]])
    assert_same_bits(on_gpu.csr_matrix(matrix), matrix)


def test_batch_invariance():
    x = cupy.arange(12, dtype="float32").reshape(4, 3)
    assert_batch_invariant(lambda x: x * 2, x, axis=1)
    with pytest.raises(AssertionError, match="depends on the other rows"):
        assert_batch_invariant(lambda x: x - x[:1], x)


def test_a_trace_is_digested_on_the_host_if_it_may_meet_one_that_was(project):
    def on_host(folder, *flags):
        project.run(f"--gpudet-trace={folder}", *flags).expect(0)
        [file] = (project.path / folder).glob("*.trace")
        return store.read_header(file).on_host

    project.write("def test_it(): return 1.5")
    assert on_host("cpu", "--gpudet-devices=cpu")
    assert on_host("against", "--gpudet-against=cpu")
    assert not on_host("gpu")
