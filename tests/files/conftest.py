import pytest

from tests.files.disk import Disk


@pytest.fixture
def disk(tmp_path, monkeypatch):
    made = Disk(tmp_path, monkeypatch)
    yield made
    if made.guard:
        made.finish()
