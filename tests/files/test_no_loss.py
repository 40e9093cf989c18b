"""What is not the program's stays, and what cannot be put back stops the runs."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_gpudet._files import guard, scan, states
from pytest_gpudet._files.guard import CannotPutBackError
from tests.files.disk import picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools and /proc")


@contextmanager
def other_job():
    """Yield a function that has a shell, which is no descendant of ours, carry out a command."""
    start = ["sh", "-c", "exec 3<&0; sh <&3 &"]
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:

        def order(command):
            print(f"sleep 0.3; {command}; sleep 0.1; echo", file=shell.stdin, flush=True)
            shell.stdout.readline()

        yield order


def fill_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)


@pytest.mark.parametrize("during", [1, 2])
def test_what_another_job_does_meanwhile_stays(disk, during):
    program = """
        os.mkdir('out'), Path('log').write_text(str(run))
        if run == during: order('seq 999 > old/a; seq 999 > notes; rm old/deep/b')
        seen = os.path.exists('notes')
    """
    with other_job() as order:
        disk.begin()
        for run in (1, 2, 3):
            disk.run(program, run=run, during=during, order=order)
            assert disk.names["seen"] == (run >= during)
        outcome = disk.finish()
    assert Path("old/a").read_text() == Path("notes").read_text()
    assert (Path("log").read_text(), os.listdir("old/deep")) == ("1", [])
    assert os.path.abspath("notes") in outcome.unclaimed


def test_a_users_file_in_a_folder_that_later_runs_empty_stays(disk):
    disk.begin()
    with other_job() as order:
        for run in (1, 2, 3):
            program = """
                shutil.rmtree('out', ignore_errors=True), os.mkdir('out')
                if run == 2: order('seq 999 > out/notes')
            """
            disk.run(program, run=run, order=order)
    disk.finish()
    assert os.listdir("out") == ["notes"]


def test_a_file_that_another_process_holds_is_not_taken_for_a_childs(disk):
    with other_job() as order:
        order("exec 4> tee.txt")
        disk.begin()
        for run in "12":
            program = "with subprocess.Popen('cat', stdin=-1): order(f'echo {run} >&4')"
            disk.run(program, order=order, run=run)
        assert disk.finish().unclaimed == []
    assert Path("tee.txt").read_text() == "1\n2\n"


def test_a_users_edit_of_a_result_stops_the_runs_and_both_versions_stay(disk):
    disk.begin()
    for run in "12":
        disk.run("Path('log').write_text(run)", run=run)
    Path("log").write_text("edited")
    with pytest.raises(CannotPutBackError, match="another process"):
        disk.run("")
    kept = Path(f"{disk.finish().kept_in}/after-run-1{os.path.abspath('log')}")
    assert (Path("log").read_text(), kept.read_text()) == ("edited", "1")


def test_a_log_that_another_job_also_writes_stops_the_runs(disk):
    with other_job() as order:
        order("exec 4>> log")
        disk.begin()
        disk.run("with open('log', 'a') as file: file.write('1')")
        with pytest.raises(CannotPutBackError, match="another process"):
            disk.run("")


def test_a_change_during_a_long_child_is_in_doubt_beside_another_job(disk):
    with other_job() as order:
        disk.begin()
        program = "with subprocess.Popen(['sleep', '2.1']): order('seq 999 > theirs')"
        disk.run(program, order=order)
        with pytest.raises(CannotPutBackError, match=r"theirs.*another job"):
            disk.run("")
    disk.finish()
    assert Path("theirs").exists()


def test_a_native_change_to_a_file_with_no_spare_stops_the_runs(disk, monkeypatch):
    monkeypatch.setattr(guard, "_LARGEST_SPARE", 100)
    disk.begin()
    disk.run("native('big', 'a'); os.remove('log')")
    after = picture(disk.top)
    with pytest.raises(CannotPutBackError) as caught:
        disk.run("")
    disk.finish()
    assert (list(caught.value.paths), picture(disk.top)) == ([os.path.abspath("big")], after)


def test_a_crowded_folder_is_not_read_through_and_hides_no_change(disk, monkeypatch):
    monkeypatch.setattr(scan, "_MOST_IN_A_FOLDER", 10)
    for number in range(50):
        Path(f"old/{number}").touch()
    time.sleep(0.02)  # for the folder's time to differ
    disk.begin()
    assert not Path(f"{disk.guard.folder}/spares{os.path.abspath('old')}").exists()
    disk.run("subprocess.run('sh', input=b'rm old/7')")
    with pytest.raises(CannotPutBackError, match="too many files"):
        disk.run("")


def test_on_a_full_disk_the_first_run_goes_ahead_and_no_other(disk, monkeypatch):
    disk.begin()
    fill_disk(monkeypatch)
    disk.run("with open('big', 'a') as file: file.write('1')")
    with pytest.raises(CannotPutBackError, match="No space"):
        disk.run("")
    disk.finish()
    assert Path("big").read_text().endswith("b1")


def test_no_run_is_made_that_would_fill_the_disk(disk, monkeypatch):
    disk.begin()
    disk.run("shutil.copy('big', 'model')")
    fill_disk(monkeypatch)
    with pytest.raises(CannotPutBackError, match="no room"):
        disk.run("")


def test_on_a_full_disk_a_later_run_is_refused_a_change(disk, monkeypatch):
    disk.begin()
    disk.run("Path('new').write_text('1')")
    after = picture(disk.top)
    fill_disk(monkeypatch)
    with pytest.raises(CannotPutBackError, match="No space"):
        disk.run("try: open('big', 'a')\nexcept OSError: pass")
    disk.finish()
    assert picture(disk.top) == after


def test_an_interrupted_first_run_leaves_what_it_wrote_and_the_originals(disk):
    disk.begin()
    with pytest.raises(KeyboardInterrupt):
        disk.run("Path('log').write_text('half'); raise KeyboardInterrupt")
    kept = [each for each in Path(disk.finish().kept_in).rglob("*/*") if each.is_file()]
    assert (Path("log").read_text(), {each.read_text() for each in kept}) == ("half", {"log\n"})


def test_ctrl_c_waits_until_the_files_are_back(disk, monkeypatch):
    disk.begin()
    disk.run("shutil.rmtree('old'); Path('new').write_text('1')")
    after, real = picture(disk.top), states.clear
    disk.run("shutil.rmtree('old'); os.remove('big')")

    def clear(*arguments):
        signal.raise_signal(signal.SIGINT)
        real(*arguments)

    monkeypatch.setattr(states, "clear", clear)
    with pytest.raises(KeyboardInterrupt):
        disk.finish()
    assert picture(disk.top) == after
