"""`--gpudet-against` stays green on what real suites do, when nothing has changed."""

import pytest

pytest.importorskip("torch")

TESTS = """
    import os
    import torch
    def test_torchscript():
        def shifted(x):
            return x[: x.size(0) - 1] * 2 + torch.arange(x.size(0) - 1)[:, None]
        x = torch.randn(4, 3)
        assert torch.equal(torch.jit.trace(shifted, x)(x), shifted(x))
    def test_memory_that_is_never_written():
        for _ in range(100):
            torch.full((64,), float(os.getpid()))  # which the next allocation finds
        unused = torch.empty(64)
        used = torch.randn(3) + 1
"""


def test_an_unchanged_suite(project):
    project.write(TESTS)
    project.run("--gpudet-trace=traces").expect(0)
    result = project.run("--gpudet-against=traces").expect(0)
    assert [each["parting"]["verdict"] for each in result.tests.values()] == ["same", "same"]


LIBRARY = """
    def hidden(x):
        return x * 2
    def output(h):
        return (h / 2).clip(-1, 1)
    def f(x):
        return output(hidden(x))
"""
CHECKS = """
    import time
    import numpy as np, pytest, torch
    from library import f, hidden, output
    @pytest.fixture(params=["numpy", "torch"])
    def x(request):
        x = np.random.randn(4, 8)
        return x if request.param == "numpy" else torch.from_numpy(x).float()
    def test_statistic(x):
        y = f(x)
        assert y.max() <= 1
    def test_statistic_in_a_variable(x):
        h = hidden(x)
        y = output(h)
        largest = abs(y).max()
        assert largest <= 1
    def test_no_variable():
        assert f(torch.randn(4, 8)).max() <= 1
    def test_shape_beside_another_check(x):
        times = np.array([time.perf_counter() for _ in range(3)])
        y = f(x)
        assert y.shape == (4, 8)
        assert x.max() > 0
"""


@pytest.mark.parametrize(
    ("edits", "verdicts"),
    [
        ({"(-1, 1)": "(-1, 1)[[3, 2, 1, 0]]"}, {"differs"}),
        ({"x * 2": "x * 4", "h / 2": "h / 4"}, {"same"}),
    ],
    ids=["a change that no check sees", "another intermediate value"],
)
def test_an_array_counts_though_only_its_maximum_or_its_shape_is_checked(project, edits, verdicts):
    project.write(CHECKS)
    project.write(library := LIBRARY, "library.py")
    project.run("--gpudet-trace=traces").expect(0)
    for old, new in edits.items():
        library = library.replace(old, new)
    project.write(
        library + "\n    # Another size keeps Python from using the cached code.", "library.py"
    )
    result = project.run("--gpudet-against=traces")
    found = {name: each["parting"]["verdict"] for name, each in result.tests.items()}
    assert set(found.values()) == verdicts, found


@pytest.mark.parametrize(("ddof", "verdict"), [(0, "same"), (1, "differs")])
def test_a_variable_that_was_renamed_is_still_compared(project, ddof, verdict):
    test = """
        import numpy as np
        def test_it():
            x = np.random.rand(20)
            {name} = x / x.std(ddof={ddof})
            assert {name}.max() < 9
    """
    project.write(test.format(name="out", ddof=0))
    project.run("--gpudet-trace=traces").expect(0)
    project.write(test.format(name="y", ddof=ddof))
    [found] = project.run("--gpudet-against=traces").tests.values()
    assert found["parting"]["verdict"] == verdict
