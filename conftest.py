import pytest

pytest.register_assert_rewrite("tests.project")

from tests.project import Project  # noqa: E402

pytest_plugins = ["pytester", "tests.skipped"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
