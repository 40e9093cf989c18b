import os
import signal

import pytest

pytest.register_assert_rewrite("tests.project")

from pytest_gpudet._libraries import problems  # noqa: E402
from tests.project import Project  # noqa: E402

pytest_plugins = ["pytester", "tests.skipped", "tests.slow"]

# Every core has a worker, so the threads of a native pool must not spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# A background job may start with these ignored, and the tests that send them would wait.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(autouse=True)
def own_errors(monkeypatch):
    """The plugin's own errors, which it shows as warnings. Any that are left here fail the test."""
    found = []
    monkeypatch.setattr(problems, "listener", found.append)
    yield found
    assert not [each for each in found if each.startswith("gpudet could not")]
