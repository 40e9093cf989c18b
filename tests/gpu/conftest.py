"""These tests run on the machine's GPUs if it has any, and otherwise on two simulated ones.

In that case a module here is also imported where there is no GPU, to be collected. So it may
import CuPy and define kernels, but only its tests and fixtures may use a device.
"""

import importlib.util
from pathlib import Path

import pytest

from pytest_gpudet._devices.discovery import discover
from tests import simgpu
from tests.hardware import has_pytorch_for_cuda
from tests.project import Project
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
    if simgpu.simulated():
        return (yield)
    folder = HERE / "simulator" if discover().gpus else HERE
    relay = Relay([item for item in session.items if folder in item.path.parents])
    result = yield
    session.config.pluginmanager.register(relay)  # after pytest-gpudet, so as to be asked first
    return result


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    """Makes a project whose pytest sees the same GPUs as this one, and can `import kernels`."""

    def make():
        project = Project(tmp_path_factory.mktemp("gpu"))
        project.devices = "cuda"
        project.write((HERE / "kernels.py").read_text(), "kernels.py")
        return project

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="session")
def new_torch_project(new_project):
    """As `new_project`, for PyTorch: the real one on a GPU, and the stand-in on the simulator."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    if has_pytorch_for_cuda() == simgpu.simulated():
        pytest.skip("needs PyTorch's CUDA build on a GPU, or its CPU build on the simulator")

    def make():
        project = new_project()
        project.env |= {"SIMGPU_TORCH": "1", "SIMGPU_ORDER": "forward"}
        return project

    return make


@pytest.fixture
def torch_project(new_torch_project):
    return new_torch_project()


@pytest.fixture(scope="session")
def on_hardware():
    """For what the simulator cannot run: the CUDA kernels of PyTorch, Triton and JAX."""
    if simgpu.simulated() or not has_pytorch_for_cuda():
        pytest.skip("needs PyTorch's CUDA build on a GPU")


@pytest.fixture
def on_simulator():
    if not simgpu.simulated():
        pytest.skip("needs the simulator")


@pytest.fixture(scope="session")
def two_gpus():
    gpus = discover().gpus
    if len(gpus) < 2:
        pytest.skip(f"needs 2 GPUs, found {len(gpus)}")
    return gpus[:2]
