"""Messages that a first-time user has misread."""

import re

from pytest_gpudet._comparing.parting import Parting
from pytest_gpudet._patching.callers import Place
from pytest_gpudet._report.parting import place_lines

EQUIVALENT = """
    import numpy as np
    from pytest_gpudet import assert_equivalent
    def test_it():
        x = np.random.rand(50)
        assert_equivalent(lambda: x * 0.1 * 3, lambda: x * {factor})
        assert len(x) == 49
"""


def test_a_failed_comparison_is_described_once(project):
    project.write(EQUIVALENT.format(factor=0.4))
    result = project.run("--gpudet-diagnose", "-rN").expect(1, "always-fails, from test_it.py:5")
    assert result.output.count("| assert_equivalent(") == 1


def test_a_comparison_that_passed_is_not_blamed_for_a_later_failure(project):
    project.write(EQUIVALENT.format(factor=0.3))
    result = project.run("--gpudet-diagnose").expect(1, "Debug it as an ordinary failure")
    assert "tolerance is too tight" not in result.output


def test_an_interrupted_search_does_not_call_the_failure_ordinary(project):
    project.write("""
        import itertools
        counter = itertools.count()
        def test_it():
            if next(counter) == 8: raise KeyboardInterrupt
            assert False
    """)
    result = project.run("--gpudet-diagnose").expect(2, "always-fails", "Let the search finish")
    assert "ordinary" not in result.output
    assert "not flaky" not in result.output


def test_progress_says_what_a_run_is_for(project):
    conftest = """
        from pytest_gpudet._report import progress
        progress._QUIET = progress._PERIOD = progress._LOG_QUIET = progress._LOG_PERIOD = 0
    """
    project.write(conftest, "conftest.py")
    project.write("import os\ndef test_it(): return os.urandom(8)")
    project.run("--gpudet-repeat=2", "--gpudet-diagnose").expect(
        1, "test_it: extra run 1, to find the cause (", "extra run 1, to try the reproduce command"
    )


def test_a_test_without_values_is_called_unguarded(project):
    project.write("def test_text(): assert 'a'\ndef test_number(): return 1.5")
    project.run("--gpudet-trace=t").expect(0)
    project.run("--gpudet-against=t").expect(
        0, "Not guarded, with no values: test_it.py::test_text\n", "any change passes"
    )


def test_the_worst_margin_comes_with_the_flags_that_run_it(project):
    project.write("import random\ndef test_it(): assert random.random() < 0.9")
    result = project.run("--gpudet-margins").expect(1)
    [flags] = re.findall(r"To run the worst seed, pass (.*)", result.output)
    [margin] = result.test["margins"]
    assert project.run(*flags.split(), seed=None).expect(1).test["seed"] == margin["seed"]


def test_the_users_line_comes_before_a_librarys():
    def place(own, inner):
        return Place(own, (own, inner), "aten.add")

    here, there = place("new.py:3", "lib/a.py:70"), place("old.py:4", "lib/b.py:90")
    shows = place("new.py:5", "lib/c.py:20")
    assert place_lines(Parting("differs", here, there, shows=shows, is_confirmed=True)) == [
        "The runs diverge in aten.add, called from new.py:3",
        "  within a library at lib/a.py:70",
        "  Its effect first shows in an input of aten.add at new.py:5 (within a library at "
        "lib/c.py:20).",
        "  In the other run, that is at old.py:4 (within a library at lib/b.py:90).",
    ]


def test_rounding_that_fails_says_that_it_was_asked_to(project):
    project.write(EQUIVALENT.format(factor="0.3, exact=True"))
    project.run().expect(1, "you asked for an exact comparison", "differ only by rounding")
