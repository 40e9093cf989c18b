"""Beside other plugins. The `test` extra installs them all."""

import pytest

DIFFERS = """
    import itertools, pytest
    counter = itertools.count()
    {mark}
    @pytest.mark.deterministic
    def test_differs(): return min(next(counter), 1)
    {mark}
    @pytest.mark.deterministic
    def test_raises_once(runs=[]):
        runs.append(1); assert len(runs) != 2
    {mark}
    def test_theirs(runs=[]):
        runs.append(1); assert len(runs) > 1
"""
RETRIERS = {
    "rerunfailures": "@pytest.mark.flaky(reruns=3)",
    "flaky": "@pytest.mark.flaky(max_runs=4)",
    "pytest-retry": "@pytest.mark.flaky(retries=3)",
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("plugin", RETRIERS)
def test_no_retry_turns_our_failure_into_a_pass_and_theirs_still_work(project, plugin, first):
    project.plugins.insert(0 if first else 1, plugin)
    project.write(DIFFERS.format(mark=RETRIERS[plugin]))
    result = project.run().expect(1, "2 failed, 1 passed")
    assert [each["runs"] for each in result.tests.values()][:2] == [2, 2]
    assert result.outcomes["test_theirs"] == "passed"
    project.shell(result.tests["test_differs"]["reproduce"]).expect(1, "differs from run 1")


def test_our_seeds_replace_pytest_randomlys_and_its_shuffle_stays(project):
    project.plugins.append("randomly")
    project.write("""
        import random, pytest
        @pytest.fixture
        def first(): return random.random()
        @pytest.mark.parametrize("n", range(12))
        def test_it(n, first):
            expected = random.Random(77)
            assert [first, random.random()] == [expected.random(), expected.random()]
    """)
    names = list(
        project.run("-p", "no:cacheprovider", "--randomly-seed=1", "--gpudet-test-seed=77")
        .expect(0)
        .tests
    )
    assert names != [f"test_it[{n}]" for n in range(12)]


def test_pytest_repeat_gives_each_copy_its_seed_and_the_command_works(project):
    project.plugins.append("repeat")
    project.write("import pytest\n@pytest.mark.deterministic\ndef test_it(): assert False")
    a, b = project.run("--count=2").expect(1).tests.values()
    assert a["seed"] != b["seed"] == project.shell(b["reproduce"]).expect(1).test["seed"]


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_each_run_has_its_own_timeout(project, method):
    project.plugins.append("timeout")
    project.write(
        """
        import pytest
        def pytest_timeout_set_timer(): print("set", file=open("timers", "a"), flush=True)
    """,
        "conftest.py",
    )
    project.write("""
        import time, pytest
        @pytest.mark.deterministic(repeats=120)
        def test_it(): time.sleep(0.02)
    """)
    project.run("--timeout=2", f"--timeout-method={method}").expect(0)
    assert len(project.read("timers").split()) > 120


def test_a_rerun_that_hangs_times_out_too(project):
    project.plugins.append("timeout")
    project.write("import time\ndef test_it(): time.sleep(100)")
    test = project.run("--timeout=0.3", "--gpudet-rerun=2").expect(1, "Timeout").test
    assert test["cause"] == "always-fails"


def test_coverage_is_measured_through_repeats_and_fresh_processes(project):
    project.plugins.append("pytest_cov")
    project.write("def f():\n    return 1", "module.py")
    project.write("import module\ndef test_it(): return module.f()")
    flags = ["--gpudet-repeat=2", "--gpudet-processes=1", "--cov=module", "--cov-fail-under=100"]
    assert project.run(*flags).expect(0).test["runs"] == 3


def test_async_tests_repeat_and_return_values(project):
    project.plugins.append("asyncio")
    project.write("""
        import asyncio, itertools, random, unittest, pytest
        pytestmark = pytest.mark.deterministic
        counter = itertools.count()
        @pytest.fixture
        async def number(): return random.random()
        async def test_steady(number):
            await asyncio.sleep(0); return number
        class TestIt:
            async def test_differs(self): return next(counter)
        class TestUnit(unittest.IsolatedAsyncioTestCase):
            async def test_differs(self): return next(counter)
    """)
    result = project.run("--asyncio-mode=auto", "-o", "asyncio_default_fixture_loop_scope=function")
    assert [
        (each["runs"], bool(each["difference"])) for each in result.expect(1).tests.values()
    ] == [*((3, False), (2, True), (2, True))]


@pytest.mark.skipif(pytest.version_tuple >= (9,), reason="pytest-forked 1.7 fails on pytest 9.2")
def test_reruns_leave_a_forked_test_its_own_process(project):
    pytest.importorskip("pytest_forked")
    project.plugins.append("pytest_forked")
    project.write("""
        import os, pytest
        PARENT = os.getpid()
        @pytest.mark.forked
        def test_it(): assert os.getpid() != PARENT
    """)
    project.run("--gpudet-rerun=2").expect(0)


def test_hypothesis_draws_the_same_examples_in_each_run(project):
    project.plugins.append("hypothesispytest")
    project.write("""
        from hypothesis import given, settings, stateful, strategies as st
        from pytest_gpudet import deterministic, record
        @deterministic(processes=1)
        @settings(deadline=None, max_examples=20)
        @given(st.integers())
        def test_function(x): record("x", x)
        class TestIt:
            @deterministic
            @settings(deadline=None, max_examples=20)
            @given(st.lists(st.floats()))
            def test_method(self, x): record("x", x)
        class Machine(stateful.RuleBasedStateMachine):
            @stateful.rule(x=st.integers())
            def step(self, x): record("x", x)
        TestMachine = deterministic(Machine.TestCase)
        TestMachine.settings = settings(deadline=None, max_examples=20, stateful_step_count=5)
    """)
    assert all(len(each["values"]) >= 20 for each in project.run().expect(0).tests.values())
