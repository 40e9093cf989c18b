"""What the command prints and stores of its arguments, and what its reports may replace."""

import os
import shlex
import sys

import pytest

SECRET = "https://host/data?sig=hunter2"
TRAIN = """
    import sys, numpy as np
    assert sys.argv[1] in ("relu", "gelu")
    scores = {sys.argv[2]: np.random.default_rng().random(3)}
"""


def on_a_terminal(project, command):
    project.write("import pty, sys\npty.spawn(sys.argv[1:])", "terminal.py")
    return project.shell(f"python terminal.py {command}").output.replace("\r", "")


def test_a_hidden_value_is_hidden_everywhere_and_a_literal_is_not(project):
    project.write(TRAIN, "train.py")
    flags = "--budget=0 --report=r.json --html=r.html"
    result = project.shell(f"gpudet {flags} train.py gelu '{SECRET}'")
    result.expect(1, "scores['<hidden>']", "train.py gelu '<hidden>'")
    assert "hunter2" not in result.output + project.read("r.json") + project.read("r.html")


def test_nor_is_it_in_a_baseline_or_a_traceback(project):
    project.write(TRAIN.replace("rng()", "rng(0)"), "train.py")
    for flags in ("--baseline-update", ""):
        command = f"gpudet --repeat=1 --processes=0 --baseline=b.json {flags} train.py gelu"
        project.shell(f"{command} '{SECRET}'").expect(0)
    project.write("import sys\nopen(sys.argv[1])", "train.py")
    output = project.shell(f"gpudet train.py '{SECRET}'").expect(1, "FileNotFoundError").output
    assert "hunter2" not in output + project.read("b.json")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_shows_what_the_user_typed(project):
    project.write(f"{TRAIN}    import os; os.get_terminal_size()", "train.py")
    output = on_a_terminal(project, f"gpudet --budget=0 --report=r.json train.py gelu '{SECRET}'")
    assert f"train.py gelu '{SECRET}'" in output
    assert "differs from run 1" in output
    assert "<hidden>" not in output
    assert "hunter2" not in project.read("r.json")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_so_it_does_under_pytest(project):
    project.write("def pytest_addoption(parser): parser.addoption('--url')", "conftest.py")
    project.write("def test_it(): assert False")
    output = on_a_terminal(project, f"pytest --url='{SECRET}' --junitxml=r.xml")
    assert f"Reproduce: pytest test_it.py::test_it '--url={SECRET}'" in output
    assert "<hidden>" not in output
    assert "hunter2" not in project.read("r.xml")


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="reads the launcher's command there")
def test_the_reproduce_command_keeps_its_launcher(project):
    project.write("""
        import os, subprocess, sys
        ranks = {**os.environ, "RANK": "0", "WORLD_SIZE": "1"}
        sys.exit(subprocess.run([sys.executable, *sys.argv[2:]], env=ranks).returncode)
    """, "launch.py")  # fmt: skip
    project.write(TRAIN, "train.py")
    launch = "launch.py --nproc=1 -m pytest_gpudet"
    result = project.shell(f"python {launch} --budget=0 train.py gelu 1").expect(1)
    command = result.output.partition("Reproduce: ")[2].partition("\n")[0]
    assert shlex.join(shlex.split(command)[1:5]) == launch
    project.shell(command.replace("--seed", "--budget=0 --seed")).expect(1, "differs from run 1")


@pytest.mark.parametrize("option", ["html", "report"])
def test_an_output_replaces_only_an_empty_file_or_its_own_kind(project, option):
    project.write("def test_it(): pass")
    project.write("", "out")
    for _ in range(2):
        project.run(f"--gpudet-{option}=out", report=False).expect(0)
    other = "report" if option == "html" else "html"
    project.run(f"--gpudet-{other}=out", report=False).expect(4, "was left as it is")
    for rest in ("test_it.py", "--diff a b"):
        project.shell(f"gpudet --{option} test_it.py {rest}").expect(2, "was left as it is")
    assert project.read("test_it.py") == "def test_it(): pass"


def test_a_notebook_is_a_usage_error(project):
    project.write("{}", "my notes.ipynb")
    project.shell("gpudet 'my notes.ipynb'").expect(2, "nbconvert --to script 'my notes.ipynb'")
