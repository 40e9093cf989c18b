"""Every kind of command that we print is run, and brings back the same failure."""

import os
import subprocess
import sys

import pytest

from pytest_gpudet._seeding.seeds import derive
from tests.project import BASE_SEED

FAILS = """
    import random
    def test_it(): raise ValueError(f"drew <{random.random()}>")
"""


def check(project, result, cwd="."):
    result.expect(1)
    for test in result.report["tests"]:
        assert f"Reproduce: {test['reproduce']}\n" in result.output
        again = project.shell(test["reproduce"], cwd=cwd).expect(1)
        assert (again.test["outcome"], again.test["seed"]) == ("failed", test["seed"])
        assert again.output.partition("ValueError: drew <")[2][:15] in result.output


def test_awkward_node_ids(project):
    project.write(
        """
        import random, pytest
        @pytest.mark.parametrize("x", ["a b", "it's \\"q\\"", "$(touch hit)`id`", "é::[x]\\n"])
        def test_é(x): raise ValueError(f"drew <{random.random()}>")
    """,
        "-a folder/test_it.py",
    )
    check(project, project.run())
    assert not (project.path / "hit").exists()


@pytest.mark.parametrize("where", ["../site", ".venv/site-packages"])
@pytest.mark.parametrize("selection", ["pkg", "pkg.sub.test_it::test_it"])
def test_after_pyargs(project, where, selection):
    for name in ("pkg/__init__.py", "pkg/sub/__init__.py"):
        project.write("", f"{where}/{name}")
    project.write(FAILS, f"{where}/pkg/sub/test_it.py")
    project.env["PYTHONPATH"] = str((project.path / where).resolve())
    result = project.run("--pyargs", selection)
    assert result.test["reproduce"].startswith("pytest pkg.sub.test_it::test_it --pyargs")
    assert result.test["seed"] == derive(BASE_SEED, "pkg.sub.test_it::test_it")
    check(project, result)


def test_from_a_folder_below_the_rootdir(project):
    project.write("[pytest]", "pytest.ini")
    project.write(FAILS, "tests/test_it.py")
    project.write("", "src/a.py")
    check(project, project.run("../tests", cwd="src"), cwd="src")


def test_where_the_test_alone_would_get_another_rootdir(project):
    project.write("[pytest]", "sub/pytest.ini")
    project.write(FAILS, "sub/test_it.py")
    check(project, project.run())


def test_flags_that_shape_the_run_are_kept_and_the_rest_are_not(project):
    project.write(
        "def pytest_addoption(parser): parser.addoption('--size', choices=['a b'])", "conftest.py"
    )
    project.write("def check_it(request): assert request.config.option.size != 'a b'")
    flags = ["-lv", "--size", "a b", "-k", "it", "-o", "python_functions=check", "--junitxml", "j"]
    result = project.run(*flags, "-n2", "--gpudet-rerun=2", "test_it.py")
    assert result.test["reproduce"] == (
        "pytest test_it.py::check_it -p xdist --size 'a b' -o python_functions=check "
        "--gpudet-seed=1207"
    )
    check(project, result)


@pytest.mark.parametrize("flags", ["-xW error", "-qWerror", "@more", "--log-level=DEBUG", "--gpu"])
def test_flags_are_found_however_they_were_given(project, flags):
    if flags == "@more" and pytest.version_tuple < (8, 2):
        pytest.skip("argument files came with pytest 8.2")
    project.write("--gpu\n", "more")
    project.write(
        """
        def pytest_addoption(parser):
            parser.getgroup("general").addoption("--gpu", action="store_true")
    """,
        "conftest.py",
    )
    project.write("""
        import logging, warnings
        def test_it(caplog, request):
            logging.debug("a"); warnings.warn("b")
            assert not caplog.records and not request.config.option.gpu
    """)
    why = "UserWarning: b" if "W" in flags else "LogRecord" if "log" in flags else "not True"
    project.shell(project.run(*flags.split()).expect(1, why).test["reproduce"]).expect(1, why)


def test_after_python_m_pytest_which_adds_the_current_folder(project):
    project.write("", "local.py")
    project.write("import local\ndef test_it(): assert False", "tests/test_it.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=project.path,
        env=project.environment(),
        capture_output=True,
        text=True,
    )
    command = done.stdout.partition("Reproduce: ")[2].splitlines()[0]
    assert command.startswith("PYTHONPATH=.")
    assert project.shell(command).test["outcome"] == "failed"


@pytest.mark.parametrize("flag", ["--tb=no", "--tb=line", "--tb=native", "-q"])
def test_the_command_shows_in_every_style(project, flag):
    project.write(FAILS)
    project.run(flag).expect(1, "base seed 1207.\nReproduce: pytest test_it.py::test_it")


@pytest.mark.parametrize(
    "flags",
    [["-c", os.devnull], ["-c", "tests/other.ini"], ["--rootdir=tests"], ["--rootdir=.."]],
    ids=["no ini", "another ini", "a lower rootdir", "a higher rootdir"],
)
def test_with_another_configuration(project, flags):
    for name in ("pytest.ini", "tests/other.ini"):
        project.write("[pytest]", name)
    project.write("[pytest]\npython_functions = none", "tests/sub/pytest.ini")
    project.write(FAILS, "tests/sub/test_it.py")
    check(project, project.run("-p", "no:cacheprovider", *flags))


@pytest.mark.parametrize("flags", [[], ["--gpudet-isolate=marked"]])
def test_after_a_sweep_of_a_suite_that_seeds_itself(project, flags):
    project.write("import random; random.seed(0)", "conftest.py")
    project.write(FAILS)
    check(project, project.run("--gpudet-sweep=3", *flags))


def test_after_reruns_of_a_hypothesis_test(project):
    project.write("""
        from hypothesis import Phase, given, settings, strategies as st
        @settings(phases=[Phase.generate])
        @given(st.floats(0, 1))
        def test_it(x):
            if 0.1 < x < 0.4: raise ValueError(f"drew <{x}>")
    """)
    check(project, project.run("--gpudet-rerun=2"))


def test_a_test_that_addopts_would_deselect(project):
    project.write("[pytest]\naddopts = -m 'not slow'\nmarkers = slow", "pytest.ini")
    project.write("import pytest\n@pytest.mark.slow\ndef test_it(): assert 0")
    command = project.run("-m", "slow").expect(1).test["reproduce"]
    project.shell(command).expect(1, "1 failed")
