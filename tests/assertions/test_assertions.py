"""The functions that tests call."""

import random
import re
import subprocess
import sys

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_respects_seed, record, seeded


def test_seeded_nests_and_restores():
    np.random.seed(1)
    with seeded(2):
        first = np.random.normal()
        with seeded(np.int64(3)):
            assert random.random() == random.Random(3).random()
        assert [first, np.random.normal()] == list(np.random.RandomState(2).normal(size=2))
    assert np.random.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize("seed", [-1, 2**32, 1.0, True, None, "1"])
def test_a_bad_seed_changes_nothing(seed):
    with assert_no_draws(), pytest.raises((TypeError, ValueError), match="seed must"), seeded(seed):
        pass


def test_they_work_outside_pytest():
    script = """if True:
        from pytest_gpudet import *
        assert record("x", len) is len
        with seeded(5):
            import numpy as np
            assert np.random.rand() == np.random.RandomState(5).rand()
        assert_respects_seed(np.random.rand)
    """
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0


def test_record_returns_its_value(gpudet):
    assert record("x", value := [1]) is value
    with pytest.raises(TypeError, match="takes a string first"):
        gpudet.record(np.ones(2), "x")


def test_a_single_coin_respects_its_seed_and_the_streams_stay_put():
    with assert_no_draws():
        assert_respects_seed(lambda: random.random() < 0.5)


def test_the_message_says_which_promise_broke():
    hidden = random.Random(0)
    broken = {
        "The same seed": hidden.random,
        "All 64 seeds gave the same": lambda: random.Random(1).random(),
        "second call without reseeding": lambda: gpuops.default_generator("cpu").state[0],
    }
    for message, function in broken.items():
        with pytest.raises(AssertionError, match=message):
            assert_respects_seed(function)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("Python's `random` module", random.random),
        ("numpy.random", np.random.normal),  # takes the waiting Gaussian, and nothing else
        ("gpuops", lambda: gpuops.dropout(np.ones(2))),
    ],
)
def test_a_draw_is_named(name, draw):
    np.random.normal()
    with pytest.raises(AssertionError, match=f"drew from {name},"), assert_no_draws():
        draw()


def test_making_a_generator_is_no_draw():
    with assert_no_draws():
        gpuops.default_generator("cuda:17")
        np.random.default_rng(0).random()


def test_seeded_on_several_threads_leaves_imports_and_generators_as_they_were():
    script = """if True:
        import importlib._bootstrap as bootstrap, random, sys, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from pytest_gpudet import seeded
        def state(): return bootstrap._find_and_load, random.getstate(), str(np.random.get_state())
        def work(seed):
            for _ in range(500):
                with seeded(seed): random.random()
        before = state()
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool: list(pool.map(work, range(4)))
        assert state() == before
        import colorsys
    """
    assert subprocess.run([sys.executable, "-W", "error", "-c", script]).returncode == 0


def test_no_draws_shows_only_the_tests_own_frame(project):
    project.write("""
        import random
        from pytest_gpudet import assert_no_draws
        def test_it():
            with assert_no_draws():
                random.random()
    """)
    output = project.run("--tb=short").expect(1, "It first did so at test_it.py:5").output
    assert re.findall(r"(\S+):\d+: in ", output) == ["test_it.py"]


def test_no_draws_gives_the_line_that_drew():
    def helper():
        total = 1 + 1
        return total + np.random.rand()

    with pytest.raises(AssertionError) as raised, assert_no_draws():
        helper()
    line = helper.__code__.co_firstlineno + 2
    assert str(raised.value).endswith(f".py:{line}:\n    return total + np.random.rand()")


def test_no_draws_gives_the_line_of_a_block_that_has_only_one(project):
    project.write("""
        import random
        from pytest_gpudet import assert_no_draws
        def test_it():
            with assert_no_draws(): random.random()
    """)
    project.run().expect(1, "It first did so at test_it.py:4")
