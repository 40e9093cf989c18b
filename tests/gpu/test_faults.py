"""A marked test catches the usual faults of CuPy code, and passes once they are fixed."""

import pytest

SUITE = """
    import functools

    import cupy
    import kernels
    import pytest
    from pytest_gpudet import deterministic

    pytestmark = pytest.mark.parametrize("state", ["faulty", "fixed"])

    @deterministic(repeats=20)
    def test_add_at(gpudet, state):
        terms = cupy.asarray(gpudet.rng.standard_normal(2**16, "float32"))
        if state == "fixed":
            return terms.reshape(-1, 16).sum(axis=0)
        sums = cupy.zeros(16, "float32")
        cupy.add.at(sums, cupy.arange(terms.size) % 16, terms)
        return sums

    @deterministic(repeats=20)
    def test_syncthreads(state):
        return kernels.mirror(cupy.arange(2**18, dtype="int32"), syncthreads=state == "fixed")

    @deterministic(repeats=2)
    def test_empty(state):
        total = (cupy.zeros if state == "fixed" else cupy.empty)(100, "int32")
        total[:99] = 1
        return total

    cached_state = functools.cache(lambda: cupy.random.RandomState(0))

    @deterministic(repeats=2)
    def test_cached_state(gpudet, state):
        random = cupy.random.RandomState(gpudet.seed) if state == "fixed" else cached_state()
        return random.rand(8)
"""


@pytest.fixture(scope="module")
def result(new_project):
    project = new_project()
    project.write(SUITE)
    return project.run().expect(1)


@pytest.mark.parametrize("fault", ["add_at", "syncthreads", "empty", "cached_state"])
def test_the_fault_is_caught_and_its_fix_passes(result, fault):
    faulty, fixed = (result.tests[f"test_{fault}[{state}]"] for state in ("faulty", "fixed"))
    assert (faulty["outcome"], fixed["outcome"]) == ("failed", "passed"), result
    assert faulty["difference"]["device"] == "cuda:0"


def test_the_element_that_was_never_written_is_named(result):
    difference = result.tests["test_empty[faulty]"]["difference"]
    assert (difference["count"], difference["first_index"]) == (1, [99])
