"""The mark and its run loop."""

import subprocess
import textwrap
import xml.etree.ElementTree as xml

import pytest

HEAD = """
import itertools, random, unittest, warnings
import numpy as np, pytest
from pytest_gpudet import deterministic, record
counter = itertools.count()
def log(*words):
    with open("log", "a") as file:
        print(*words, file=file)
"""


def write(project, text):
    project.write(HEAD + textwrap.dedent(text))


def test_every_spelling_of_the_mark_repeats(project):
    write(
        project,
        """
        pytestmark = deterministic(repeats=7)
        @deterministic
        def test_bare(): pass
        @deterministic(repeats=2, devices=2)
        def test_devices(): pass
        @deterministic(repeats=2, devices=2, across_devices=False)
        def test_together(): pass
        @pytest.mark.deterministic(repeats=4)
        class TestClass:
            def test_method(self): pass
        def test_module(): pass
        @deterministic(repeats=5)
        @pytest.mark.parametrize("x", [1, pytest.param(2, marks=deterministic(repeats=6))])
        def test_case(x): pass
    """,
    )
    result = project.run("--strict-markers", "-W", "error").expect(0, "7 passed")
    assert [each["runs"] for each in result.tests.values()] == [3, 4, 2, 4, 7, 5, 6]
    assert "7 tests had no values, so only pass or fail was compared" in result.output
    assert "7 tests ran on CPU devices, not a GPU" in result.output


def test_a_run_is_setup_call_and_teardown_and_wide_fixtures_are_built_once(project):
    write(
        project,
        """
        @pytest.fixture(scope="module")
        def wide():
            log("wide"); record("only in the first run", 1); yield; log("/wide")
        @pytest.fixture
        def narrow(wide):
            log("up"); yield; log("down")
        class TestIt:
            @deterministic(repeats=2)
            def test_it(self, narrow):
                log(hasattr(self, "seen")); self.seen = True
    """,
    )
    project.run().expect(0)
    assert project.read("log").split() == ["wide", *["up", "False", "down"] * 2, "/wide"]


def test_each_device_takes_its_turn(project):
    write(
        project,
        """
        @deterministic(repeats=2, devices=2)
        def test_it(gpudet):
            with gpudet.devices[1]:
                other = gpudet.device
            log(gpudet.device, gpudet.devices[0], other)
            assert gpudet.xp is np
            assert gpudet.rng.random() == np.random.default_rng(gpudet.seed).random()
    """,
    )
    assert project.run().expect(0).test["devices"] == ["cpu:0", "cpu:1"]
    assert project.read("log").splitlines() == ["cpu:0 cpu:0 cpu:1"] * 2 + ["cpu:1 cpu:1 cpu:0"] * 2


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_a_difference_stops_the_runs_and_is_one_failure(project, workers):
    write(
        project,
        """
        @deterministic(repeats=9)
        def test_it(gpudet, record_property):
            y = np.ones((2, 4), "float32")
            record_property("run", run := next(counter))
            if run == 2:
                y[0, 3] += 2**-22; y[1, 0] += 2**-23
            print("output of run", run + 1)
            gpudet.record("y", y)
        def test_next(): pass
    """,
    )
    result = project.run("--junitxml=junit.xml", *workers).expect(
        1,
        "1 failed, 1 passed",
        "Run 3 of 9 differs from run 1 at the same seed (cpu:0).",
        "y  float32[2, 4]  2 of 8 elements differ, by at most 2 ULP",
        "first at [0, 3]: 1.0 vs 1.0000002",
        "output of run 3",
    )
    assert "output of run 2" not in result.output
    test = result.tests["test_it"]
    assert (test["runs"], test["cause"]) == (3, "nondeterministic")
    assert test["difference"] == {
        "name": "y",
        "occurrence": 1,
        "run": 3,
        "device": "cpu:0",
        "count": 2,
        "first_index": [0, 3],
        "max_ulps": 2,
        "max_abs": 2**-22,
        "max_rel": pytest.approx(2**-22),
    }
    [case] = xml.parse(project.path / "junit.xml").findall(".//testcase[@name='test_it']")
    assert [(each.get("name"), each.get("value")) for each in case.iter("property")] == [
        ("run", "2"),
        ("gpudet_seed", str(test["seed"])),
        ("gpudet_reproduce", test["reproduce"]),
    ]


def test_values_come_from_record_return_teardown_and_assertions(project):
    write(
        project,
        """
        from numpy.testing import assert_allclose, assert_array_max_ulp, assert_equal
        pytestmark = deterministic
        def test_return(): return {"a": [next(counter)]}
        def test_loop():
            for step in range(3): record("loss", next(counter) if step == 2 else 0.5)
        @pytest.fixture
        def late():
            yield; record("late", next(counter))
        def test_teardown(late): pass
        def test_allclose(): assert_allclose(actual=[next(counter) * 1e-9], desired=0, atol=1)
        def test_scalar(): assert_equal(n := next(counter), n)
        def test_ulp(): assert_array_max_ulp(n := float(next(counter)), n)
        def test_record_wins():
            assert_equal(n := next(counter), n); record("x", 1)
        def test_not_a_value(): assert_equal(len, len)
        class TestUnit(unittest.TestCase):
            def test_it(self): return next(counter)
    """,
    )
    result = project.run("-W", "error").expect(1, "loss #3", "arguments could not be compared: 1")
    names = {name: (each["difference"] or {}).get("name") for name, each in result.tests.items()}
    assert names == {
        "test_return": "return['a']",
        "test_loop": "loss",
        "test_teardown": "late",
        "test_allclose": "assert_allclose",
        "test_scalar": "assert_equal",
        "test_ulp": "assert_array_max_ulp",
        "TestUnit::test_it": "return",
        "test_record_wins": None,
        "test_not_a_value": None,
    }


def test_a_value_is_copied_when_it_is_recorded(project):
    write(
        project,
        """
        shared = np.zeros(3)
        @deterministic
        def test_it():
            shared[:] = 1; record("x", shared); shared[:] = next(counter)
        @deterministic
        def test_bad(): record("x", {"a": [1, object()]})
    """,
    )
    result = project.run().expect(1, "TypeError: cannot compare x['a'][1], which is of type object")
    assert result.outcomes == {"test_it": "passed", "test_bad": "failed"}


def test_runs_do_not_inherit_parameters_filters_or_folders(project):
    write(
        project,
        """
        ITEMS = [1]
        @deterministic(repeats=20)
        @pytest.mark.parametrize("case", [{"x": np.zeros(2), "items": ITEMS, "seen": set()}])
        def test_it(case, tmp_path):
            assert case["items"] is ITEMS and not case["seen"] and not list(tmp_path.iterdir())
            case["x"] += 1; case["items"].append(2); case["seen"].add(3); (tmp_path / "f").touch()
            warnings.warn("once")
            warnings.simplefilter("error")
            log(tmp_path.name)
            return case["x"], case["items"]
    """,
    )
    project.run("--basetemp=../temp").expect(0, "1 passed, 1 warning")
    assert len(set(project.read("log").split())) == 20
    assert len(list((project.path.parent / "temp").glob("test_it*[0-9]"))) == 2


def test_errors_in_later_runs_and_wide_teardowns_are_reported(project):
    write(
        project,
        """
        @pytest.fixture
        def flaky_teardown(runs=[]):
            yield; runs.append(1); assert len(runs) != 2, "teardown of run 2"
        @deterministic
        def test_teardown(flaky_teardown): pass
        @pytest.fixture(scope="class")
        def wide():
            yield; print("wide output"); raise OSError("wide teardown")
        class TestIt:
            @deterministic
            def test_differs(self, wide): return next(counter)
        def test_last(): pass
    """,
    )
    result = project.run().expect(1, "teardown of run 2", "OSError: wide teardown", "wide output")
    assert list(result.outcomes.values()) == ["error", "failed", "passed"]
    assert result.tests["test_teardown"]["runs"] == 2


def test_skip_and_xfail_are_judged_over_all_runs(project):
    write(
        project,
        """
        pytestmark = deterministic
        @pytest.mark.skip
        def test_skip(): pass
        def test_skips_itself(): pytest.skip()
        @pytest.mark.xfail(strict=True)
        def test_differs(): return next(counter)
        @pytest.mark.xfail(strict=True)
        def test_raises_late(runs=[]):
            runs.append(1); assert len(runs) < 3
        @pytest.mark.xfail(raises=OSError)
        def test_differs_unexcused(): return next(counter)
        @pytest.mark.xfail
        def test_steady(): return 1
        @pytest.mark.xfail(strict=True)
        def test_steady_strict(): return 1
        class TestUnit(unittest.TestCase):
            @unittest.expectedFailure
            def test_it(self): assert False
    """,
    )
    result = project.run("--gpudet-rerun=4").expect(1)
    assert list(result.outcomes.values()) == [
        *("skipped", "skipped", "xfailed", "xfailed", "failed", "xpassed", "failed", "xfailed")
    ]
    assert [name for name, each in result.tests.items() if each["same_seed"]] == [
        "test_differs_unexcused"
    ]


def test_a_bad_mark_is_an_error_of_its_test_alone(project):
    bad = ["repeats=0", "repeats=True", "repeats='3'", "devices=-1", "seed=2**32", "processes=1.5"]
    bad += ["across_devices=1", "repeat=3", "5"]
    tests = (f"@deterministic({each})\ndef test_{n}(): pass\n" for n, each in enumerate(bad))
    write(project, "".join(tests) + "def test_good(): pass")
    result = project.run().expect(
        1,
        "1 passed, 9 errors",
        "repeats takes a whole number from 1 to 100000, got 0",
        "no argument 'repeat'",
        "keyword arguments only",
    )
    assert ".py:" not in result.output.replace(".py::", "")


def test_too_few_devices_skip(project):
    write(project, "@deterministic(devices=3)\ndef test_it(): pass")
    project.run("--gpudet-devices=cpu:2", "-rs").expect(0, "needs 3 CPU devices, found 2")


def test_pytests_own_flags_see_one_test(project):
    write(
        project,
        """
        def test_first(): pass
        @deterministic
        def test_differs(): return next(counter)
        def test_last(): pass
    """,
    )
    assert list(project.run("-x").expect(1).tests) == ["test_first", "test_differs"]
    assert list(project.run("--lf").expect(1).tests) == ["test_differs"]
    project.run("--setup-only").expect(0)
    project.run("-p", "no:cacheprovider", "-s").expect(1, "1 failed, 2 passed")


def test_pdb_is_entered_for_the_first_failure_only(project):
    write(project, "@deterministic\ndef test_it():\n    answer = 41 + 1\n    assert not answer")
    process = project.start("--pdb", "--gpudet-rerun=10", stdin=subprocess.PIPE)
    output, _ = process.communicate("p answer * 2\nc\n", timeout=120)
    assert (output.count("entering PDB"), process.returncode) == (1, 1), output
    assert "84" in output


def test_doctests_repeat_with_fresh_globals(project):
    project.write(
        '''
        import itertools
        counter = itertools.count()
        def steady():
            """
            >>> "x" in globals(), callable(steady)
            (False, True)
            >>> x = 1
            """
        def drifting():
            """
            >>> next(counter)
            0
            """
    ''',
        "module.py",
    )
    result = project.run("--doctest-modules", "--gpudet-repeat=3").expect(1, "Reproduce: ")
    assert result.outcomes == {"module.drifting": "failed", "module.steady": "passed"}
    assert project.shell(result.tests["module.drifting"]["reproduce"]).test["runs"] == 2


@pytest.mark.skipif(pytest.version_tuple[0] < 9, reason="subtests came with pytest 9")
def test_subtests_are_reported_once_and_a_late_failure_counts(project):
    write(
        project,
        """
        pytestmark = deterministic(repeats=4)
        def test_steady(subtests):
            with subtests.test("a"): pass
        def test_late(subtests, runs=[]):
            runs.append(1)
            with subtests.test("b"): assert len(runs) < 3
        class TestUnit(unittest.TestCase):
            def test_late(self, runs=[]):
                runs.append(1)
                with self.subTest("c"): assert len(runs) < 2
    """,
    )
    result = project.run("-v", "--gpudet-rerun=6").expect(1, "contains 1 failed subtest\n")
    assert [(each["outcome"], each["runs"]) for each in result.tests.values()] == [
        *(("passed", 4), ("failed", 3), ("failed", 2))
    ]
    assert result.output.count("SUBPASSED[a]") == 1


def test_either_operand_of_an_assertion_may_be_the_one_that_varies(project):
    project.write("""
        import itertools, numpy as np, pytest
        from numpy.testing import assert_allclose, assert_array_less
        pytestmark, counter = pytest.mark.deterministic, itertools.count()
        def noisy(*shape): return 1 + np.full(shape, next(counter) * 1e-12)
        def test_array(): assert_allclose(np.ones(4), noisy(4))
        def test_keyword(): assert_allclose(desired=noisy(4), actual=1)
        def test_bound(): assert_array_less(0, noisy(4))
        def test_number(): assert_allclose(1, float(noisy()))
        def test_nested(): assert_allclose(np.ones((1, 4)), [noisy(4)])
    """)
    result = project.run().expect(1, "5 failed", "assert_allclose(desired)  float64[4]")
    assert all(each["difference"] for each in result.tests.values())


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_text_that_is_not_valid_unicode_harms_nothing(project, workers):
    project.write("""
        import itertools, os, pytest
        from pytest_gpudet import record
        pytestmark, counter = pytest.mark.deterministic, itertools.count()
        NAME = os.fsdecode(b"caf\\xe9.npy")
        def test_steady(): record(NAME, {NAME: NAME})
        def test_differs(): record(NAME, next(counter))
    """)
    result = project.run(*workers, "--junitxml=j.xml").expect(1, "1 failed, 1 passed", r"caf\udce9")
    assert result.tests["test_differs"]["difference"]["name"] == "caf\udce9.npy"
