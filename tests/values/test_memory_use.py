"""An audit leaves out a reading of the memory in use, and nothing that merely stands beside one."""

import pytest

SUITE = """
    import resource, tracemalloc, numpy as np, psutil
    KEPT = []

    def test_readings():
        tracemalloc.start()
        before = psutil.Process().memory_info().rss
        KEPT.append(np.ones(2**20 * (len(KEPT) + 1)))
        grown = (psutil.Process().memory_info().rss - before) / 1e6
        peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1)
        traced = [each / 2**20 for each in tracemalloc.get_traced_memory()]
        tracemalloc.stop()

    def test_beside_a_reading():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        loss = float(np.random.default_rng().random())
"""


def test_only_what_follows_the_readings_is_left_out(project):
    pytest.importorskip("psutil")
    project.write(SUITE)
    tests = project.run("--gpudet-audit").expect(1, "1 failed, 1 passed").tests
    assert str(tests["test_readings"]["left_out"]).count("the memory in use") == 3
    assert tests["test_beside_a_reading"]["cause"] == "unseeded-entropy"
