"""`--gpudet-against` stays green on what real suites do, when nothing has changed."""

import pytest

pytest.importorskip("torch")

TESTS = """
    import os, time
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
    def test_an_input_that_is_never_written():
        for _ in range(100):
            torch.full((64,), float(os.getpid()))
        assert torch.nn.Linear(8, 4)(torch.empty(8, 8)).shape == (8, 4)
        return torch.randn(3) + 1
    def test_checks_in_any_order():
        arrays = torch.randn(2, 8).exp()
        with open("runs", "a") as file:
            order = [1, 0] if file.tell() else [0, 1]
            file.write("x")
        for n in order:
            torch.testing.assert_close(arrays[n] * 2, arrays[n] + arrays[n])
            assert (arrays[n] * 2).sum() > 0
    def times():
        return torch.tensor([time.perf_counter() for _ in range(5)], dtype=torch.float64)
    def test_times():
        assert times().shape == (5,)
        assert all(each.isfinite().all() for each in [times()])
        return torch.randn(3) + 1
    def test_memory_that_is_partly_written():
        for _ in range(100):
            torch.full((64,), float(os.getpid()))
        buffer = torch.empty(64)
        buffer[:3] = torch.randn(3)
        assert buffer[:3].sum() < 99
"""


def test_an_unchanged_suite(project):
    project.write(TESTS)
    project.run("--gpudet-trace=traces").expect(0)
    result = project.run("--gpudet-against=traces").expect(0)
    assert {each["parting"]["verdict"] for each in result.tests.values()} == {"same"}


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
    def test_only_a_shape(x):
        assert f(x).shape == (4, 8)
    def test_in_a_generator():
        assert all(each.isfinite().all() for each in [f(torch.randn(4, 8))])
    def test_a_number_from_numpy():
        assert f(torch.randn(4, 8)).numpy()[0].sum() <= 8
    def test_a_list():
        assert f(torch.randn(4, 8).double())[0].tolist() == pytest.approx([0] * 8, abs=1)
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


def verdicts(project, tests, old, new, *options):
    """Returns the verdict on each test, when its library changes."""
    project.write(tests)
    project.write(old, "library.py")
    project.run("--gpudet-trace=traces").expect(0)
    project.write(f"{new}\n# Another size keeps Python from using the cached code.", "library.py")
    found = project.run("--gpudet-against=traces", *options).tests
    return [(each["parting"]["verdict"], each["outcome"]) for each in found.values()]


def test_a_residual_that_numpy_computes_is_rounding(project):
    tests = """
        import numpy as np, torch
        from library import scores
        def test_numpy():
            y = scores(np.random.randn(20, 8))
            np.testing.assert_allclose(y.mean(0), 0, atol=1e-9)
        def test_torch():
            error = np.abs(scores(torch.randn(20, 8)).numpy().mean(0)).max()
            assert error < 1e-5
        def test_half_precision():
            y = scores(torch.randn(20, 16).bfloat16())
            np.testing.assert_allclose(y.float().numpy().mean(0), 0, atol=0.05)
    """
    old = "def scores(x): return (x - x.mean(0)) / x.std(0)"
    new = "def scores(x): return x / x.std(0) - x.mean(0) / x.std(0)"
    assert verdicts(project, tests, old, new) == [("rounding", "passed")] * 3


@pytest.mark.parametrize(("factor", "verdict"), [(2, "same"), (3, "differs")])
def test_checks_are_paired_though_a_library_makes_a_further_one(project, factor, verdict):
    tests = """
        import torch
        from library import f
        def test_it():
            for size in 4, 4, 6:
                torch.testing.assert_close(f(torch.randn(size)), torch.ones(size), atol=99, rtol=0)
    """
    new = f"""import torch
def f(x):
    torch.testing.assert_close(x.tanh(), x, atol=99, rtol=0)
    return x * {factor}"""
    assert verdicts(project, tests, "def f(x): return x * 2", new)[0][0] == verdict


def test_a_gradient_that_is_cut_off(project):
    tests = """
        import torch
        from library import gate
        def test_it():
            a, b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            gate(a(x := torch.randn(3, 4)), b(x)).sum().backward()
    """
    old = "def gate(a, b): return a * b"
    assert verdicts(project, tests, old, f"{old}.detach()") == [("differs", "failed")]


def test_a_mask_hides_nothing_from_a_tolerance(project):
    tests = """
        import torch
        from library import scale
        def test_it():
            return scale(torch.randn(8, 8)).masked_fill(torch.eye(8) > 0, -1e9)
    """
    old, new = (f"def scale(x): return x / {each}" for each in (4, 2))
    assert verdicts(project, tests, old, new, "--gpudet-tolerance=1e-4") == [("differs", "failed")]


def test_rounding_beside_an_identity_matrix_or_in_the_worst_error(project):
    tests = """
        import torch
        from library import gram
        def test_identity():
            v = torch.linalg.eigh(gram(torch.randn(20, 5))).eigenvectors
            torch.testing.assert_close(v.T @ v, torch.eye(5))
        def test_worst():
            errors = [(gram(x) - gram(x.flip(0))).norm().item() for x in torch.randn(30, 20, 5)]
            assert max(errors) < 1e-4
    """
    old, new = "def gram(x): return x.T @ x / 20", "def gram(x): return (x / 20).T @ x"
    assert verdicts(project, tests, old, new) == [("rounding", "passed")] * 2


def test_a_table_of_which_only_the_shape_is_checked(project):
    pytest.importorskip("pandas")
    tests = """
        import numpy as np, pandas as pd
        from library import scaled
        def test_it():
            table = scaled(pd.DataFrame(np.random.randn(12, 2), columns=["a", "b"]))
            assert table.shape == (12, 2)
    """
    old, new = (f"def scaled(x): return x * {each}" for each in (2, 3))
    assert verdicts(project, tests, old, new) == [("differs", "failed")]


def test_a_discarded_output_counts_though_every_array_before_it_has_changed(project):
    tests = """
        import torch
        from library import make
        def test_it():
            make()(torch.randn(3, 4))
            return torch.ones(2).exp()
    """
    old = "import torch\ndef make(): return torch.nn.Linear(4, 4)"
    new = old.replace("return", "torch.rand(1); return")
    assert verdicts(project, tests, old, new) == [("differs", "failed")]
