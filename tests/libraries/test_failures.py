"""An error in an adapter is a warning. It never ends the session or hides a test's own result."""

import inspect

import pytest

from pytest_gpudet._libraries.adapter import GlobalGenerator, Library


@pytest.fixture
def project(project):
    project.may_warn = True
    return project


METHODS = sorted(
    name
    for kind in (Library, GlobalGenerator)
    for name, member in vars(kind).items()
    if inspect.isfunction(member) and not name.startswith("_")
)
BREAKS = """
    import os, random, numpy.random, numpy.testing, gpuops, pytest
    from pytest_gpudet._libraries import registry
    def fail(*arguments): raise RuntimeError("planted")
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(item):
        with pytest.MonkeyPatch.context() as patch:
            for library in registry.loaded():
                for each in {library, library.source} - {None}:
                    patch.setattr(each, item.callspec.params["method"], fail, raising=False)
            return (yield)
"""
SUITE = f"""
    import sys, numpy as np, pytest
    @pytest.fixture(scope="class")
    def wide(): sys.modules.pop("colorsys", None); import colorsys; yield
    @pytest.mark.parametrize("x", [np.ones(2)], ids=["x"])
    @pytest.mark.parametrize("mark", [0, pytest.param(1, marks=pytest.mark.deterministic)])
    @pytest.mark.parametrize("method", {METHODS})
    class TestIt:
        def test_passes(self, wide, method, mark, x):
            sys.modules.pop("colorsys"); import colorsys
            np.testing.assert_allclose(x, 1)
        def test_fails(self, method, mark, x): raise ValueError("its own")
"""


@pytest.mark.parametrize(
    "flags",
    [[], ["--gpudet-shake=all", "--gpudet-pin-entropy", "--gpudet-rerun=2", "-v", "-n1"]],
    ids=["installed", "searching"],
)
def test_each_method_of_each_adapter_may_raise(project, flags):
    project.write(BREAKS, "conftest.py")
    project.write(SUITE)
    result = project.run("-Werror", "--tb=line", "--gpudet-devices=cpu:1", *flags)
    result.expect(1, "gpudet could not seed numpy.random: RuntimeError: planted")
    assert len(result.tests) == 4 * len(METHODS)
    for name, each in result.tests.items():
        assert each["outcome"] == ("passed" if "passes" in name else "failed"), name
        assert "passes" in name or each["reproduce"]
    assert result.output.count("ValueError: its own") >= 2 * len(METHODS)


def test_a_users_generator_may_raise_later(project):
    project.write(
        """
        import pytest_gpudet
        started = []
        def pytest_runtestloop(): started.append(True)
        def flaky(*arguments): assert not started, "worn out"
        def pytest_gpudet_random_sources():
            return [pytest_gpudet.RandomSource("own", flaky, flaky, flaky)]
    """,
        "conftest.py",
    )
    project.write("def test_a(): pass\ndef test_b(gpudet): assert False")
    project.run("--gpudet-diagnose").expect(1, "1 failed, 1 passed", "could not seed own", "Cause:")


@pytest.mark.parametrize(
    "part",
    [
        "_values.distance.measure",
        "_report.differences.describe",
        "_diagnosis.lab.Lab.sample",
        "_conditions.clock.control",
        "_report.summary.counts",
    ],
)
def test_describing_diagnosing_and_shaking_may_raise(project, part):
    project.write(
        f"""
        import pytest
        pytest.MonkeyPatch().setattr("pytest_gpudet.{part}", lambda *a, **k: 1 / 0)
    """,
        "conftest.py",
    )
    project.write("import os\ndef test_a(): return [*os.urandom(9)]\ndef test_b(): pass")
    result = project.run("--gpudet-repeat=2", "--gpudet-shake=clock", "--gpudet-diagnose")
    result.expect(1, "1 failed, 1 passed", "gpudet could not", "ZeroDivisionError", "Reproduce:")


@pytest.mark.parametrize(
    "stub",
    ["x = 1", "from unittest.mock import MagicMock\n__getattr__ = MagicMock()\nx = 1"],
    ids=["bare", "mock"],
)
def test_a_stub_of_a_library_is_left_alone(project, stub):
    project.may_warn = False
    for name in ("torch", "cupy", "jax", "gpuops", "numba", "pandas"):
        project.write(stub, f"{name}.py")
    project.write("""
        import torch, cupy, gpuops, pytest
        def test_plain():
            import jax, numba, pandas
            assert torch.x == cupy.x == gpuops.x == jax.x == numba.x == pandas.x == 1
        @pytest.mark.deterministic
        def test_marked(): return [1, {"a": (2.0, None)}]
    """)
    project.run("-v", "--gpudet-shake=all").expect(0, "2 passed in")
