"""These tests run on the machine's GPUs if it has any, and otherwise on two simulated ones.

In that case a module here is also imported where there is no GPU, to be collected. So it may
import CuPy and define kernels, but only its tests and fixtures may use a device.
"""

import importlib.util
from pathlib import Path

import pytest

from pytest_gpudet._core.discovery import discover
from tests import simgpu
from tests.simgpu.relay import Relay

HERE = Path(__file__).parent


class WithoutCuPy(pytest.Module):
    def collect(self):
        simgpu.give_up("the GPU tests need CuPy: install the `test` extra")


def pytest_pycollect_makemodule(module_path, parent):
    if not importlib.util.find_spec("cupy"):
        return WithoutCuPy.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_finish(session):
    ours = [item for item in session.items if HERE in item.path.parents]
    relay = Relay(ours) if ours and not simgpu.simulated() and not discover().gpus else None
    result = yield
    if relay:  # last, so that it is asked first
        session.config.pluginmanager.register(relay)
    return result


@pytest.fixture
def project(project):
    """A project whose pytest sees the same GPUs as this one."""
    project.devices = "cuda"
    return project
