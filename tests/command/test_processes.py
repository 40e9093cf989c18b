"""Later runs are forked from a parent that has imported the program's libraries."""

import pytest

PROGRAM = "import numpy as np\n{before}\nimport library\nx = np.ones(2) * library.value()"


@pytest.fixture
def audit(project):
    """Audit a program that uses an installed library, which notes each import of itself."""

    def run(library, before="", flags=""):
        note = "import os\nwith open('__pycache__/imports', 'a') as log: log.write('.')\n"
        project.write(note + library, "site-packages/library.py")
        project.write(PROGRAM.format(before=before), "train.py")
        (project.path / "__pycache__").mkdir()
        result = project.shell(f"gpudet {flags} train.py", {"PYTHONPATH": "site-packages"})
        return result, len(project.read("__pycache__/imports"))

    return run


def test_a_library_is_imported_once_for_all_later_runs(audit):
    result, imports = audit("def value(): return 0.3")
    result.expect(0, "6 runs gave the same bits")
    assert imports == 2


def test_a_library_sees_the_variables_that_the_program_sets_first(audit):
    library = "SCALE = float(os.environ['SCALE'])\ndef value(): return SCALE"
    result, imports = audit(library, "import os; os.environ['SCALE'] = '0.3'")
    result.expect(0, "6 runs gave the same bits")
    assert imports == 2


def test_a_variable_that_varies_is_not_hidden_by_importing_ahead(audit):
    library = "SCALE = float(os.environ['SCALE'])\ndef value(): return SCALE"
    before = "import os; os.environ['SCALE'] = str(os.urandom(6).hex().__hash__())"
    audit(library, before, "--budget=0")[0].expect(1, "differs from run 1")


def test_a_library_that_starts_a_thread_is_imported_by_each_run(audit):
    library = """
import threading
(worker := threading.Thread(target=threading.Event().wait, daemon=True)).start()
def value(): return 0.3 + worker.is_alive()
"""
    result, _ = audit(library)
    assert "own imports" not in result.expect(0, "6 runs gave the same bits").output


def test_a_library_that_opens_a_log_is_imported_by_each_run(project, audit):
    result, _ = audit("file = open('log', 'a')\ndef value(): return file.write('1') / 7")
    result.expect(0, "6 runs gave the same bits")
    assert project.read("log") == "1"


def test_a_program_that_prepares_an_import_otherwise_is_no_false_alarm(audit):
    library = "import math\nTAU = math.tau\ndef value(): return TAU"
    result, _ = audit(library, "import math; math.tau = 0.3", "--repeat=2")
    result.expect(0, "3 runs gave the same bits", "each run did its own imports")


def test_a_library_that_reads_entropy_as_it_is_imported_fails(audit):
    library = "import random\nSCALE = random.Random().random()\ndef value(): return SCALE"
    audit(library, flags="--budget=0")[0].expect(1, "differs from run 1")


def test_the_order_of_a_set_is_diagnosed(project):
    project.write("""
        import numpy as np
        names = list({f"layer {n}" for n in range(9)})
        x = np.array([int(name[-1]) for name in names]) / 7
    """, "train.py")  # fmt: skip
    project.shell("gpudet --seed=1 train.py").expect(1, "Cause: hash-order, from train.py:2")


def test_a_crash_is_a_failure_of_the_program(project):
    project.write("import ctypes\nctypes.string_at(0)", "train.py")
    project.shell("gpudet train.py").expect(1, "ended abruptly, with signal 11")


@pytest.mark.parametrize(("call", "status"), [("_exit(0)", 1), ("kill(os.getpid(), 9)", 3)])
def test_a_later_run_that_does_not_report_is_no_pass(project, call, status):
    project.write(f"""
        import ctypes, os
        if "WANDB_MODE" in os.environ: ctypes.CDLL(None).{call}
        x = len(__name__) / 7
    """, "train.py")  # fmt: skip
    project.shell("gpudet --repeat=2 --budget=0 train.py").expect(status, "ended abruptly")


def test_trackers_are_off_before_a_later_run_imports_them(project):
    library = "import os\nMODE = os.environ.get('WANDB_MODE', 'on')"
    project.write(library, "site-packages/tracker.py")
    project.write("""
        import os, tracker
        os.makedirs("__pycache__", exist_ok=True)
        with open("__pycache__/log", "a") as log: print(tracker.MODE, file=log)
        x = len(__name__) / 7
    """, "train.py")  # fmt: skip
    project.shell("gpudet train.py", {"PYTHONPATH": "site-packages"}).expect(0)
    assert project.read("__pycache__/log").split() == ["on", *["disabled"] * 5]
