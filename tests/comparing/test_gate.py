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
