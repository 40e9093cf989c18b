"""--gpudet-known, and the file that people edit."""

import pytest

from pytest_gpudet._harness.config import known

SUITE = """
    import itertools, os, pytest
    steps = itertools.count()
    @pytest.mark.parametrize("name", ["a#b", "c # d]", "é"])
    def test_varies(name): return next(steps)
    runs = itertools.count()
    def test_breaks():
        run = next(runs)
        assert run < int(os.environ.get("LIMIT", 99))
        return run
    def test_steady(): return 1
    def test_new(): return next(steps) * len(os.environ.get("NEW", ""))
"""
FLAGS = "--gpudet-repeat=3", "--gpudet-known=known.txt"


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_known_offenders_are_green_and_anything_new_is_red(project, workers):
    project.write(SUITE)
    project.write("# mine\ntest_it.py::test_steady  # once\nother.py::test_x", "known.txt")
    project.run(*FLAGS, *workers, "--gpudet-known-update").expect(1, "added 4 tests")
    text = project.read("known.txt")
    assert text.startswith("# mine\ntest_it.py::test_steady  # once\nother.py::test_x\n")
    assert "test_it.py::test_varies[a#b]  # nondeterministic\n" in text

    result = project.run(*FLAGS, *workers, "--gpudet-diagnose", "--gpudet-known-update")
    result.expect(0, "4 xfailed", "no longer differed:\n  test_it.py::test_steady\n")
    assert not any(each["same_seed"] for each in result.tests.values())
    assert project.read("known.txt") == text
    project.run(*FLAGS, *workers, env={"NEW": "1"}).expect(1, "1 failed")
    project.run(*FLAGS, *workers, env={"LIMIT": "2"}).expect(1, "assert 2 < 2", "1 failed")


def test_an_update_notes_the_cause_and_the_culprit(project):
    project.write("import os\ndef test_it(): return os.urandom(8)")
    project.run(*FLAGS, "--gpudet-diagnose", "--gpudet-known-update").expect(1)
    assert "test_it  # unseeded-entropy, from test_it.py:2\n" in project.read("known.txt")


def test_two_updates_at_once_keep_both(project):
    project.write(SUITE)
    jobs = [project.start(*FLAGS, "--gpudet-known-update", "-k", x) for x in ("varies", "breaks")]
    assert [job.communicate() and job.returncode for job in jobs] == [1, 1]
    project.run(*FLAGS).expect(0)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_file_as_people_save_it(tmp_path, mark, newline):
    lines = ["a.py::t[x#y]", "", " \t./b.py::t \xa0# c.py::t", "#d.py::t", "e\\f.py::t[1 # 2]#why"]
    (path := tmp_path / "known.txt").write_bytes(saved := (mark + newline.join(lines)).encode())
    assert known.update(path, {"a.py::t[x#y]": "", "g.py::t": "two\nlines"}) == 1
    assert path.read_bytes() == saved + f"{newline}g.py::t  # two lines{newline}".encode()
    listed = known.Known(known.read(path))
    assert all(x in listed for x in ("a.py::t[x#y]", "b.py::t", "e/f.py::t[1 # 2]", "g.py::t"))
    assert not any(x in listed for x in ("a.py::t", "b.py::t[1]", "c.py::t", "d.py::t"))


def test_a_file_that_cannot_be_used_is_a_usage_error_and_is_left_alone(project):
    project.run("--gpudet-known-update").expect(4, "needs --gpudet-known=FILE")
    project.run(*FLAGS).expect(4, "does not exist")
    (project.path / "known.txt").write_bytes(saved := "test_it.py::test".encode("utf-16"))
    project.run(*FLAGS, "--gpudet-known-update").expect(4, "is not UTF-8")
    project.run(*FLAGS, "--gpudet-html=known.txt").expect(4, "would overwrite")
    assert (project.path / "known.txt").read_bytes() == saved


def test_an_update_leaves_a_file_that_is_no_list_of_tests(project):
    source = "import os\ndef test_it(): return os.urandom(8)[::2]\n"
    project.write(source)
    flags = "--gpudet-repeat=3", "--gpudet-known-update", "--gpudet-known", "test_it.py"
    project.run(*flags).expect(4, "is not a list of tests")
    assert project.read("test_it.py") == source
