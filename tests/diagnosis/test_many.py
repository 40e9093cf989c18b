"""Many failures with few causes: each is confirmed cheaply, and the summary groups them."""

import re

import pytest

LIBRARY = """
    import os, random, time, numpy as np
    kept = random.Random(1)
    def entropy(): return np.random.default_rng().random(3)
    def other_entropy(): return np.random.default_rng().random(3)
    def clock(): return np.random.default_rng(time.time_ns()).random(3)
    def memory(): return np.empty(500, "int64")
    def state(): return np.array([kept.random()])
    def unused(): np.random.default_rng(); np.empty(500); time.time()
"""
FAULTS = {
    "entropy": ("unseeded-entropy", "lib.py:3"),
    "other_entropy": ("unseeded-entropy", "lib.py:4"),
    "clock": ("clock", "lib.py:5"),
    "memory": ("uninitialized-memory", "lib.py:6"),
    "state": ("hidden-state", "lib.py:7"),
}
SUITE = f"""
    import os, lib, pytest
    @pytest.mark.parametrize("fault", {list(FAULTS)})
    @pytest.mark.parametrize("number", range(6))
    def test_it(fault, number):
        with open(f"{{fault}}-{{number}}.runs", "a") as file: file.write(".")
        lib.unused(), lib.entropy()  # neither reaches the result
        return getattr(lib, fault)()
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_each_culprit_is_diagnosed_once_and_none_is_taken_for_another(project, workers):
    project.write(LIBRARY, "lib.py")
    project.write(SUITE)
    result = project.run("--gpudet-audit", *["-n2"] * (workers > 1)).expect(1)
    for fault, expected in FAULTS.items():
        tests = [result.tests[f"test_it[{number}-{fault}]"] for number in range(6)]
        assert {(each["cause"], each["culprit"]) for each in tests} == {expected}, result
        cheap = [n for n, each in enumerate(tests) if "A few runs confirm" in each["evidence"][0]]
        assert len(cheap) >= 6 - workers, result
        assert all(2 < len(project.read(f"{fault}-{n}.runs")) < 25 for n in cheap)
    summary = result.output.partition("gpudet: 30 failures in 5 groups")[2].partition("=====")[0]
    assert len(re.findall(r"  6 tests: .*lib\.py:\d\n", summary)) == 5
    assert summary.count("Reproduce: ") == 5
    assert "FAILED test_it.py::test_it[5-clock] - clock, from lib.py:5: Run 2" in result.output
    assert [each.name for each in project.path.glob(".pytest_cache/d/gpudet/*")] == []
    project.shell(result.tests["test_it[5-memory]"]["reproduce"]).expect(1)


def test_lines_that_lead_to_one_line_of_a_library_are_one_group(project):
    project.write("import os\ndef solve(): return os.urandom(8)", "site-packages/solver.py")
    project.write("""
        import os, solver
        def test_a(): return solver.solve()
        def test_b(): return solver.solve()
        def test_own(): return os.urandom(8)
    """)
    result = project.run("--gpudet-audit", env={"PYTHONPATH": "site-packages"}).expect(
        1,
        "2 tests: unseeded-entropy, in solver.solve at solver.py:2\n"
        "    Called from test_it.py:2, test_it.py:3\n",
    )
    assert result.output.index("2 tests: ") < result.output.index("1 test: ")


def test_failures_that_take_fresh_processes_are_confirmed_too(project):
    project.write("""
        import pytest
        settings = {}
        def broken(): raise ValueError("no")
        def ordered(): return [len(each) for each in {"x" * n for n in range(20)}]
        def test_pollutes(): settings["x"] = 1
        @pytest.mark.parametrize("number", range(2))
        class TestAll:
            def test_polluted(self, number): assert not settings
            def test_broken(self, number): broken()
            @pytest.mark.deterministic(repeats=1, processes=1)
            def test_ordered(self, number): return ordered()
    """)
    tests = project.run("--gpudet-diagnose").expect(1).tests
    causes = {"polluted": "order-dependent", "broken": "always-fails", "ordered": "hash-order"}
    for name, cause in causes.items():
        first, second = (tests[f"TestAll::test_{name}[{number}]"] for number in range(2))
        assert (first["cause"], first["culprit"]) == (cause, second["culprit"])
        assert second["cause"] == cause
        assert "A few runs confirm" in second["evidence"][0]


def test_the_total_budget_ends_every_later_search(project):
    project.write("""
        import time, pytest
        @pytest.mark.parametrize("number", range(3))
        def test_it(number):
            time.sleep(0.01)
            assert False
    """)
    result = project.run("--gpudet-rerun=1000", "--gpudet-total-budget=0.3").expect(1)
    assert all("--gpudet-total-budget=0.3" in each["halted"] for each in result.tests.values())
    assert [each["same_seed"] for each in result.tests.values()][1:] == [None, None]


def test_a_long_search_shows_in_a_log(project):
    project.write(
        """
        from pytest_gpudet._report import progress
        progress._QUIET = progress._PERIOD = progress._LOG_QUIET = 0
    """,
        "conftest.py",
    )
    project.write("def test_it(): assert False")
    result = project.run("--gpudet-rerun=20")
    output = result.expect(1, "\ngpudet: test_it: rerun 1 of 20 (", " s so far)\n").output
    assert output.count("gpudet: test_it: ") == 1
    assert "\x1b" not in output


def test_a_failure_with_a_further_source_is_not_taken_for_an_earlier_one(project):
    project.write(LIBRARY, "lib.py")
    project.write("""
        import lib
        def test_state(): return lib.state()
        def test_same(): return lib.state() + 1
        def test_more(): return lib.state() + lib.entropy()
    """)
    project.write(  # a full diagnosis of two faults takes long, and shows nothing more here
        """
        from pytest_gpudet._diagnosis import procedure
        from pytest_gpudet._diagnosis.experiments import state
        procedure.EXPERIMENTS = [state.long_sequence]
    """,
        "conftest.py",
    )
    tests = project.run("--gpudet-repeat=4", "--gpudet-diagnose").expect(1).tests
    assert tests["test_state"]["cause"] == tests["test_same"]["cause"] == "hidden-state"
    assert "A few runs confirm" in tests["test_same"]["evidence"][0]
    assert tests["test_more"]["cause"] != "hidden-state"
