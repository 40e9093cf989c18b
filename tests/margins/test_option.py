"""`--gpudet-margins` in whole projects."""

import json
import re

import pytest

from tests.simgpu import gpu_command

LIB = """
    '''A helper module, which pytest does not rewrite.'''
    from __future__ import annotations
    import numpy as np
    def check(got, wanted):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    def small(error):
        assert error < 10
"""
TESTS = """
    '''pytest puts its own imports after this.'''
    import math, random, numpy as np, pytest
    from lib import check, small
    def test_flaky():
        x = np.random.normal(size=100).astype("float32")
        check(x.sum(), x.astype("float64").sum())
    def test_far():
        x = random.uniform(1, 2)
        small(x / 1000)
        assert x < 5000 and math.isclose(x, 0, abs_tol=1e4)
    def test_fixed():
        assert 0.9 == pytest.approx(0, abs=1)
    @pytest.mark.xfail
    def test_known_to_fail():
        small(11)
"""


@pytest.fixture
def suite(project):
    project.write(LIB, "lib.py")
    project.write(TESTS)
    return project


def test_it_says_what_a_few_seeds_can_miss(project):
    project.write("""
        import random
        def test_rarely_raises():
            assert 1 / random.randrange(300) < 1000 + random.random()
        def test_fixed():
            assert 0.5 < 1
    """)
    output = " ".join(project.run("--gpudet-margins").expect(0, "0 at risk").output.split())
    assert re.search(r"1 test passed after as few as \d+ seeds. That can miss", output), output
    project.run(*re.findall(r"use (--gpudet-sweep=\d+)", output)).expect(1, "ZeroDivisionError")


def test_it_reports_the_closest_checks_from_several_workers(suite):
    result = suite.run("--gpudet-margins", "-n2", "--gpudet-html=page.html").expect(
        1,
        "margins (error / tolerance) of 6 checks in 4 tests",
        "1 at risk",
        "lib.py:5 (from test_it.py:6), numpy.testing.assert_allclose",
        "Use rtol=1e-05, atol=",
        "2 tests had the same data at every seed",
    )
    assert [name for name, x in result.outcomes.items() if x == "failed"] == ["test_flaky"]
    [flaky], far = result.tests["test_flaky"]["margins"], result.tests["test_far"]["margins"]
    assert flaky["worst"] > 1
    assert 0 < flaky["advice"]["atol"] < 1e-4
    assert {(x["where"], x["check"], x["seeds"], x["advice"]) for x in far} == {
        ("test_it.py:10", "assert", 20, None),
        ("test_it.py:10", "math.isclose", 20, None),
        ("lib.py:7", "assert", 20, None),
    }
    assert suite.read("page.html").count('<svg class="margins"') == 5
    suite.shell(result.tests["test_flaky"]["reproduce"]).expect(1, "Not equal to tolerance")


def test_a_plain_sweep_tries_every_seed_and_has_margins_too(suite):
    result = suite.run("--gpudet-sweep=30", "-k", "far", "--assert=plain").expect(0)
    assert [each["seeds"] for each in result.test["margins"]] == [30] * 3
    assert "margins" not in result.output.partition("collected")[2]


def test_a_spent_budget_leaves_each_test_its_own_seed(suite):
    result = suite.run("--gpudet-margins", "--gpudet-total-budget=0", "-k", "far or fixed")
    result.expect(0, "from 2 seeds", "2 tests ran out of time")


def test_values_messages_and_warnings_stay_as_they_are(project):
    project.write("""
        import math, warnings, numpy as np, pytest
        class Loud(float):
            def __lt__(self, other):
                warnings.warn("compared", stacklevel=2)
                return True
        def test_passes():
            x = np.random.rand(3)
            assert Loud(1) < 2 and x[0] == pytest.approx(x[0]) and math.isclose(x[1], x[1])
            assert np.allclose(x, x) and (y := x.max()) <= 1 < 2
            assert [name for name in locals() if name.isidentifier()] == ["x", "y"]
            return np.random.rand()
        def test_fails():
            x = np.ones(2)
            assert 0.1 < x.max() < 0.5
    """)
    flags = "--gpudet-repeat=2", "--gpudet-values=all", "--gpudet-test-seed=3"
    usual, measured = (project.run(*flags, *x).expect(1) for x in ([], ["--gpudet-margins"]))

    def told(result):
        lines = re.findall(r"(?m)^E .*|.*Warning.*", re.sub(r"0x\w+", "", result.output))
        return lines, result.outcomes, result.tests["test_passes"]["values"]

    assert told(measured) == told(usual)
    assert "test_it.py:8: UserWarning" in usual.output
    assert measured.tests["test_fails"]["margins"][0]["worst"] == 2


@pytest.mark.parametrize(
    ("library", "compiler"),
    [
        ("numba", "numba.njit(small)"),
        ("torch", "torch.compile(small, backend='eager', fullgraph=True)"),
    ],
)
def test_a_helper_can_still_be_compiled(project, library, compiler):
    pytest.importorskip(library)
    project.write("def small(x):\n    assert len(x) < 10\n    return x + 1", "lib.py")
    project.write(f"""
        import {library}, {"torch" if library == "torch" else "numpy"} as xp
        from lib import small
        fast = {compiler}
        def test_it():
            assert fast(xp.ones(2)).sum() < 8
    """)
    assert project.run("--gpudet-sweep=2").expect(0).test["margins"][0]["worst"] == 0.5


def test_cupys_checks_have_margins(project):
    pytest.importorskip("cupy")
    project.devices = "cuda"
    project.write("""
        import cupy
        def test_it():
            a, b = cupy.asarray([1.5]), cupy.asarray([1.0])
            cupy.testing.assert_allclose(a, b, rtol=1)
            assert cupy.allclose(a, b, rtol=0, atol=2)
    """)
    found = project.run("--gpudet-sweep=1", under=gpu_command(1)).expect(0).test["margins"]
    assert [(x["check"], x["worst"]) for x in found] == [
        ("cupy.testing.assert_allclose", 0.5),
        ("cupy.allclose", 0.25),
    ]


def test_the_command_measures_a_programs_checks(project):
    project.write("import random\nx = random.uniform(1, 2)\nassert abs(x) < 1e4", "train.py")
    command = "gpudet --margins --seed=1 --repeat=2 --processes=0 --report=out.json train.py"
    project.shell(command).expect(
        0, "margins (error / tolerance) of 1 check in 1 test, from 20 seeds"
    )
    assert json.loads(project.read("out.json"))["tests"][0]["margins"][0]["where"] == "train.py:3"
