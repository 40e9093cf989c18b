"""The `gpudet` command."""

import re
import shlex

import pytest

DATA = """
    import numpy as np
    loaded = []
    def batches(fixed):
        loaded.append(1)
        rng = np.random.default_rng(0 if fixed else None)
        return [rng.normal(size=(8, 4)) * len(loaded) for _ in range(5)]
"""
TRAIN = """
    import argparse, logging, os, pickle, sys, time
    import numpy as np
    import data
    class Model:
        def __init__(self): self.weights = np.ones(4)
    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--fixed", action="store_true")
        parser.add_argument("--repeat")
        logging.basicConfig(level=logging.INFO)
        started, model = time.time(), pickle.loads(pickle.dumps(Model()))
        for x in data.batches(parser.parse_args().fixed):
            model.weights -= 0.1 * x.T @ (x @ model.weights) / len(x)
        taken = time.time() - started
        print("trained", sys.argv[1:], os.listdir("."), os.environ.get("PYTEST_PLUGINS"))
        logging.info("logged")
        os.chdir("..")
        sys.exit(0)
"""


@pytest.fixture
def gpudet(project):
    project.write(DATA, "my code/data.py")
    project.write(TRAIN, "my code/train.py")
    return lambda *words, **options: project.shell(f"gpudet {shlex.join(words)}", **options)


def test_it_names_the_line_and_its_command_brings_the_fault_back(project, gpudet):
    result = gpudet("--seed=1", "my code/train.py", "--repeat", "a #b").expect(
        1, "model.weights (my code/train.py:11)", "unseeded-entropy, from my code/data.py:5"
    )
    assert "Verified" in result.output
    command = result.output.partition("Reproduce: ")[2].partition("\n")[0]
    assert command.startswith("gpudet --seed=1 ")
    command = command.replace("<hidden>", "a #b")
    project.shell(command).expect(1, "trained ['--repeat', 'a #b']", "my code/data.py:5")


def test_its_twin_runs_as_under_python_and_is_heard_once(project, gpudet):
    result = gpudet("--repeat", "3", "my code/train.py", "--fixed")
    result.expect(0, "trained ['--fixed'] ['my code'] None", "4 runs gave the same bits")
    assert result.output.count("trained") == result.output.count("INFO:root:logged") == 1
    assert "does not seed" not in result.output


def test_a_module_and_no_setting_of_the_projects_pytest(project):
    project.write("raise SystemExit('no')", "conftest.py")
    project.write("[pytest]\naddopts = --nonsense", "pytest.ini")
    project.write("SIZE = 3", "package/__init__.py")
    project.write(
        "import numpy\nfrom . import SIZE\nx = numpy.random.rand(SIZE)", "package/__main__.py"
    )
    project.shell("python -m pytest_gpudet --seed=1 -m package").expect(0, "the same bits")


def test_a_training_script_in_pytorch(project, gpudet):
    pytest.importorskip("torch")
    project.write("""
        import sys, time, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        noise = torch.Generator().manual_seed(time.time_ns() if sys.argv[1:] else 0)
        for _ in range(3):
            model(torch.randn(8, 4, generator=noise)).square().mean().backward()
            optimizer.step()
    """, "train.py")  # fmt: skip
    gpudet("--processes=0", "train.py").expect(0, "5 runs gave the same bits")
    gpudet("train.py", "faulty").expect(1, "model.weight", "Cause: clock, from train.py:5")


@pytest.mark.parametrize(
    "once",
    ["multiprocessing.set_start_method('spawn')", "x = np.ones(len(logging.root.handlers))"],
)
def test_what_a_process_can_do_only_once_is_no_fault(project, gpudet, once):
    head = f"import logging, multiprocessing, numpy as np\n{once}\nlogging.basicConfig()\n"
    project.write(f"{head}y = np.ones(2)", "sound.py")
    gpudet("--repeat=2", "sound.py").expect(0, "3 runs gave the same bits")
    project.write(f"{head}y = np.random.default_rng().random(2)", "faulty.py")
    gpudet("--repeat=2", "--budget=0", "faulty.py").expect(1, "differs from run 1")


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("x = 1 / 0", 1, "ZeroDivisionError"),
        ("x = (", 1, "SyntaxError"),
        ("raise SystemExit(3)", 1, "sys.exit(3)"),
        ("RATE = 0.01", 3, "nothing was compared"),
        ("import os, random\nx = random.SystemRandom().random()\nos._exit(0)", 1, "differs"),
        ("import random, time\nx = random.Random(time.time()).random()", 1, "Cause: clock"),
        ("\ufeffimport pytest_gpudet as g\r\ndef f(): g.record('é', 1)\r\nf()", 0, "the same bits"),
    ],
)
def test_other_endings(project, gpudet, text, status, message):
    project.write(text, "script")
    assert "pytest_gpudet/" not in gpudet("script").expect(status, message).output


def test_a_script_may_take_over_its_streams_fork_and_end_as_it_likes(project, gpudet):
    project.write("RATE = 0.5", "code.py")  # pytest has imported the standard library's
    project.write("""
        import atexit, code, io, os, sys
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8")
        sys.stderr = os.fdopen(sys.stderr.fileno(), "w")
        atexit.register(print, "goodbye")
        if not (child := os.fork()):
            sys.exit(3)
        loss = code.RATE * os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print("loss", loss)
    """, "script.py")  # fmt: skip
    assert gpudet("--seed=1", "script.py").expect(0).output.splitlines() == [
        *("goodbye", "loss 1.5", "goodbye"),  # the child has its own, as under `python`
        *("", "gpudet: 6 runs gave the same bits in loss (--seed=1)."),
    ]


def test_unwritten_memory_counts_once_something_is_computed_from_it(project, gpudet):
    scratch = "import numpy as np\nbuffer = np.empty(900)\nbuffer[:10] = 1\n"
    project.write(f"{scratch}out = buffer[:10] + 1", "sound.py")
    gpudet("sound.py").expect(0, "the same bits")
    project.write(f"{scratch}out = buffer[:11] + 1", "faulty.py")
    gpudet("faulty.py").expect(1, "uninitialized-memory, from faulty.py:2")


def test_bad_arguments(project, gpudet):
    gpudet().expect(2, "name a script")
    gpudet("missing.py").expect(2, "there is no file 'missing.py'\n")
    gpudet("env", "python", "train.py").expect(2, "Put gpudet where you would put python")
    project.write("import argparse\nargparse.ArgumentParser().parse_args()", "strict.py")
    gpudet("strict.py", "--steps=3").expect(1, "Put gpudet's before it")
    gpudet("--repeat=x", "my code/train.py").expect(2, "--repeat takes a whole number")
    gpudet("--nonsense", "my code/train.py").expect(2, "unrecognized arguments")
    gpudet("--against=none", "my code/train.py").expect(2, "gpudet: error: --against: there is no")
    gpudet("-m", "missing").expect(2, "no module named missing")
    gpudet("-m", "missing.part").expect(2, "no module named missing")
    project.write("import missing", "broken/__init__.py")
    gpudet("-m", "broken.part").expect(1, "ModuleNotFoundError", "__init__.py")


def test_the_help_is_worded_for_programs(gpudet):
    output = gpudet("--help").expect(0, "check that a program repeats:", "exit status").output
    assert not re.search(r"\btests?\b", output)


def test_shakes_add_to_the_commands_own(project, gpudet):
    project.write("import numpy as np\nx = np.empty(900) + 1", "unwritten.py")
    quickly = "--seed=1", "--budget=0", "--processes=0"
    gpudet(*quickly, "--shake=threads", "unwritten.py").expect(1, "=memory,threads,listing,streams")
    project.write("raise ValueError", "fails.py")
    gpudet(*quickly, "--shake=none,threads", "fails.py").expect(1, "--shake=none,threads fails.py")


def test_every_mode_has_the_same_exit_statuses(project, gpudet):
    for name, factor in ("one", 1), ("more", 1.001):
        project.write(f"import numpy as np\nx = np.random.rand(3) * {factor}", f"{name}.py")
    project.write("RATE = 1", "nothing.py")
    project.write("", "file")
    gpudet("--trace=old", "one.py").expect(0)
    project.write(project.read("more.py"), "one.py")
    gpudet("--trace=new", "--against=old", "one.py").expect(1)
    gpudet("--diff", "old", "new").expect(1)
    gpudet("--tolerance=0.01", "--diff", "old", "new").expect(0)
    gpudet("--report=file/report.json", "--against=new", "one.py").expect(2)
    gpudet("--report=file/report.json", "--diff", "new", "new").expect(2)
    gpudet("--against=old", "nothing.py").expect(3)
    unlockable = "--lock=all", "--devices=cpu:1", "--lock-dir=file/locks"
    gpudet(*unlockable, "one.py").expect(3, "Cannot use the lock folder")
