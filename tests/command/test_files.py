"""The `gpudet` command, on programs that read and write files."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.project import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools and /proc")

RESUMES = """
    import logging, os, sys
    from pathlib import Path
    import numpy as np
    logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
    saved = sorted(Path().glob("step-*.npy"))
    weights = np.load(saved[-1]) + np.random.default_rng(None if sys.argv[1:] else 0).random(3)
    np.save(f"step-{len(weights) + 1}.npy", weights)
    saved[0].unlink()
    logging.info("trained")
    os.system("echo shell >> shell.log")
    print("tracker:", os.environ.get("WANDB_MODE"))
"""
# It tells the test of each run through a folder for bytecode, which is not restored.
WAITS = """
    import os, time
    from pathlib import Path
    import numpy as np
    weights = np.arange(3.0) / 7
    cache = Path(os.environ["NOTES"])
    number = len(os.listdir(cache)) + 1
    os.remove("old.txt")
    Path("model.txt").write_text(f"run {number}")
    (cache / str(number)).write_text(os.environ.get("WANDB_MODE", "on"))
    if str(number) == os.environ.get("WAIT_IN"):
        time.sleep(300)
"""


@pytest.fixture
def resumes(project):
    import numpy as np

    project.write(RESUMES, "train.py")
    for step in (1, 2, 3):
        np.save(project.path / f"step-{step}.npy", np.ones(3))


@pytest.fixture
def cache(project, tmp_path):
    for name, text in {"train.py": WAITS, "old.txt": "old", "model.txt": "original"}.items():
        project.write(text, name)
    project.env["NOTES"] = str(folder := tmp_path / "__pycache__")
    folder.mkdir()
    return folder


def assert_as_after_one_run(project):
    steps = sorted(each.name for each in project.path.glob("step-*"))
    assert steps == ["step-2.npy", "step-3.npy", "step-4.npy"]
    assert (project.read("train.log"), project.read("shell.log")) == ("trained\n", "shell\n")
    assert os.listdir(f"{project.env['XDG_STATE_HOME']}/gpudet") == []


def end_in_run(project, cache, number, how):
    command = ["gpudet", "--repeat=2", "train.py"]
    env = project.environment(WAIT_IN=str(number))
    with subprocess.Popen(command, cwd=project.path, env=env, stdout=subprocess.PIPE) as audit:
        wait_for(cache / str(number))
        audit.send_signal(how)
        audit.communicate()
    return audit.returncode


def test_a_script_that_resumes_and_prunes_passes_and_our_outputs_stay(project, resumes):
    project.shell("gpudet --repeat=2 --report=report.json train.py 2>&1 | tee out.txt")
    output = project.read("out.txt")
    assert "tracker: None" in output
    assert "gave the same bits" in output
    assert "wrote shell.log, step-4.npy, train.log, and deleted step-1.npy." in output
    assert len(json.loads(project.read("report.json"))["tests"]) == 1
    assert_as_after_one_run(project)


def test_diagnosis_and_the_reproduce_command_leave_no_trace(project, resumes):
    project.shell("gpudet train.py faulty").expect(1, "entropy, from train.py:6", "Verified")
    assert_as_after_one_run(project)


@pytest.mark.parametrize("mode", "aw")
def test_a_log_that_our_output_goes_to_is_as_the_first_run_left_it(project, mode):
    source = f"print('logged', file=open('log', {mode!r}), flush=True); print('printed')"
    project.write(f"{source}\nimport numpy\nx = numpy.random.default_rng().random(3)", "train.py")
    project.shell("gpudet train.py >> log 2>&1").expect(1)
    assert project.read("log").startswith("logged\nprinted\n")
    assert [project.read("log").count(x) for x in ("logged", "Verified")] == [1, 1]


def test_a_checkpoint_beside_the_traces_is_guarded(project):
    project.write("import numpy\nx = numpy.ones(3) / 7\nopen('out/last', 'w').write('1')", "a.py")
    project.shell("gpudet --trace=out a.py").expect(0)
    project.write("trained", "out/last")
    project.shell("gpudet --steps=1 --trace=out a.py").expect(0, "stored its trace")
    assert project.read("out/last") == "trained"
    assert len(list(project.path.glob("out/*.trace"))) == 1


def test_keep_files_puts_nothing_back(project):
    project.write("import numpy\nx = numpy.ones(3) / 7\nopen('log', 'a').write('run')", "train.py")
    project.shell("gpudet --keep-files --repeat=2 --processes=0 train.py").expect(0)
    assert project.read("log") == "runrun"


ENDINGS = {
    "executor": "concurrent.futures.ThreadPoolExecutor().submit(save)",
    "thread": "threading.Thread(target=save).start()",
    "process": "multiprocessing.Process(target=save).start()",
    "atexit": "atexit.register(save)",
    "shell": "subprocess.Popen('sleep 0.2; printf saved >> log', shell=True)",
    "unclosed file": "file = open('log', 'a'); file.write('saved')",
    "daemon thread": "save(); threading.Thread(target=save, daemon=True).start()",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_run_ends_as_under_python_before_the_next_begins(project, ending):
    project.write(f"""
        import atexit, concurrent.futures, multiprocessing, os, subprocess, threading, time
        def save():
            time.sleep(30 if threading.current_thread().daemon else 0.2)
            with open("log", "a") as file: file.write("saved")
        found = len(os.listdir()) / 7
        {ending}
    """, "train.py")  # fmt: skip
    project.shell("gpudet --repeat=2 train.py").expect(0, "3 runs gave the same bits in found")
    assert project.read("log") == "saved"


def test_a_child_that_does_not_end_stops_the_audit_and_goes_on_working(project):
    project.write("""
        import subprocess
        job = "while [ ! -e go ]; do sleep 0.1; done; mkdir done"
        subprocess.Popen(job, shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        x = len(__name__) / 7
    """, "train.py")  # fmt: skip
    project.shell("gpudet --budget=0 train.py").expect(3, "is still running after 10 s")
    project.write("", "go")
    wait_for(project.path / "done")


def test_with_steps_the_disk_ends_as_it_was_found(project):
    pytest.importorskip("torch")
    project.write("precious", "last.pt")
    project.write("""
        import torch
        optimizer = torch.optim.SGD([w := torch.ones(1, requires_grad=True)], 0.1)
        while True:
            torch.save(w, "last.pt"), w.sum().backward(), optimizer.step()
    """, "train.py")  # fmt: skip
    project.shell("gpudet --steps=3 --repeat=1 train.py").expect(0, "That was undone")
    assert project.read("last.pt") == "precious"


def test_results_within_a_cache_folder_are_no_false_alarm(project):
    project.write("""
        import os
        os.makedirs("../scratch/run")
        x = len(__name__) / 7
    """, "code/train.py")  # fmt: skip
    env = {"TRITON_CACHE_DIR": str(project.path / "scratch")}
    project.shell("gpudet --repeat=2 train.py", env, cwd="code").expect(0, "3 runs gave the same")
    assert (project.path / "scratch/run").is_dir()


def test_a_result_that_is_saved_in_a_cache_folder_is_made_by_each_run(project):
    project.write("""
        import os, numpy as np
        if not os.path.exists(file := "../scratch/split.npy"):
            np.save(file, np.random.default_rng().random(3))
        x = np.load(file)
    """, "code/train.py")  # fmt: skip
    (project.path / "scratch").mkdir()
    env = {"TRITON_CACHE_DIR": str(project.path / "scratch")}
    project.shell("gpudet --budget=0 train.py", env, cwd="code").expect(1, "differs from run 1")


def test_a_program_may_end_in_a_folder_that_it_has_deleted(project):
    project.write("""
        import os, tempfile
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            x = len(__name__) / 7
    """, "train.py")  # fmt: skip
    project.shell("gpudet --repeat=2 --extract=. train.py").expect(0, "3 runs gave the same bits")


def test_an_edit_of_the_script_meanwhile_is_no_fault_of_its(project, cache):
    project.write(WAITS.replace("time.sleep(300)", "time.sleep(1)"), "train.py")
    env = project.environment(WAIT_IN="2")
    with subprocess.Popen(["gpudet", "train.py"], cwd=project.path, env=env, stdout=-1) as audit:
        wait_for(cache / "2")
        project.write(WAITS.replace("/ 7", "/ 9"), "train.py")
        assert b"train.py was edited during the audit" in audit.communicate()[0]
    assert audit.returncode == 3


# A process can have only one listener, so under this one the kernel refuses ours.
UNWATCHED = """
    import subprocess, sys, threading
    from pytest_gpudet._files import kernel
    def serve(listener):
        while True: kernel.answer(listener, lambda change: True)
    threading.Thread(target=serve, args=[kernel.install()], daemon=True).start()
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
"""


@pytest.mark.parametrize(
    ("flags", "text", "status", "message", "log"),
    [
        ("", "print('only this')", 0, "3 runs gave the same bits", "old"),
        ("", "open('log', 'a').write('1')", 3, "the first run wrote /", "old1"),
        ("", "import os; os.system('printf 1 >> log')", 3, "started a child process", "old1"),
        ("--steps=1", "open('log', 'a').write('1')", 3, "--keep-files", "old"),
        ("--keep-files", "open('log', 'a').write('1')", 0, "3 runs", "old111"),
    ],
)
def test_where_the_kernel_cannot_report_changes(project, flags, text, status, message, log):
    project.write(UNWATCHED, "unwatched.py"), project.write("old", "log")
    project.write(f"{text}\nx = len(__name__) / 7", "train.py")
    project.shell(f"python unwatched.py gpudet --repeat=2 {flags} train.py").expect(status, message)
    assert project.read("log") == log


def test_spawned_children_are_watched(project, tmp_path):
    project.write("""
        import multiprocessing, os, numpy
        def save():
            with open(os.environ["FAR"], "a") as file: file.write("saved")
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=save)
            child.start(), child.join()
            size = numpy.ones(3) * os.path.getsize(os.environ["FAR"])
    """, "train.py")  # fmt: skip
    project.shell("gpudet --repeat=2 train.py", env={"FAR": str(tmp_path / "far")}).expect(0)
    assert (tmp_path / "far").read_text() == "saved"


@pytest.mark.parametrize(
    ("number", "how"), [(2, signal.SIGINT), (3, signal.SIGTERM), (2, signal.SIGHUP)]
)
def test_a_signal_leaves_the_first_runs_files(project, cache, number, how):
    assert end_in_run(project, cache, number, how) == 130
    assert sorted(os.listdir(project.path)) == ["model.txt", "train.py"]
    assert project.read("model.txt") == "run 1"
    trackers = [(cache / str(run)).read_text() for run in range(1, number)]
    assert trackers == ["on", "disabled"][: number - 1]


def test_a_run_and_its_parent_end_with_an_audit_that_is_killed(project, cache):
    end_in_run(project, cache, 2, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while project.path.resolve() in working_folders():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def working_folders():
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            yield link.readlink()


def test_after_a_kill_the_next_invocation_says_where_the_originals_are(project, cache):
    end_in_run(project, cache, 2, signal.SIGKILL)
    project.write("import numpy\nx = numpy.ones(3) / 7", "other.py")
    result = project.shell("gpudet --repeat=2 --processes=0 other.py").expect(0, "an earlier audit")
    store = re.search(r"are in (.*); see", result.output)[1]
    kept = {
        name: Path(f"{store}/{shelf}{project.path}/{name}").read_text()
        for shelf, name in [("originals", "old.txt"), ("after-run-1", "model.txt")]
    }
    assert kept == {"old.txt": "old", "model.txt": "run 1"}
    assert Path(f"{store}/originals{project.path}/model.txt").read_text() == "original"
