"""A test's own check of two computed values gets the place where they part, with no edit."""

import unittest

import numpy as np
import pytest

from pytest_gpudet import assert_same_bits
from pytest_gpudet._comparing.sides import Sides
from pytest_gpudet._values import active
from pytest_gpudet._values.run import Run
from tests.comparing.support import mark

X = np.linspace(1, 2, 24).reshape(6, 4)


def old(x):
    spread = x.std(0)
    return (x - x.mean(0)) / spread


def new(x):
    spread = x.std(0, ddof=1)  # new
    return (x - x.mean(0)) / spread


def sides(check):
    found, run = Sides(opens=True), Run(0)
    with active.As(run), pytest.raises(AssertionError), found.recording(run):
        check()
    return found.parting()


def assertion():
    np.testing.assert_allclose(new(X), old(X))


def same_bits():
    assert_same_bits({"y": new(X)}, {"y": old(X)})


def function():
    assert np.allclose(new(X), old(X))


def approx():
    assert new(X) == pytest.approx(old(X))


def bound():
    assert abs(new(X) - old(X)).max() < 1e-6


def error():
    a, b = new(X), old(X)
    largest = abs(a - b).max()
    assert largest < 1e-6


def within_unittest():
    unittest.TestCase().assertTrue(np.allclose(new(X), old(X)))  # noqa: PT009


@pytest.mark.parametrize(
    "check", [assertion, same_bits, function, approx, bound, error, within_unittest]
)
def test_every_way_to_write_a_check(check):
    assert mark(sides(check)) == "new"


def against_a_constant():
    np.testing.assert_allclose(new(X), 0)


def of_order():
    a, b = old(X).max(), new(X).max()
    assert a < b


def of_a_total():
    total = 0.0
    for each in X.ravel():
        total += float(each)
    assert total == 1


@pytest.mark.parametrize("check", [against_a_constant, of_order, of_a_total])
def test_other_checks_have_no_sides(check):
    assert sides(check) is None


def test_a_tensor_that_is_written_out_is_no_side():
    torch = pytest.importorskip("torch")
    check = torch.testing.assert_close
    assert sides(lambda: check(torch.ones(2).exp(), torch.tensor([0.1, 0.2]))) is None


def test_a_constant_that_the_exact_value_equals_is_missed_by_rounding():
    torch = pytest.importorskip("torch")

    def check():
        q = torch.linalg.qr(torch.randn(16, 16)).Q
        assert torch.allclose(q.T @ q, torch.eye(16))

    assert sides(check).verdict == "rounding"


def test_a_check_that_refuses_a_dtype_is_not_said_to_be_too_tight():
    torch = pytest.importorskip("torch")
    x = torch.randn(8)
    assert sides(lambda: torch.testing.assert_close(x.bfloat16().exp(), x.exp())) is None


def test_under_diagnosis(project):
    project.write("""
        import pytest, unittest
        import numpy as np
        X = np.linspace(1, 2, 24)
        def reordered(x):
            return x * 3 / 10
        class TestIt(unittest.TestCase):
            def test_differs(self):
                a = X.std(ddof=1)
                b = X.std()
                self.assertAlmostEqual(a, b)
        @pytest.fixture
        def y():
            return X * 0.3
        def test_rounding(y):
            np.testing.assert_array_equal(reordered(X), y)
    """)
    result = project.run("--gpudet-diagnose", "--gpudet-rerun=4")
    result.expect(1, "Cause: always-fails, from test_it.py:8", "its tolerance is too tight")
    assert [each["parting"]["verdict"] for each in result.tests.values()] == ["differs", "rounding"]


def test_under_diagnosis_a_plain_bug_takes_no_control_runs_and_its_group_names_the_op(project):
    project.write("""
        import os, numpy as np
        X = np.linspace(1, 2, 24)
        def test_earlier():
            assert np.std(X, ddof=2) == np.std(X)
        def test_it():
            with open("runs", "a") as file: print(os.getpid(), file=file)
            a = np.std(X, ddof=1)
            b = np.std(X)
            assert a == b
    """)
    result = project.run("--gpudet-diagnose", "--gpudet-rerun=4", "--gpudet-html=page.html")
    result.expect(1, "test_it\n    The runs diverge in numpy.std, at test_it.py:7.\n")
    runs = project.read("runs").split()
    assert runs.count(runs[0]) < 12  # a control alone would take 30
    assert "The two sides of its check differ by more than rounding." in project.read("page.html")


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
            a = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Tanh())
            again = lambda *x: checkpoint(*x, use_reentrant=False, preserve_rng_state=False)
            b = copy.deepcopy(a)
            torch.testing.assert_close(gradient(a, torch.nn.Module.__call__), gradient(b, again))
    """)
    found = project.run("--gpudet-diagnose", "--gpudet-rerun=4").expect(1).test["parting"]
    assert (found["module"], found["why"]) == ("1 (Dropout)", "its generator is in another state")


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2e-7, "rounding"), (1.01, "differs")])
def test_a_check_that_fails_only_when_compiled(project, factor, verdict):
    pytest.importorskip("torch")
    project.write(f"""
        import torch
        def backend(graph, inputs):
            return lambda *given: [each * {factor} for each in graph(*given)]
        def layer(x):
            return x.tanh() * 3
        def test_it():
            x = torch.randn(64)
            compiled = torch.compile(layer, backend=backend)
            torch.testing.assert_close(compiled(x), layer(x), rtol=0, atol=0)
    """)
    result = project.run("--gpudet-diagnose", "--gpudet-rerun=2", "--gpudet-budget=8")
    assert result.expect(1).test["parting"]["verdict"] == verdict


def test_a_formula_against_a_fused_op_gets_its_line_from_the_values_inside_that(project):
    pytest.importorskip("torch")
    project.write("""
        import torch
        def attention(q, k, v):
            scores = q @ k.mT
            scores = scores / 4.1
            weights = scores.softmax(-1)
            return weights @ v
        def test_it():
            q, k, v = torch.randn(3, 2, 4, 10, 16)
            fused = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            torch.testing.assert_close(attention(q, k, v), fused)
    """)
    found = project.run("--gpudet-diagnose", "--gpudet-rerun=4").expect(1).test["parting"]
    assert found["op"] == "aten.div"
