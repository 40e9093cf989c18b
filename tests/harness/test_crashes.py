"""Segfaults, Ctrl-C, full disks, and what the terminal shows meanwhile."""

import json
import os
import signal
import sys

import pytest

from tests.project import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, /dev/full and a pty")

DIES = """
    import ctypes, os, pathlib, signal
    calls = []
    def test_it(gpudet):
        calls.append(gpudet.seed)
        fatal = pathlib.Path("fatal")
        if len(calls) == 700:
            fatal.write_text(str(gpudet.seed))
        if fatal.exists() and fatal.read_text() == str(gpudet.seed):
            {}
"""
DEATHS = {"ctypes.string_at(0)": -signal.SIGSEGV, "os._exit(7)": 7, "os.kill(os.getpid(), 9)": -9}


@pytest.mark.parametrize("death", DEATHS)
def test_the_next_invocation_tells_where_a_sweep_died(project, death):
    project.write(DIES.format(death))
    assert project.run("--gpudet-sweep=1000", seed=None).status == DEATHS[death]
    after = project.run("--gpudet-seed=last", seed=None)
    after.expect(0, "died in test_it.py::test_it, in run 700 of 1,000")
    after.expect(0, f"Seed {project.read('fatal')}, base seed {after.report['seed']}.")
    assert "died" not in project.run().output
    command = after.output.partition("Reproduce: ")[2].splitlines()[0]
    assert project.shell(command).status in (DEATHS[death], 128 - DEATHS[death])


@pytest.mark.parametrize("cache", [[], ["-p", "no:cacheprovider"]])
def test_the_xdist_controller_tells_where_a_worker_died(project, cache):
    project.write(DIES.format("os._exit(7)"))
    project.write("import os\ndef test_plain(): os._exit(1)", "test_plain.py")
    result = project.run("-n1", "--gpudet-sweep=1000", *cache).expect(1, "died in run 700 of 1,000")
    test = result.tests["test_it"]
    assert (test["outcome"], test["seed"]) == ("failed", int(project.read("fatal")))
    assert f"--gpudet-test-seed={test['seed']}" in test["reproduce"]
    project.run("-n1", "test_plain.py", *cache).expect(
        1, "Reproduce: pytest test_plain.py::test_plain"
    )


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_ctrl_c_frees_the_lease_and_writes_the_report(project, workers):
    project.devices = "cpu:1"
    project.write("""
        import pathlib, time
        def test_first(gpudet): pass
        def test_slow(gpudet):
            while not pathlib.Path("seen").exists(): time.sleep(0.01)
            pathlib.Path("started").touch(); time.sleep(100)
    """)
    project.write(
        """
        def pytest_runtest_logfinish():
            import os
            "PYTEST_XDIST_WORKER" in os.environ or open("seen", "w").close()
    """,
        "conftest.py",
    )
    with project.start(
        "--gpudet-report=r.json",
        *workers,
        start_new_session=True,
    ) as process:
        wait_for(project.path / "started")
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=90)
    assert [each["outcome"] for each in json.loads(project.read("r.json"))["tests"]] == ["passed"]
    assert "died" not in project.run("-k", "first", "--gpudet-lock-timeout=0").expect(0).output


def test_a_full_disk_is_a_clear_error(project):
    project.write("def test_it(): pass")
    result = project.run("--gpudet-report=/dev/full", report=False)
    assert "Traceback" not in result.expect(1, "cannot write the report", "No space left").output


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_long_work_shows_progress_on_a_terminal(project, workers):
    import pty

    project.write("""
        import os, time, pytest
        @pytest.mark.deterministic(repeats=9999)
        def test_it():
            time.sleep(0.02)
            if os.path.exists("enough"): pytest.skip()
    """)
    main, follower = pty.openpty()
    with project.start(*workers, stdout=follower, env={"TERM": "xterm"}) as process:
        os.close(follower)
        screen = b""
        while b"of 9,999" not in screen:
            screen += os.read(main, 4096)
        project.write("", "enough")
        assert process.wait(120) == 0
    os.close(main)
    assert b"test_it: run " in screen


@pytest.mark.parametrize(
    "flags", ["--gpudet-rerun=100", "--gpudet-sweep=100", "--gpudet-rerun=2 --gpudet-diagnose"]
)
def test_ctrl_c_during_a_search_keeps_the_failure(project, flags):
    project.write("""
        import itertools, pathlib, pytest
        counter = itertools.count()
        @pytest.fixture(scope="session")
        def wide(): yield; pathlib.Path("torn down").touch()
        @pytest.mark.deterministic
        def test_it(wide, tmp_path, caplog):
            if (n := next(counter)) == 8: raise KeyboardInterrupt
            return n
        def test_later(): pass
    """)
    result = project.run(*flags.split()).expect(
        2, "Run 2 of 3 differs", "was interrupted", "Reproduce: "
    )
    assert (result.test["outcome"], result.test["cause"]) == ("failed", "nondeterministic")
    assert (project.path / "torn down").exists()


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_sigterm_writes_the_report_and_leaves_no_child_or_folder(project, workers):
    project.write("""
        import os, time, pytest
        def test_first(gpudet): pass
        @pytest.mark.deterministic(processes=1)
        def test_slow():
            if "PYTHONHASHSEED" in os.environ:
                print(os.getpid(), file=open("new", "w"), flush=True); os.rename("new", "child")
                time.sleep(200)
    """)
    (temporary := project.path / "temporary").mkdir()
    env = {"TMPDIR": str(temporary)}
    with project.start("--gpudet-report=r.json", *workers, env=env, start_new_session=True) as job:
        wait_for(project.path / "child")
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=90)
    assert job.returncode == pytest.ExitCode.INTERRUPTED
    assert [each["outcome"] for each in json.loads(project.read("r.json"))["tests"]] == ["passed"]
    assert not os.path.exists(f"/proc/{project.read('child').strip()}/cwd")
    assert list(temporary.iterdir()) == []


def test_a_forked_child_still_dies_of_sigterm(project):
    project.write("""
        import multiprocessing, time, pytest
        @pytest.mark.deterministic(repeats=20)
        def test_it():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
            child.start(); child.terminate(); child.join()
            assert child.exitcode == -15
    """)
    project.run().expect(0)


def test_ctrl_c_in_a_shared_fixtures_teardown_keeps_the_failure(project):
    project.write(
        """
        import pytest
        @pytest.fixture(scope="module")
        def shared():
            yield
            raise KeyboardInterrupt
        def test_it(shared): assert False
        """
    )
    assert project.run("--gpudet-rerun=2").expect(2, "1 failed").test["outcome"] == "failed"
