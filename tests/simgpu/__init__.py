"""Simulated GPUs, on which the unmodified CuPy wheel runs the PTX that NVRTC really emits.

    python -m tests.simgpu [--gpus N] [--order forward|reverse|shuffle] -- COMMAND...

Tests in tests/gpu need nothing from here to get GPUs. A test elsewhere runs a project on them so:

    project.devices = "cuda"
    project.run(under=gpu_command())

docs/gpu-testing.md says how it works, and what it cannot show.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .machine import Activity, Machine

NAME = "Simulated GPU"  # as in libcuda.cpp
_ROOT = Path(__file__).absolute().parents[2]


def simulated() -> bool:
    """Whether this process runs on the simulator."""
    return "SIMGPU_GPUS" in os.environ


def unavailable() -> str | None:
    """Why the simulator cannot run here."""
    if sys.platform != "linux":
        return "the GPU simulator needs Linux"
    if not shutil.which("g++"):
        return "the GPU simulator needs g++"
    if not importlib.util.find_spec("cupy"):
        return "the GPU simulator needs CuPy: install the `test` extra"
    return None


def give_up(reason: str) -> None:
    """Skip the calling test. In CI fail it, lest the GPU code go untested unnoticed."""
    import pytest

    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"CI may not skip the GPU tests, but {reason}", pytrace=False)
    pytest.skip(reason)


def simulator_command(gpus: int = 2, order: str = "shuffle") -> list[str]:
    """What to put before a command, in any folder, to run it on the simulator."""
    if reason := unavailable():
        give_up(reason)
    start = f"import sys; sys.path[0] = {str(_ROOT)!r}; import tests.simgpu.__main__ as m; m.main()"
    launcher = ["env", "-u", "CUDA_VISIBLE_DEVICES", "-u", "PYTHONSAFEPATH", sys.executable]
    return [*launcher, "-c", start, f"--gpus={gpus}", f"--order={order}", "--"]


def gpu_command(gpus: int = 2, order: str = "shuffle") -> list[str]:
    """As `simulator_command`, but nothing where there are that many real GPUs."""
    from pytest_gpudet._devices.discovery import discover

    if simulated() or len(discover().gpus) < gpus:
        return simulator_command(gpus, order)
    return []


def running_machine() -> "Machine":
    """The one that CuPy uses, which sitecustomize.py loads as `simgpu` and not `tests.simgpu`."""
    machine: Machine = importlib.import_module("simgpu.machine").machine
    return machine


@contextmanager
def activity() -> "Iterator[list[Activity]]":
    """Collects the block's launches, waits and copies to the host. Only on the simulator."""
    observers = running_machine().observers
    seen: list[Activity] = []
    observers.append(seen)
    try:
        yield seen
    finally:
        observers.pop()


@contextmanager
def assert_no_waiting() -> Iterator[None]:
    """Fails if the block waits for a device or copies to the host. Only on the simulator."""
    with activity() as seen:
        yield
    if found := [f"{each.kind} ({each.name})" for each in seen if each.kind != "launch"]:
        raise AssertionError(f"expected only launches, got: {', '.join(found)}")
