"""Code that a library writes to a temporary or cache folder is not the user's."""

import sys
from types import SimpleNamespace

import pytest

from pytest_gpudet._patching import ownership
from pytest_gpudet._patching.ownership import Owner, owner


@pytest.fixture(params=["TMPDIR", "XDG_CACHE_HOME"])
def scratch(request, monkeypatch):
    monkeypatch.setenv(request.param, "/scratch")
    monkeypatch.setattr(ownership, "_projects", set())
    yield "/scratch"
    owner.cache_clear()


def test_only_a_project_or_an_importable_module_there_is_the_users(scratch, monkeypatch):
    ownership.adopt(f"{scratch}/project/tests/test_it.py")
    imported = SimpleNamespace(__file__=f"{scratch}/editable/src/own/layers.py")
    monkeypatch.setitem(sys.modules, "own.layers", imported)
    for file in imported.__file__, f"{scratch}/project/src/loaded_by_path.py":
        assert owner(file) is Owner.USER
    for file in "own_Conv_propagate_x1y2.py", "torchinductor_me/ab/cabc.py":
        assert owner(f"{scratch}/{file}") is Owner.GENERATED


def test_a_checkout_in_a_temporary_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "old").mkdir()
    (tmp_path / "old").chmod(0o755)
    assert owner(str(tmp_path / "old/model.py")) is Owner.USER


def test_the_culprit_is_the_line_that_calls_generated_code(project):
    project.write("""
        import importlib.util, tempfile
        def generate():
            with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
                print("import os\\ndef draw(): return os.urandom(8)", file=file, flush=True)
                spec = importlib.util.spec_from_file_location("generated", file.name)
                spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module.draw
        draw = generate()
        def test_it():
            return draw()
    """)
    result = project.run("--gpudet-repeat=2", "--gpudet-diagnose")
    result.expect(1, "Cause: unseeded-entropy, from test_it.py:10")
