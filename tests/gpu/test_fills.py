"""Fresh device memory holds another byte in each run."""

import contextlib

import cupy
import pytest

from pytest_gpudet._libraries.cupy import CuPy
from tests.gpu import kernels


@contextlib.contextmanager
def filling(byte):
    undo = CuPy(cupy).fill_gpu_memory(byte)
    try:
        yield
    finally:
        undo()


def fresh_bytes():
    return set(cupy.empty(1000, "uint8").tolist())


def leave_in_the_pool(byte):
    cupy.empty(1000, "uint8").data.memset(byte, 1000)


@pytest.fixture(autouse=True)
def pool():
    """The allocator is this pool's, and holds nothing that other tests left."""
    before, pool = cupy.cuda.get_allocator(), cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    yield pool
    cupy.cuda.set_allocator(before)


def test_a_block_that_the_pool_hands_back_is_filled_until_the_end():
    leave_in_the_pool(1)
    with filling(2):
        assert fresh_bytes() == {2}
    leave_in_the_pool(3)
    assert fresh_bytes() == {3}


def test_the_users_allocator_is_used_and_put_back(pool):
    with filling(2):
        kept = cupy.empty(512, "uint8")
        assert pool.used_bytes() == kept.nbytes
        assert cupy.cuda.get_allocator() == pool.malloc
        assert cupy.cuda.get_allocator().__self__ is pool
    assert type(cupy.cuda.get_allocator()) is type(pool.malloc)
    assert cupy.cuda.get_allocator().__self__ is pool


def test_memory_is_filled_without_a_pool():
    cupy.cuda.set_allocator(None)
    with filling(2):
        assert fresh_bytes() == {2}


def test_a_pool_that_the_test_sets_is_filled_and_stands():
    own = cupy.cuda.MemoryPool()
    with filling(2):
        cupy.cuda.set_allocator(own.malloc)
        assert fresh_bytes() == {2}
    assert cupy.cuda.get_allocator().__self__ is own
    leave_in_the_pool(3)
    assert fresh_bytes() == {3}


def test_using_allocator_works_outside_and_inside():
    own = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(own.malloc), filling(2):
        assert fresh_bytes() == {2}
    assert own.total_bytes()
    with filling(3), cupy.cuda.using_allocator(own.malloc):
        assert fresh_bytes() == {3}


def test_our_allocator_stops_filling_even_if_the_user_kept_it():
    with filling(2):
        kept = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(kept)
    leave_in_the_pool(3)
    assert fresh_bytes() == {3}


@pytest.mark.usefixtures("two_gpus")
def test_every_device_is_filled():
    with filling(2), cupy.cuda.Device(1):
        assert fresh_bytes() == {2}


def test_the_fill_does_not_overwrite_what_another_stream_writes(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    allocating, writing = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with filling(2), allocating:
        x = cupy.empty(4, "uint8")
    x.data.memset_async(9, 4, writing)
    writing.synchronize()
    allocating.synchronize()
    assert x.tolist() == [9] * 4


def test_the_fill_does_not_wait_for_a_busy_stream_which_would_hide_races(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    with filling(2), cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.empty(1, "int32")
        fresh_bytes()  # so that the pool has a block, and the driver has no reason to wait
        for _ in range(10):
            kernels.write_late(x, 1)
        y = cupy.empty(1000, "uint8")
        assert not stream.done
        assert set(y.tolist()) == {2}


@pytest.mark.parametrize("reused", [False, True])
def test_the_fill_does_not_land_on_a_result_from_behind_a_busy_stream(monkeypatch, reused):
    monkeypatch.setenv("SIMGPU_ORDER", "forward")
    side, other = cupy.cuda.Stream(non_blocking=True), cupy.empty(1, "int32")
    with filling(2):
        if reused:
            fresh_bytes()
        kernels.write_late(other, 1)
        out = cupy.empty(1000, "uint8")
        out.data.memset_async(7, 1000, side)
        side.synchronize()
        assert set(out.tolist()) == {7}


def test_the_fill_spares_freed_memory_that_queued_work_will_read(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "forward")
    x, y, other = cupy.full(1000, 7, "uint8"), cupy.empty(1000, "uint8"), cupy.empty(1, "int32")
    with filling(2):
        kernels.write_late(other, 1)
        y.data.copy_from_device_async(x.data, 1000)
        del x
        cupy.empty(1000, "uint8")
        assert set(y.tolist()) == {7}


def test_the_fill_stays_out_of_a_captured_graph():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.empty(4, "uint8")
        with filling(2):
            stream.begin_capture()
            x = cupy.empty(4, "uint8")
            graph = stream.end_capture()
        x.data.memset_async(9, 4, stream)
        graph.launch()
        assert x.tolist() == [9] * 4


def test_each_run_gets_its_own_byte_and_a_plain_test_none(project):
    project.write(
        """
        import pytest
        from pytest_gpudet import deterministic

        seen = []

        @deterministic(repeats=4)
        def test_that_is_the_first_to_import_cupy():
            import cupy
            seen.extend(set(cupy.empty(1000, "uint8").tolist()))

        @pytest.fixture
        def own_pool():
            import cupy
            with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
                yield

        @deterministic(repeats=4)
        def test_with_a_pool_from_a_fixture(own_pool):
            test_that_is_the_first_to_import_cupy()

        def test_plain():
            import cupy
            assert len(set(seen)) == 4 and seen[:4] == seen[4:]
            assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
            cupy.empty(1, "uint8").data.memset(9, 1)
            assert cupy.empty(1, "uint8").tolist() == [9]
        """
    )
    project.run().expect(0, "3 passed")
