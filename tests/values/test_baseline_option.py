"""Baselines, from the command line."""

import json

import pytest

from tests.project import wait_for

SUITE = """
    import os, numpy as np
    def test_a():
        np.testing.assert_array_less(np.random.rand(3) + float(os.environ.get("OFF", 0)), 9)
    def test_b(): return np.random.rand(2)
    def test_empty(): pass
"""
CHECK = ["--gpudet-baseline=base.json"]
UPDATE = [*CHECK, "--gpudet-baseline-update"]


@pytest.fixture
def project(project):
    project.write(SUITE)
    return project


def test_a_baseline_holds_at_its_own_seed_and_names_what_changed(project):
    project.run(*UPDATE, "-n2").expect(0, "baseline updated: 0 same, 0 changed, 2 new, 1 without")
    assert project.run(*CHECK, seed=None).expect(0, "2 same").report["seed"] == 1207
    changed = {"OFF": "1", "MKL_CBWR": "AVX2"}
    result = project.run(*CHECK, env=changed).expect(
        1, "MKL_CBWR: unset -> AVX2", "was float64[3] "
    )
    assert list(result.outcomes.values()) == ["failed", "passed", "passed"]
    project.shell(result.tests["test_a"]["reproduce"], env=changed).expect(
        1, "differ from the base"
    )


def test_updating_a_selection_keeps_the_rest_and_new_tests_are_only_reported(project):
    project.run(*UPDATE, "-k", "test_a").expect(0)
    project.run(*CHECK).expect(0, "1 new", "new: test_it.py::test_b")
    project.run(*UPDATE).expect(0)
    before = json.loads(project.read("base.json"))["tests"]
    project.run(*UPDATE, "-k", "test_a", env={"OFF": "1"}).expect(0, "1 changed")
    after = json.loads(project.read("base.json"))["tests"]
    assert [before[name] == after[name] for name in before] == [False, True]


def test_a_failed_test_is_not_stored(project):
    project.run(*UPDATE, env={"OFF": "10"}).expect(1)
    assert list(json.loads(project.read("base.json"))["tests"]) == ["test_it.py::test_b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("<<<<<<< ours", "is damaged"), ('{"format": 2}', "upgrade pytest-gpudet")],
)
def test_a_damaged_or_newer_file_is_never_overwritten(project, text, message):
    project.write(text, "base.json")
    project.run(*UPDATE).expect(4, message)
    assert project.read("base.json") == text


def test_a_missing_file_or_another_seed_is_a_usage_error(project):
    project.run(*CHECK).expect(4, "does not exist")
    project.run("--gpudet-baseline-update").expect(4, "needs --gpudet-baseline")
    project.run(*UPDATE).expect(0)
    project.run(*UPDATE, seed=5).expect(4, "is not the seed of")


@pytest.mark.parametrize("flag", ["--setup-only", "--setup-plan"])
def test_a_test_that_is_never_called_keeps_its_entry(project, flag):
    project.run(*UPDATE).expect(0)
    stored = project.read("base.json")
    project.run(*CHECK, flag).expect(0)
    project.run(*UPDATE, flag).expect(0)
    assert project.read("base.json") == stored


def test_a_test_that_is_left_unseeded_is_not_stored(project):
    project.write(
        "import pytest\n@pytest.mark.deterministic\ndef test_it(): return 1", "test_marked.py"
    )
    project.run(*UPDATE, "--gpudet-isolate=marked").expect(0, "1 new")
    project.run(*CHECK, "--gpudet-isolate=marked").expect(0, "1 same, 0 changed, 0 new")


def test_two_updates_at_once_keep_both_entries(project):
    project.write(
        """
        import pathlib, time
        from pytest_gpudet._values.baselines.baseline import Baseline
        write = Baseline.write
        def write_slowly(self, path):
            pathlib.Path("writing").touch(); time.sleep(2); write(self, path)
        def pytest_configure(config):
            if config.option.keyword == "test_a": Baseline.write = write_slowly
    """,
        "conftest.py",
    )
    with project.start(*UPDATE, "-k", "test_a") as first:
        wait_for(project.path / "writing")
        project.run(*UPDATE, "-k", "test_b").expect(0)
        first.communicate()
    assert len(json.loads(project.read("base.json"))["tests"]) == 2


def test_a_second_operand_is_compared_unless_the_entry_was_stored_without_it(project):
    project.write("""
        import os, numpy as np
        def test_it(): np.testing.assert_array_less(np.zeros(2), np.full(2, len(os.environ["X"])))
    """)
    project.run(*UPDATE, env={"X": "a"}).expect(0)
    project.run(*CHECK, env={"X": "ab"}).expect(1, "assert_array_less(y)  was")
    stored = json.loads(project.read("base.json"))
    stored["tests"] = {
        name: {key: entry[key] for key in ("seed", "values")}
        for name, entry in stored["tests"].items()
    }
    project.write(json.dumps(stored), "base.json")
    project.run(*CHECK, env={"X": "ab"}).expect(0, "1 same")


def test_a_mismatch_says_about_how_far_a_value_moved(project):
    project.write("""
        import os, numpy as np
        def test_it(gpudet):
            x, step = np.linspace(-3, 3, 10_000), float(os.environ["STEP"])
            gpudet.record("all", x + step * np.cos(np.arange(10_000.0)) * 2**0.5)
            gpudet.record("one", 1 + step)
            gpudet.record("nan", np.where(x * step > 0, np.nan, x))
    """)
    project.run("--gpudet-baseline=b.json", "--gpudet-baseline-update", env={"STEP": "0"}).expect(0)
    result = project.run("--gpudet-baseline=b.json", env={"STEP": "1e-6"})
    result.expect(
        1, "about 1e-06 RMS, and its own RMS is 1", "had 0 NaNs and infinities, and now has 5,000"
    )
    moved = float(result.output.partition("it changed by about ")[2].partition(" ")[0])
    assert 0.3e-6 < moved < 3e-6


def test_a_stored_value_that_is_gone_is_a_change(project):
    everything = "--gpudet-values=all"
    project.write("import numpy as np\ndef test_it(): w = np.ones(4)")
    project.run(*UPDATE, everything).expect(0)
    output = project.run(*CHECK).expect(1, "stored with --gpudet-values=all, so pass").output
    assert "If the new values are right" not in output
    project.write("import numpy as np\ndef test_it(): w, more = np.ones(4), [1, 2]")
    project.run(*CHECK, everything).expect(0, "1 same")
    project.write("import numpy as np\ndef test_it(): weights = np.ones(4) / 2")
    project.run(*CHECK, everything).expect(1, "w  was float64[4]", "is absent")


RENAMED = """
    import numpy as np
    def test_it():
        {0}, {1} = np.arange(3.0){2}, np.ones(3){3}
        {4} = [np.zeros(2), np.ones(2)]{5}
        assert np.abs({0} - {1}).max() < 9
"""


@pytest.mark.parametrize(
    ("names", "status", "status_without_order"),
    [
        (("out", "b", "", "", "pair", ""), 0, 0),
        (("y", "x", "", "", "pair", ""), 0, 1),
        (("a", "b", "", "", "both", ""), 0, 1),
        (("out", "b", " + 1e-9", "", "pair", ""), 1, 1),
        (("b", "a", "", "", "pair", ""), 1, 1),
        (("b", "c", "", "", "pair", ""), 1, 1),
        (("x", "y", " * 0 + 1", ".cumsum() - 1", "pair", ""), 1, 1),
        (("a", "b", "", "", "both", "[::-1]"), 1, 1),
    ],
    ids=["one", "two", "list", "changed", "swap", "shift", "swap of new names", "swap in a list"],
)
def test_a_rename_is_no_change(project, names, status, status_without_order):
    everything = "--gpudet-values=all"
    project.write(RENAMED.format("a", "b", "", "", "pair", ""))
    project.run(*UPDATE, everything).expect(0)
    project.write(RENAMED.format(*names))
    project.run(*CHECK, everything).expect(status, "1 changed" if status else "1 same")
    stored = json.loads(project.read("base.json"))
    del stored["tests"]["test_it.py::test_it"]["order"]  # as an older release stored it
    project.write(json.dumps(stored), "base.json")
    project.run(*CHECK, everything).expect(status_without_order)


def test_one_new_name_does_not_excuse_two_stored_values(project):
    project.write("import numpy as np\ndef test_it(): out, ref = np.ones(4), np.ones(4)")
    project.run(*UPDATE, "--gpudet-values=all").expect(0)
    project.write("import numpy as np\ndef test_it(): got, want = np.ones(4) / 2, np.ones(4)")
    project.run(*CHECK, "--gpudet-values=all").expect(1, "is absent", "want has those bits now")


def test_an_update_without_all_values_keeps_those_that_are_stored(project):
    project.write("""
        import os, numpy as np
        def test_bare():
            held = np.random.rand(3) + float(os.environ.get("OFF", 0))
            assert held.all()
        def test_mixed():
            held = np.random.rand(3) + float(os.environ.get("OFF", 0))
            assert held.all()
            return np.ones(2)
    """)
    project.run(*UPDATE, "--gpudet-values=all").expect(0, "2 new")
    before = project.read("base.json")
    project.run(*UPDATE).expect(0, "1 same, 0 changed")
    assert project.read("base.json") == before
    project.run(*UPDATE, env=(upgraded := {"MKL_CBWR": "AVX2"})).expect(0)
    result = project.run(*CHECK, "--gpudet-values=all", env=upgraded | {"OFF": "1"})
    assert "has not changed" not in result.expect(1, "2 failed").output


def test_a_new_check_is_no_change_and_hides_none(project):
    project.run(*UPDATE).expect(0)
    checks = "np.testing.assert_array_less([1], [2]); np.testing.assert_equal(1, 1)"
    project.write(SUITE.replace("def test_a():", f"def test_a():\n        {checks}"))
    project.run(*CHECK).expect(0, "2 same")
    project.run(*CHECK, env={"OFF": "1"}).expect(1, "1 changed")


def test_an_entry_that_an_update_leaves_keeps_its_own_environment(project):
    upgraded = {"MKL_CBWR": "AVX2"}
    project.run(*UPDATE).expect(0)
    project.run(*UPDATE, "-k", "test_b", env=upgraded).expect(0)
    project.run(*CHECK, env=upgraded | {"OFF": "1"}).expect(1, "MKL_CBWR: unset -> AVX2")
    project.run(*UPDATE, env=upgraded).expect(0)
    assert "earlier" not in project.read("base.json")
    project.run(*CHECK, env=upgraded | {"OFF": "1"}).expect(1, "the environment has not changed")


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["-o", "gpudet_isolate=marked"], "test_it.py::test_a and 1 more, which ran unseeded"),
        (["--rootdir=..", "-n2"], "the rootdir has none of its files, such as test_it.py"),
    ],
)
def test_a_run_that_compares_none_of_the_stored_tests_does_not_pass(project, flags, why):
    project.run(*UPDATE).expect(0)
    project.run(*CHECK, *flags).expect(1, "no test was compared with", why)
    project.write("def test_new(): return 1.5", "test_other.py")
    project.run(*CHECK, "-k", "test_new or test_empty").expect(0, "1 new")


def test_a_loop_that_makes_its_check_more_often_is_a_change(project):
    project.write("""
        import os, numpy as np
        def test_it():
            for step in range(int(os.environ.get("STEPS", 2))):
                np.testing.assert_array_less([step], [9])
    """)
    project.run(*UPDATE).expect(0)
    project.run(*CHECK, env={"STEPS": "3"}).expect(1, "assert_array_less #3  was absent")
