"""Another process of ours builds a suite's fixtures again, and leaves its files as they were."""

import pytest

from tests.files.disk import picture

FIXTURES = {
    "copied": """
        shutil.copy("settings", "backup")
        Path("settings").write_text("test")
        yield
        shutil.copy("backup", "settings")
    """,
    "renamed": """
        os.rename("settings", "backup")
        Path("settings").write_text("test")
        yield
        os.remove("settings")
        os.rename("backup", "settings")
    """,
    "by hand": """
        Path("backup").write_text(Path("settings").read_text())
        Path("settings").write_text("test")
        yield
        Path("settings").write_text(Path("backup").read_text())
    """,
    "in memory": """
        original = Path("settings").read_text()
        Path("settings").write_text("test")
        yield
        Path("settings").write_text(original)
    """,
    "folder": """
        shutil.rmtree("work", ignore_errors=True)
        os.makedirs("work/deep")
        Path("work/deep/settings").write_text("test")
        yield "work/deep/settings"
        shutil.rmtree("work")
    """,
    "temporary": """
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "settings").write_text("test")
            yield f"{folder}/settings"
    """,
}
SUITE = """
    import os, shutil, tempfile, pytest
    from pathlib import Path

    @pytest.fixture(scope={scope!r})
    def settings():{fixture}
    @pytest.mark.parametrize("is_right", [True, False, True])
    def test_it(settings, is_right):
        assert Path(settings or "settings").read_text() == "test"
        assert is_right
"""


def plain_and_audited(project):
    found = []
    for flags in [], ["--gpudet-audit"]:
        for name in "backup", "results":
            (project.path / name).unlink(missing_ok=True)
        project.write("precious", "settings")
        result = project.run("-pno:cacheprovider", *flags, env={"PYTHONDONTWRITEBYTECODE": "1"})
        result.expect(1, "1 failed, 2 passed")
        found.append(picture(project.path, times=False))
    assert not list((project.path.parent / "state").glob("gpudet/*"))
    return found


@pytest.mark.parametrize(
    ("name", "scope"), [*((each, "session") for each in FIXTURES), ("copied", "function")]
)
def test_the_files_end_as_after_a_plain_run(project, name, scope):
    project.write(SUITE.format(fixture=FIXTURES[name], scope=scope))
    plain, audited = plain_and_audited(project)
    assert audited == plain
    assert project.read("settings") == "precious"


def test_what_a_hook_writes_as_the_session_ends_is_the_first_processs(project):
    project.write(SUITE.format(fixture=FIXTURES["copied"], scope="module"))
    hook = """
        def pytest_sessionfinish(session):
            with open("results", "w") as file:
                print(session.testsfailed, file=file)
    """
    project.write(hook, "conftest.py")
    plain, audited = plain_and_audited(project)
    assert audited == plain


def test_a_process_that_dies_has_its_files_put_back_too(project):
    suite = SUITE.format(fixture=FIXTURES["renamed"], scope="session")
    dies = "        assert os.environ['PYTHONHASHSEED'] == '7' or os._exit(3)\n"
    project.write(suite + dies)
    project.write("precious", "settings")
    project.run("--gpudet-audit", "-k", "True0", env={"PYTHONHASHSEED": "7"}).expect(0, "1 passed")
    assert project.read("settings") == "precious"


def test_a_backup_survives_a_fixture_that_is_built_for_each_module(project):
    fixture = """
        shutil.copy("settings", "backup")
        Path("settings").write_text("test")
        yield
        with contextlib.suppress(FileNotFoundError):
            os.replace("backup", "settings")
    """
    suite = SUITE.format(fixture=fixture, scope="module").replace("os,", "contextlib, os,")
    for name in "test_a.py", "test_b.py":
        project.write(suite, name)
    project.write("precious", "settings")
    project.run("--gpudet-audit", "-k", "True").expect(0, "4 passed")
    assert project.read("settings") == "precious"


def test_what_is_built_anew_is_not_mixed_with_what_was_there(project):
    project.write(
        """
        import json, os, shutil, uuid, pytest
        from pathlib import Path
        Path("words").write_text(json.dumps(words := list(set("abcdefghijk"))))

        @pytest.fixture(scope="session")
        def parts():
            shutil.rmtree("parts", ignore_errors=True)
            os.mkdir("parts")
            Path("parts", name := uuid.uuid4().hex).write_text("part")
            shutil.copyfile("template", "index")
            Path("index").write_text(name)

        def test_words(): assert json.loads(Path("words").read_text()) == words
        @pytest.mark.parametrize("n", range(2))
        def test_parts(parts, n): assert os.listdir("parts") == [Path("index").read_text()]
        """
    )
    project.write("empty", "template")
    assert "could not run" not in project.run("--gpudet-audit").expect(0, "3 passed").output
