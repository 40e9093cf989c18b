"""`cupy.random` is seeded on every device, and put back."""

import cupy
import numpy as np
import pytest

from pytest_gpudet import (
    assert_no_draws,
    assert_respects_seed,
    assert_same_bits,
    deterministic,
    seeded,
)


def draw(random=cupy.random):
    """Through cuRAND, and through a kernel of CuPy's that has a seed of its own."""
    return [random.rand(3), random.randn(3), random.binomial(1000, 0.5, 3)]


@deterministic(devices=2)
def test_it_repeats_on_both_devices_as_its_seed_says(gpudet):
    assert_same_bits(draw(), draw(cupy.random.RandomState(gpudet.seed)))


@pytest.mark.usefixtures("two_gpus")
def test_each_device_resumes_its_earlier_stream():
    def on_both(action):
        results = []
        for index in range(2):
            with cupy.cuda.Device(index):
                results.append(action())
        return results

    on_both(lambda: cupy.random.seed(5))
    uninterrupted = [on_both(draw), on_both(draw)]
    on_both(lambda: cupy.random.seed(5))
    before = on_both(draw)
    with seeded(6):
        on_both(draw)
    assert_same_bits([before, on_both(draw)], uninterrupted)


def test_it_respects_the_seed():
    assert_respects_seed(draw)


def test_a_state_that_outlives_the_seed_does_not():
    state = cupy.random.RandomState(1)
    with pytest.raises(AssertionError, match=r"The same seed .* gave different bits"):
        assert_respects_seed(lambda: state.rand(3))


@pytest.mark.parametrize("own_state", [False, True], ids=["ours", "the user's"])
@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda: cupy.random.rand(1), id="cuRAND"),
        pytest.param(lambda: cupy.random.binomial(1000, 0.5, 3), id="kernel"),
        pytest.param(lambda: cupy.random.seed(1), id="seed"),
    ],
)
def test_a_draw_is_noticed(action, own_state):
    if own_state:
        cupy.random.set_random_state(cupy.random.RandomState(1))
    with pytest.raises(AssertionError, match=r"drew from cupy\.random"), assert_no_draws():
        action()


@pytest.mark.usefixtures("two_gpus")
def test_a_draw_on_another_device_is_noticed():
    noticed = pytest.raises(AssertionError, match=r"drew from cupy\.random")
    with noticed, assert_no_draws(), cupy.cuda.Device(1):
        cupy.random.rand(1)


def test_other_work_is_not_taken_for_a_draw_and_watching_moves_nothing():
    cupy.random.seed(1)
    with assert_no_draws():
        cupy.random.get_random_state()
        cupy.random.RandomState(2).rand(3)
        np.random.default_rng(3).random()
    assert_same_bits(draw(), draw(cupy.random.RandomState(1)))


def test_a_suite_that_seeds_itself_keeps_its_stream_around_a_marked_test(project):
    project.write("import cupy\ncupy.random.seed(5)", "conftest.py")
    project.write(
        """
        import cupy
        import pytest
        from pytest_gpudet import assert_same_bits, deterministic

        pinned = cupy.random.RandomState(5)

        def test_before():
            assert_same_bits(cupy.random.rand(3), pinned.rand(3))

        @deterministic
        def test_marked(gpudet):
            assert_same_bits(cupy.random.rand(3), cupy.random.RandomState(gpudet.seed).rand(3))

        def test_after():
            assert_same_bits(cupy.random.rand(3), pinned.rand(3))

        class TestWithItsOwnSeed:
            @pytest.fixture(scope="class", autouse=True)
            @classmethod
            def pin(cls):
                cupy.random.seed(6)
                cls.pinned = cupy.random.RandomState(6)

            @pytest.mark.parametrize("turn", range(2))
            def test_it(self, turn):
                assert_same_bits(cupy.random.rand(3), self.pinned.rand(3))
        """
    )
    project.run().expect(0, "5 passed")


def test_a_plain_test_that_imports_cupy_is_seeded_and_fresh_processes_agree(project):
    project.write(
        """
        from pathlib import Path
        from pytest_gpudet import deterministic

        def test_plain():
            import cupy
            Path("drawn").write_text(repr(cupy.random.rand(3).tolist()))

        @deterministic(repeats=1, processes=1)
        def test_fresh():
            import cupy
            return cupy.random.rand(3)
        """
    )
    tests = project.run().expect(0).tests
    expected = cupy.random.RandomState(tests["test_plain"]["seed"]).rand(3)
    assert project.read("drawn") == repr(expected.tolist())
    assert tests["test_fresh"]["runs"] == 2
