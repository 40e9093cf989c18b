"""What is not the program's stays, and what cannot be restored stops the runs."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from pytest_gpudet._files.guard import SHARED
from tests.files.disk import picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's seccomp")

EDITS = {
    "in place": lambda: Path("log").write_text("edited"),
    "by a rename": lambda: (Path("draft").write_text("edited"), os.replace("draft", "log")),
    "anew": lambda: (os.remove("log"), Path("log").write_text("edited")),
}


def fill_disk(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)


def kept(store, shelf, name):
    return Path(f"{store}/{shelf}{os.path.abspath(name)}").read_text()


@pytest.mark.parametrize("during", [1, 2])
def test_what_another_process_does_meanwhile_stays(disk, during):
    def work():
        Path("old/a").write_text("theirs"), Path("notes").write_text("theirs")
        os.remove("old/deep/b")

    program = "os.mkdir('out'), Path('log').write_text(str(run))\nif run == during: pause()"
    disk.begin()
    for _ in range(3):
        assert disk.run(program, work, during=during)
    assert disk.finish() is None
    assert Path("old/a").read_text() == Path("notes").read_text() == "theirs"
    assert (Path("log").read_text(), os.listdir("old/deep")) == ("1", [])


@pytest.mark.parametrize(
    "attempt", ["os.remove('notes')", "open('notes', 'r+')", "os.rename('notes', 'x')"]
)
def test_a_call_that_fails_gives_the_program_no_claim(disk, attempt):
    program = f"Path('new').touch()\nif run == 2:\n try: {attempt}\n except OSError: pause()"
    disk.begin()
    for _ in range(3):
        assert disk.run(program, lambda: Path("notes").write_text("theirs"))
    disk.finish()
    assert Path("notes").read_text() == "theirs"


def test_a_users_file_in_a_folder_that_later_runs_empty_stays(disk):
    program = "shutil.rmtree('out', ignore_errors=True), os.mkdir('out')\nif run == 2: pause()"
    disk.begin()
    for _ in range(3):
        assert disk.run(program, lambda: Path("out/notes").write_text("theirs"))
    disk.finish()
    assert os.listdir("out") == ["notes"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "later",
    [
        "Path('log').write_text('2'); pause()",
        "pause(); Path('log').write_text('2')",
        "Path('log').write_text('2'); pause()\ntry: open('log', 'w')\nexcept PermissionError: pass",
    ],
    ids=["after", "before", "between"],
)
def test_an_edit_of_a_result_during_a_later_run_stays_and_stops_the_runs(disk, later, edit):
    disk.begin()
    disk.run("Path('log').write_text('1')")
    disk.run(later, edit)
    assert disk.run("") is None
    store = disk.finish()
    assert disk.problems == {os.path.abspath("log"): SHARED}
    assert (Path("log").read_text(), kept(store, "after-run-1", "log")) == ("edited", "1")


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("is_during", [True, False])
def test_an_edit_of_a_result_before_the_second_run_stops_the_runs(disk, edit, is_during):
    disk.begin()
    disk.run("Path('log').write_text('1'); os.mkdir('out'); pause()", edit if is_during else int)
    is_during or edit()
    assert disk.run("") is None
    disk.finish()
    assert (Path("log").read_text(), Path("out").is_dir()) == ("edited", True)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_a_file_that_the_program_only_links_to_stays(disk, edit):
    disk.begin()
    for _ in range(2):
        disk.run("os.link('log', 'backup')\nif run == 2: pause()", edit)
    disk.finish()
    assert Path("log").read_text() == "edited"


def test_a_log_that_another_job_holds_open_stops_the_runs(disk):
    with open("log", "a", buffering=1) as theirs:
        disk.begin()
        disk.run(
            "with open('log', 'a') as file: file.write('1'), pause()", lambda: print(file=theirs)
        )
        assert disk.run("") is None
    disk.finish()
    assert Path("log").read_text() == "log\n\n1"


def test_a_reader_of_a_result_stops_nothing(disk):
    with open("log"):
        disk.audit("Path('log').write_text(str(run))")


def test_on_a_full_disk_the_first_run_goes_ahead_and_no_other(disk, monkeypatch):
    disk.begin()
    fill_disk(monkeypatch)
    disk.run("with open('big', 'a') as file: file.write('1')")
    assert disk.run("") is None
    assert "No space" in disk.guard.problems[os.path.abspath("big")]
    disk.finish()
    assert Path("big").read_text().endswith("b1")


def test_no_run_is_made_that_would_fill_the_disk(disk, monkeypatch):
    disk.begin()
    disk.run("shutil.copy('big', 'model')")
    fill_disk(monkeypatch)
    assert disk.run("") is None
    disk.finish()
    assert Path("model").exists()


@pytest.mark.parametrize("undo_all", [False, True])
def test_a_run_that_is_to_be_undone_is_refused_what_cannot_be(disk, monkeypatch, undo_all):
    disk.begin(undo_all=undo_all)
    undo_all or disk.run("Path('new').write_text('1')")
    expected = picture(disk.top)
    fill_disk(monkeypatch)
    disk.run("import pytest; pytest.raises(PermissionError, open, 'big', 'a')")
    disk.finish()
    assert picture(disk.top) == expected


def test_the_program_cannot_delete_our_copies(disk):
    before = picture(disk.top)
    disk.begin(undo_all=True)
    disk.run("os.remove('log'); shutil.rmtree(stores, ignore_errors=True)", stores=disk.stores)
    disk.finish()
    assert picture(disk.top) == before


@pytest.mark.parametrize("folder", ["old", "old/deep"])
def test_a_folder_that_the_user_renames_keeps_the_first_runs_result(disk, folder):
    disk.begin()
    disk.run("Path('old/deep/b').write_text('1'); pause()", lambda: os.rename(folder, "mine"))
    assert disk.run("") is None
    disk.finish()
    assert [each.read_text() for each in Path("mine").rglob("b")] == ["1"]


def test_two_closes_in_a_row_hide_no_later_write(disk):
    def append():
        time.sleep(0.06), disk.guard.others.read()
        Path("log").write_text("theirs")

    disk.begin(undo_all=True)
    disk.run("a, b = open('log', 'a'), open('log', 'a'); a.close(), b.close(); pause()", append)
    disk.finish()
    assert Path("log").read_text() == "theirs"


def test_a_write_that_inotify_does_not_report_stays(disk):
    os.link("log", "../elsewhere/log")
    disk.begin(undo_all=True)
    disk.run(
        "Path('log').write_text('1'); pause()",
        lambda: Path("../elsewhere/log").write_text("theirs"),
    )
    disk.finish()
    assert Path("log").read_text() == "theirs"
