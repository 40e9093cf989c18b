"""Leases between real processes."""

import os
import signal
import sys
from itertools import pairwise

import pytest

from tests.project import wait_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals, links and fork")

HOLDER = """
    import pathlib, time
    def test_holds(gpudet):
        pathlib.Path("holding").touch()
        while not pathlib.Path("release").exists(): time.sleep(0.01)
    def test_waits(gpudet): pass
    def test_free(): pass
"""


@pytest.fixture
def project(project):
    project.devices = "cpu:1"
    return project


@pytest.fixture
def holder(project):
    project.write(HOLDER)
    with project.start("-k", "holds") as process:
        wait_for(project.path / "holding")
        yield process
        process.kill()


def test_two_parallel_invocations_never_overlap_on_a_device(project):
    project.devices = "cpu:2"
    project.write("""
        import os, time, pytest
        @pytest.fixture
        def span(gpudet):
            start = time.monotonic_ns()
            yield
            for device in gpudet.devices:
                with open(str(device)[-1], "a") as file:
                    print(start, time.monotonic_ns(), file=file)
        @pytest.mark.parametrize("n", [
            pytest.param(n, marks=pytest.mark.deterministic(repeats=1, devices=1 + n % 2))
            for n in range(30)
        ])
        def test_it(span, gpudet, n):
            home = int(os.environ["PYTEST_XDIST_WORKER"][2:]) % 2
            assert n % 2 or str(gpudet.device) == f"cpu:{home}"
            time.sleep(0.01)
    """)
    for process in [project.start("-n3"), project.start("-n3")]:
        assert "30 passed" in process.communicate(timeout=200)[0]
    logs = [project.read(device).splitlines() for device in "01"]
    assert sum(map(len, logs)) == 2 * (15 + 15 * 2 * 2)
    for log in logs:
        spans = sorted(tuple(map(int, line.split())) for line in log)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def test_a_time_out_names_the_holder_and_others_do_not_wait(project, holder):
    result = project.run("-k", "not holds", "--gpudet-lock-timeout=0.2")
    result.expect(1, "waiting for cpu:0", f"process {holder.pid}, running test_it.py::test_holds")
    assert result.outcomes == {"test_waits": "error", "test_free": "passed"}
    project.run("-k", "waits", "--gpudet-lock=none").expect(0)


def test_kill_9_frees_the_lease(project, holder):
    holder.send_signal(signal.SIGKILL)
    holder.wait()
    project.run("-k", "waits", "--gpudet-lock-timeout=0").expect(0)


def test_a_forked_child_does_not_keep_a_dead_holders_lease(project):
    project.write("""
        import os, time
        def test_dies(gpudet):
            if (child := os.fork()) == 0:
                os.closerange(0, 3); open("ready", "w").close(); time.sleep(60); os._exit(0)
            print(child, file=open("child", "w"), flush=True)
            while not os.path.exists("ready"): time.sleep(0.01)
            os._exit(1)
        def test_waits(gpudet): pass
    """)
    with project.start("-k", "dies") as process:
        process.wait()
    try:
        project.run("-k", "waits", "--gpudet-lock-timeout=0").expect(0)
    finally:
        os.kill(int(project.read("child")), signal.SIGKILL)


def test_waiting_does_not_count_against_pytest_timeout(project, holder):
    project.plugins.append("timeout")
    result = project.run("-k", "waits", "--timeout=1", "--gpudet-lock-timeout=1.5")
    result.expect(1, "Timed out after 1.5 s waiting")


def test_marks_and_all_extend_the_lock(project, holder):
    project.write("[pytest]\nmarkers = gpu", "pytest.ini")
    project.write(
        "import pytest\n@pytest.mark.gpu\ndef test_a(): pass\ndef test_b(): pass", "test_2.py"
    )
    for lock, outcomes in ("gpu", ["error", "passed"]), ("all", ["error", "error"]):
        result = project.run("test_2.py", f"--gpudet-lock={lock}", "--gpudet-lock-timeout=0")
        assert list(result.outcomes.values()) == outcomes


def test_the_fixture_takes_a_lease_when_it_is_asked_for_late(project, holder):
    project.write("def test_late(request): request.getfixturevalue('gpudet')", "test_late.py")
    project.run("test_late.py", "--gpudet-lock-timeout=0").expect(1, "waiting for cpu:0")


def test_a_pytest_started_by_the_holder_borrows_its_lease(project):
    project.write("""
        import subprocess
        def test_outer(gpudet):
            subprocess.run(["pytest", "-k", "inner", "--gpudet-lock-timeout=0"], check=True)
        def test_inner(gpudet): pass
    """)
    project.run("-k", "outer").expect(0)


@pytest.mark.parametrize("plant", [os.symlink, os.link])
def test_a_planted_link_is_never_written_through(project, plant):
    project.write(HOLDER)
    victim = project.write("precious", "victim")
    project.locks.mkdir()
    plant(victim, project.locks / "cpu-0.lock")
    project.run("-k", "waits").expect(1, "Cannot use the lock folder", "link")
    assert victim.read_text() == "precious"


def test_an_unusable_folder_is_an_error_and_not_a_run_without_locks(project):
    project.write(HOLDER)
    result = project.run("-k", "not holds", "--gpudet-lock-dir=test_it.py/locks")
    assert result.expect(1, "--gpudet-lock-dir").outcomes == {
        "test_waits": "error",
        "test_free": "passed",
    }


def test_a_stopped_waiter_does_not_block_a_free_device(project, holder):
    with project.start("-k", "waits") as waiter:
        project.wait_for_note("waiting for cpu:0")
        waiter.send_signal(signal.SIGSTOP)
        try:
            project.write("", "release")
            holder.wait()
            project.run("-k", "waits", "--gpudet-lock-timeout=60").expect(0)
        finally:
            waiter.send_signal(signal.SIGCONT)
        assert "1 passed" in waiter.communicate()[0]


def test_a_holder_says_that_its_lock_file_was_deleted(project, holder):
    (project.locks / "cpu-0.lock").unlink()
    project.write("", "release")
    output = holder.communicate()[0]
    assert "The lock on cpu:0 was broken" in output
    assert "1 passed, 2 deselected, 1 warning" in output


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_a_mark_to_lock_by_that_no_test_has_is_named(project, workers):
    project.write(
        "[pytest]\nmarkers = gpu: needs one\n  cuda\ngpudet_lock = GPU, cuda", "pytest.ini"
    )
    project.write("import pytest\n@pytest.mark.gpu\ndef test_it(): pass")
    result = project.run("-Werror", *workers).expect(0, "the mark 'GPU'", "Did you mean 'gpu'?")
    assert "'cuda'" not in result.output


PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.mark.parametrize(
    ("flags", "conftest", "expected"),
    [
        ([], "", None),
        (["-n2"], "", "false"),
        (["--gpudet-diagnose"], "", "false"),
        (["--gpudet-diagnose"], f"import os; os.environ.setdefault('{PREALLOCATE}', '1')", "1"),
    ],
)
def test_jax_does_not_preallocate_where_processes_share_a_device(
    project, flags, conftest, expected
):
    project.env.pop(PREALLOCATE, None)
    project.write("", "jax.py")
    project.env["PYTHONPATH"] = str(project.path)
    project.write(conftest, "conftest.py")
    project.write(
        f"import os\ndef test_it(): assert os.environ.get('{PREALLOCATE}') == {expected!r}"
    )
    assert (f"gpudet: {PREALLOCATE}=false" in project.run(*flags).expect(0).output) == (
        expected == "false"
    )
