"""The `gpudet` command, on programs that read and write files."""

import json
import os
import re
import signal
import subprocess
import sys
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
# It tells the test of each run through a library's cache, which is not put back.
WAITS = """
    import os, time
    from pathlib import Path
    import numpy as np
    weights = np.arange(3.0) / 7
    cache = Path(os.environ["TORCH_HOME"])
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
    project.env["TORCH_HOME"] = str(folder := tmp_path / "cache")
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
    assert "meanwhile" not in output
    assert len(json.loads(project.read("report.json"))["tests"]) == 1
    assert_as_after_one_run(project)


def test_diagnosis_and_the_reproduce_command_leave_no_trace(project, resumes):
    project.shell("gpudet train.py faulty").expect(1, "entropy, from train.py:6", "Verified")
    assert_as_after_one_run(project)


def test_keep_files_puts_nothing_back(project):
    project.write("import numpy\nx = numpy.ones(3) / 7\nopen('log', 'a').write('run')", "train.py")
    project.shell("gpudet --keep-files --repeat=2 --processes=0 train.py").expect(0)
    assert project.read("log") == "runrun"


def test_what_cannot_be_put_back_ends_the_audit_after_one_run(project):
    project.write("echo more >> huge.bin", "save.sh")
    project.write("import os, numpy\nx = numpy.ones(3) / 7\nos.system('sh save.sh')", "train.py")
    with open(project.path / "huge.bin", "wb") as file:
        file.truncate(2**26)
    project.shell("gpudet train.py").expect(3, "no second run", "  huge.bin: ", "--keep-files")
    assert (project.path / "huge.bin").stat().st_size == 2**26 + len("more\n")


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


@pytest.mark.parametrize(("number", "how"), [(2, signal.SIGINT), (3, signal.SIGTERM)])
def test_a_signal_leaves_the_first_runs_files(project, cache, number, how):
    assert end_in_run(project, cache, number, how) == 130
    assert sorted(os.listdir(project.path)) == ["model.txt", "train.py"]
    assert project.read("model.txt") == "run 1"
    trackers = [(cache / str(run)).read_text() for run in range(1, number)]
    assert trackers == ["on", "disabled"][: number - 1]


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
