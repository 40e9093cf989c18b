"""The runner for fresh processes, and shaking."""

import os
import signal
import sys
import time

import pytest

from tests.project import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")


def wait_until_gone(pid):
    deadline = time.monotonic() + 60
    while os.path.exists(f"/proc/{pid}/cwd"):  # a zombie has none
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_fresh_process_keeps_the_configuration_borrows_the_lease_and_leaves_no_mark(project):
    project.write("def pytest_addoption(parser): parser.addoption('--size')", "conftest.py")
    project.write("""
        import os, pytest
        @pytest.mark.deterministic(repeats=1, processes=2)
        def test_it(request, tmp_path):
            print(os.getpid(), os.environ.get("PYTHONHASHSEED"), file=open("log", "a"), flush=True)
            (tmp_path / str(os.getpid())).touch()
            return request.config.option.size
        def test_other(): pass
    """)
    flags = ["--size=9", "--gpudet-devices=cpu:1", "--gpudet-lock-timeout=0", "--basetemp=../temp"]
    result = project.run("-n1", *flags, "--junitxml=j.xml").expect(0, "2 passed")
    pids, hash_seeds = zip(*map(str.split, project.read("log").splitlines()), strict=True)
    assert len(set(pids)) == len(set(hash_seeds)) == result.tests["test_it"]["runs"] == 3
    assert [path.name for path in (project.path.parent / "temp").glob("*/test_it0/*")] == [pids[0]]
    assert 'tests="2"' in project.read("j.xml")


def test_a_failure_difference_or_crash_in_a_fresh_process_fails_the_test(project):
    project.write("""
        import os, numpy as np, pytest
        pytestmark = pytest.mark.deterministic(repeats=1, processes=1)
        FRESH = "PYTHONHASHSEED" in os.environ
        def test_raises(): assert not FRESH, "only there"
        def test_differs(): return np.float32([1, 2 + FRESH])
        def test_dies(): FRESH and os._exit(3)
        @pytest.mark.parametrize("n", [os.getpid()])
        def test_unstable_id(n): pass
    """)
    result = project.run().expect(
        1, "4 failed", "only there", "first at [1]: 2.0 vs 3.0", "status 3", "did not reach"
    )
    assert result.tests["test_differs"]["difference"]["count"] == 1


HANGS = """
    import os, subprocess, time
    def test_it():
        if "PYTHONHASHSEED" in os.environ:
            sleeper = subprocess.Popen(["sleep", "{}"])
            print(os.getpid(), sleeper.pid, file=open("new", "w"), flush=True)
            os.rename("new", "pids")
            time.sleep(200)
        assert False
"""


def test_the_budget_ends_a_process_that_hangs_and_all_that_it_started(project):
    project.write(HANGS.format(200))
    project.run("--gpudet-diagnose", "--gpudet-budget=8").expect(1, "budget ran out", "  Verified")
    for pid in project.read("pids").split():
        wait_until_gone(pid)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_fresh_process_and_all_that_it_started_die_with_its_parent(project, number):
    project.write(HANGS.format(200))
    with project.start("--gpudet-diagnose") as process:
        wait_for(project.path / "pids")
        process.send_signal(number)
    for pid in project.read("pids").split():
        wait_until_gone(pid)


def test_shaking_fails_no_sound_test(project):
    project.plugins.append("timeout")
    project.write("""
        import asyncio, datetime, logging, os, pickle, sched, shutil, subprocess, threading
        import time, timeit
        from time import time as now
        import numpy as np
        def test_clocks():
            start, wall, date = time.monotonic(), now(), datetime.datetime.now()
            asyncio.run(asyncio.sleep(0.001)); threading.Event().wait(0.001)
            timeit.timeit(int, number=1)
            assert 0 < time.monotonic() - start < 100 and 0 < time.time() - wall < 100
            assert abs(date.timestamp() - wall) < 100 and type(date) is datetime.datetime
            assert abs((datetime.date.today() - date.date()).days) <= 1
            assert abs(time.clock_gettime_ns(time.CLOCK_REALTIME) / 1e9 - wall) < 100
            assert abs(time.clock_gettime(time.CLOCK_MONOTONIC) - start) < 100
            timer = sched.scheduler(time.time); timer.enterabs(wall, 0, int); timer.run()
            assert pickle.loads(pickle.dumps(date)) == date
            assert pickle.loads(pickle.dumps(now))() >= wall
        def test_files(tmp_path):
            for name in "abc": (tmp_path / "in" / name).mkdir(parents=True)
            shutil.copytree(tmp_path / "in", tmp_path / "out"); shutil.rmtree(tmp_path / "in")
            subprocess.run(["true"], check=True)
            return sorted(name for _, names, _ in os.walk(tmp_path) for name in names)
        def test_file_times(tmp_path):
            before, file = time.time(), tmp_path / "new"
            file.touch()
            assert before - 1 < os.path.getmtime(file) == file.stat().st_mtime <= time.time()
            assert abs(file.stat().st_mtime_ns / 1e9 - file.stat()[8]) < 2
            assert os.stat in os.supports_fd
            assert next(os.scandir(tmp_path)).stat().st_mtime == file.stat().st_mtime
            shutil.copy2(file, tmp_path / "copy")
            assert (tmp_path / "copy").stat().st_mtime_ns == file.stat().st_mtime_ns
            assert (tmp_path / "copy").stat().st_mtime == file.stat().st_mtime
            os.utime(file, (1000, 1000))
            return file.stat().st_mtime
        def test_logs(caplog):
            logging.warning("now")
            assert abs(caplog.records[0].created - time.time()) < 100
        def test_memory():
            grown = np.zeros(3); grown.resize(4000, refcheck=False)
            return np.zeros(10**6).sum(), grown, np.empty(3, object), bytearray(99)
    """)
    result = project.run("--gpudet-repeat=9", "--gpudet-shake=all", "--timeout=100", "-W", "error")
    result.expect(0, "5 passed in ")
    assert "days" not in result.output


def test_a_skip_or_a_shortage_in_a_fresh_process_is_reported_as_that(project):
    project.write("""
        import os, signal, pytest
        pytestmark = pytest.mark.deterministic(repeats=1, processes=1)
        def fresh(action): "PYTHONHASHSEED" in os.environ and action()
        def fail(error): raise error
        def test_skips(): fresh(lambda: pytest.skip("the resource is busy"))
        def test_memory(): fresh(lambda: fail(RuntimeError("RESOURCE_EXHAUSTED: 46 GiB")))
        def test_device(): fresh(lambda: fail(RuntimeError("CUDA error: busy or unavailable")))
        def test_killed(): fresh(lambda: os.kill(os.getpid(), signal.SIGKILL))
    """)
    project.write(
        """
        import os, pytest
        if "PYTHONHASHSEED" in os.environ: pytest.skip("the port is taken", allow_module_level=True)
        @pytest.mark.deterministic(processes=1)
        def test_module_skips(): pass
    """,
        "test_module.py",
    )
    result = project.run("-rs", "--gpudet-diagnose").expect(
        1, "3 failed, 2 skipped", "resource is busy", "port is taken", "ran out of memory", "46 GiB"
    )
    assert {(each["cause"], each["difference"]) for each in result.tests.values()} == {(None, None)}


def test_a_clock_that_was_bound_earlier_moves_too(project):
    project.write("""
        import dataclasses, datetime, time, pytest, time_machine
        @dataclasses.dataclass
        class Job:
            at: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)
            day: datetime.date = dataclasses.field(default_factory=datetime.date.today)
            started: float = dataclasses.field(default_factory=time.time)
        def test_sound(clock=time.time_ns):
            job = Job()
            assert abs(job.at.timestamp() - time.time()) < 100 > abs(job.started - clock() / 1e9)
            assert abs((job.day - datetime.date.today()).days) <= 1
        def test_stamp(): return Job().day.year
        @pytest.fixture(scope="module")
        def frozen():
            with time_machine.travel(86400 * 400, tick=False): yield
        def test_the_suites_own_time_stands(frozen): return time.time()
    """)
    result = project.run("--gpudet-repeat=4", "--gpudet-shake=clock")
    assert list(result.outcomes.values()) == ["passed", "failed", "passed"], result


@pytest.mark.parametrize("name", ["test_importlib_loader.py", "site-packages.txt/test_pytest.py"])
def test_a_files_name_does_not_change_the_cause(project, name):
    project.write("import os\ndef test_it():\n    return os.urandom(8)", name)
    result = project.run("--gpudet-repeat=3", "--gpudet-diagnose")
    assert (result.test["cause"], result.test["culprit"]) == ("unseeded-entropy", f"{name}:3")


@pytest.mark.parametrize("file", ["conftest.py", "test_it.py"])
def test_a_thread_count_that_the_suite_sets_stands_even_if_it_is_the_default(project, file):
    test = """
        from threadpoolctl import threadpool_info, threadpool_limits
        import numpy
        def test_it(): return threadpool_info()[0]["num_threads"]
    """
    project.write(test)
    project.write(test + "    threadpool_limits(test_it())", file)
    project.run("--gpudet-repeat=3", "--gpudet-shake=threads").expect(0)
    project.write(test + "    with threadpool_limits(test_it()): pass", file)
    project.run("--gpudet-repeat=3", "--gpudet-shake=threads").expect(1, "differs")
