"""Fresh processes are forked after the libraries' imports, except where those matter."""

import subprocess
import sys

import filelock
import pytest

from tests.project import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux imports ahead")


@pytest.fixture
def library(project):
    """Return a function that installs a module, which counts the interpreters that import it."""
    project.env["PYTHONPATH"] = str(project.path.parent / "site-packages")
    log = project.path.parent / "site-packages/__pycache__/imports"

    def install(text=""):
        project.write(
            f"with open({str(log)!r}, 'a') as f: f.write('.')\n{text}", "../site-packages/lib.py"
        )
        log.parent.mkdir()
        return lambda: len(log.read_text())

    return install


COUNTS = "import itertools, lib\ncalls = itertools.count()\ndef test_it(): return next(calls)"
FLAGS = "--gpudet-repeat=3", "--gpudet-diagnose"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (COUNTS, "hidden-state"),
        ("import os, lib\ndef test_it(): return os.urandom(8)", "unseeded-entropy"),
        ("import lib, random\ndef test_it(): assert random.random() < 0.5", "seed-dependent"),
        (
            "import lib\ndef test_a(): lib.x = 1\ndef test_it(): assert not hasattr(lib, 'x')",
            "order-dependent",
        ),
    ],
)
def test_a_diagnosis_and_its_command_take_one_further_interpreter(project, library, text, cause):
    imports = library()
    project.write(text)
    result = project.run(*FLAGS, "--gpudet-test-seed=42").expect(1, "Verified")
    assert (result.tests["test_it"]["cause"], imports()) == (cause, 2)


def test_a_library_that_starts_a_thread_is_not_imported_ahead(project, library):
    library(
        "import threading, time\n"
        "(worker := threading.Thread(target=time.sleep, args=[99], daemon=True)).start()"
    )
    project.write(COUNTS + " if lib.worker.is_alive() else 0")
    assert project.run(*FLAGS).expect(1, "Verified").test["cause"] == "hidden-state"


def test_entropy_that_a_library_reads_at_import_is_no_hidden_state(project, library):
    library("import random\ndraw = random.Random().random")
    project.write("import lib\ndef test_it(): return lib.draw()")
    assert project.run(*FLAGS).expect(1).test["cause"] == "nondeterministic"


@pytest.mark.parametrize(
    ("installed", "polluter", "victim"),
    [
        (
            "import os\nos.fast = True",
            "import lib",
            "import os\ndef test_it(): assert not hasattr(os, 'fast')",
        ),
        (
            "import os\nFAST = 'FAST' in os.environ",
            "import os\nos.environ['FAST'] = '1'",
            "import lib\ndef test_it(): assert not lib.FAST",
        ),
    ],
    ids=["by importing it", "before its import"],
)
def test_a_module_that_pollutes_through_a_library(project, library, installed, polluter, victim):
    library(installed)
    project.write(polluter, "test_a.py")
    project.write(victim)
    result = project.run("--gpudet-diagnose").expect(1)
    assert (result.test["cause"], result.test["culprit"]) == ("order-dependent", "test_a.py")


@pytest.mark.parametrize("check", ["return lib.third", "assert len(str(lib.third)) == 5"])
def test_the_second_interpreter_starts_again_if_importing_ahead_matters(project, library, check):
    library("import decimal\nthird = float(decimal.Decimal(1) / 3)")
    project.write("import decimal\ndecimal.getcontext().prec = 3\nimport lib", "conftest.py")
    project.write(f"import lib\ndef test_it(): {check}")
    assert project.run("--gpudet-audit").expect(0).test["runs"] == 6


def test_a_library_may_import_a_plugin_where_warnings_are_errors(project, library):
    library("import pytest_timeout")
    project.plugins.append("timeout")
    project.write("import lib\ndef test_it(): return 1.0")
    assert project.run("--gpudet-audit", "-Werror").expect(0).test["runs"] == 6


def test_a_programs_command_is_tried_with_the_audits_own_parent(project, library):
    imports = library()
    project.write("import lib, numpy as np\nw = np.random.default_rng().random(3)", "train.py")
    project.shell("gpudet train.py").expect(1, "Cause: unseeded-entropy", "Verified")
    assert imports() == 2


@pytest.mark.parametrize(
    "line", ["names = list(set(names))", "np.random.seed(hash('layer') % 2**32)"]
)
def test_a_programs_hash_order_takes_two_interpreters_for_each_seed(project, library, line):
    imports = library()
    project.write(
        f"""
        import lib, numpy as np
        names = "abcdefgh"
        {line}
        w = np.random.random(8) * [ord(x) for x in names]
        """,
        "train.py",
    )
    result = project.shell("gpudet --seed=1 train.py")
    result.expect(1, "Cause: hash-order, from train.py:3", "in 2 processes", "Verified")
    assert imports() == 5  # with the first run's


def test_a_parent_imports_beside_the_first_run_but_changes_no_file_during_it(project):
    project.env["PYTHONPATH"] = str(project.path.parent / "site-packages")
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # which the parent would wait for instead
    project.write(
        """
        import os, signal
        if (script := int(open("pid").read())) != os.getpid():
            os.kill(script, signal.SIGWINCH)
        open("log", "a").write("imported ")
        """,
        "../site-packages/lib.py",
    )
    project.write(
        """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print(os.getpid(), file=open("pid", "w"), flush=True)
        import lib
        if "WANDB_MODE" not in os.environ:  # in the first run
            assert signal.sigtimedwait([signal.SIGWINCH], 60)
            time.sleep(0.2)
        import numpy as np
        w = np.ones(3)
        """,
        "train.py",
    )
    project.shell("gpudet --repeat=2 --processes=0 train.py").expect(0, "2 runs gave the same")
    assert project.read("log") == "imported "


def test_a_tests_mocks_do_not_see_a_parent_being_told_of_its_imports(project, library):
    library()
    project.write("""
        from unittest import mock
        def test_it():
            with mock.patch("os.replace") as move, mock.patch("io.open") as opened:
                import lib
            assert not (move.called or opened.called)
            return 1.0
    """)
    assert project.run("--gpudet-audit").expect(0).test["runs"] == 6


def test_a_process_that_is_not_forked_ends_when_its_starter_is_killed(tmp_path):
    (tmp_path / "sleeper.py").write_text(
        "import fcntl, time\n"
        "def main(usual):\n"
        "    fcntl.flock(held := open('held', 'w'), fcntl.LOCK_EX)\n"
        "    open('started', 'w').close()\n"
        "    time.sleep(600)\n"
    )
    script = (
        "import os, pathlib, sys, time\n"
        "from pytest_gpudet._processes.parents import Interpreter, Parent\n"
        "how = Interpreter([sys.executable], 'sleeper', sys.path, os.environ, forks=False)\n"
        "(parent := Parent(pathlib.Path.cwd(), how)).begin_run(None)\n"
        "time.sleep(600)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as starter:
        wait_for(tmp_path / "started")
        starter.kill()
    with filelock.FileLock(tmp_path / "held", timeout=60) as lock:  # which the sleeper held
        assert lock.is_locked
