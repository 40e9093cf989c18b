"""A test's own check of two computed values gets the place where they part, with no edit."""

import pytest

LIBRARY = """
    import numpy as np
    X = np.linspace(1, 2, 24).reshape(6, 4)
    def old(x):
        spread = x.std(0)
        return (x - x.mean(0)) / spread
    def new(x):
        spread = x.std(0, ddof=1)
        return (x - x.mean(0)) / spread
    def reordered(x):
        return x / x.std(0) - x.mean(0) / x.std(0)
"""
CHECKS = """
    import unittest
    import numpy as np, pytest
    from lib import *
    from pytest_gpudet import assert_equivalent, assert_same_bits
    def test_assertion(): np.testing.assert_allclose(new(X), old(X))
    def test_bits(): assert_same_bits({"y": new(X)}, {"y": old(X)})
    def test_function(): assert np.allclose(new(X), old(X))
    def test_approx(): assert new(X) == pytest.approx(old(X))
    def test_bound(): assert abs(new(X) - old(X)).max() < 1e-6
    def test_error():
        a, b = new(X), old(X)
        error = abs(a - b).max()
        assert error < 1e-6
    def test_equivalent(): assert_equivalent(lambda: old(X), lambda: new(X))
    class TestIt(unittest.TestCase):
        def test_unittest(self):
            a = new(X).max()
            b = old(X).max()
            self.assertAlmostEqual(a, b)
    def test_too_tight(): np.testing.assert_array_equal(reordered(X), old(X))
    def test_none_constant(): np.testing.assert_allclose(new(X), 0)
    def test_none_order():
        a, b = old(X).max(), new(X).max()
        assert a < b
"""


def test_every_way_to_write_a_check(project):
    project.write(LIBRARY, "lib.py")
    project.write(CHECKS)
    result = project.run("--gpudet-diagnose", "--gpudet-rerun=4")
    result.expect(1, "The two sides of its check differ by more than rounding.")
    result.expect(1, "Cause: always-fails, from lib.py:7", "it asks for too many digits")
    for name, test in result.tests.items():
        assert test["cause"] == "always-fails", name
        if "none" in name:
            assert test["parting"] is None, name
        elif name == "test_too_tight":
            assert test["parting"]["verdict"] == "rounding"
        else:
            assert test["culprit"] == test["parting"]["where"] == "lib.py:7", name


def test_a_recomputation_that_draws_again(project):
    pytest.importorskip("torch")
    project.write("""
        import copy, torch
        from torch.utils.checkpoint import checkpoint
        def gradient(model, call):
            torch.manual_seed(0)
            call(model, torch.ones(4, 8)).square().mean().backward()
            return model[0].weight.grad
        def test_it():
            a = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 8))
            again = lambda *given: checkpoint(*given, use_reentrant=False, preserve_rng_state=False)
            b = copy.deepcopy(a)
            torch.testing.assert_close(gradient(a, torch.nn.Module.__call__), gradient(b, again))
    """)
    found = project.run("--gpudet-diagnose", "--gpudet-rerun=4").expect(1).test["parting"]
    assert (found["module"], found["why"]) == ("1 (Dropout)", "its generator is in another state")
