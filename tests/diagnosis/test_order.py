"""Failures that earlier tests cause."""

import pytest

SUITE = """
    import os, random, numpy as np, pytest
    state = set()
    @pytest.mark.parametrize("n", range(20))
    def test_early(n):
        {early}
    @pytest.mark.deterministic(processes={processes})
    def test_victim():
        {victim}
"""


def diagnose(project, early, victim, *flags, processes=0):
    project.write(SUITE.format(early=early, victim=victim, processes=processes))
    result = project.run("--gpudet-diagnose", *flags).expect(1, "Verified")
    assert result.tests["test_victim"]["cause"] == "order-dependent", result
    again = project.shell(result.tests["test_victim"]["reproduce"]).expect(1)
    assert again.outcomes["test_victim"] == "failed"
    return result, list(again.tests)[:-1]


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_the_polluter_is_found_and_what_it_left_changed(project, workers):
    early = "n == 13 and np.seterr(divide='raise')"
    result, before = diagnose(project, early, "np.ones(1) / 0", *workers)
    assert result.tests["test_victim"]["culprit"] == "test_it.py::test_early[13]"
    assert before == ["test_early[13]"]
    assert "left changed: numpy.seterr(divide): warn -> raise" in result.output


def test_a_failure_that_takes_two_earlier_tests(project):
    _, before = diagnose(project, "state.add(n)", "assert not {3, 16} <= state")
    assert before == ["test_early[3]", "test_early[16]"]


def test_a_polluter_that_turns_on_nondeterminism(project):
    early = "n == 2 and os.environ.update(FAST='1')"
    victim = "return np.random.default_rng(None if 'FAST' in os.environ else 0).random()"
    assert diagnose(project, early, victim)[1] == ["test_early[2]"]


def test_a_polluter_that_only_a_fresh_process_shows(project):
    _, before = diagnose(project, "state.add(n)", "return 7 in state", processes=1)
    assert before == ["test_early[7]"]


def test_the_twin_that_cleans_up_is_not_accused(project):
    early = "np.seterr(**np.seterr(divide='raise'))"
    project.write(SUITE.format(early=early, victim="np.ones(1) / 0", processes=1))
    project.run("--gpudet-diagnose").expect(0)


def test_the_command_keeps_its_order_under_failed_first(project):
    project.write("[pytest]\naddopts = --ff", "pytest.ini")
    assert diagnose(project, "state.add(n)", "assert 7 not in state")[1] == ["test_early[7]"]


@pytest.mark.parametrize("module", ["test_a.py", "test_z.py"])
def test_a_module_that_pollutes_as_it_is_imported(project, module):
    project.write("import numpy as np; np.seterr(divide='raise')", module)
    project.write("def test_harmless(): pass", "test_other.py")
    result, _ = diagnose(project, "pass", "np.ones(1) / 0")
    assert result.tests["test_victim"]["culprit"] == module
    assert f"the import of {module}" in result.output


def test_what_fails_only_in_this_process_does_not_always_fail(project):
    project.write("""
        import os, pathlib
        def test_it():
            first = pathlib.Path("first")
            first.exists() or first.write_text(str(os.getpid()))
            assert first.read_text() != str(os.getpid())
    """)
    result = project.run("--gpudet-diagnose").expect(1, "passes alone", "Not verified")
    assert result.test["cause"] == "nondeterministic"
