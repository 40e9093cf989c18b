"""Find the GPUs, without CuPy and without starting CUDA, which a later fork would not survive."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._libraries.cuda import driver

VISIBLE = "CUDA_VISIBLE_DEVICES"
_PATIENCE = 120  # seconds; a driver that is not kept loaded starts slowly on a large machine


class Gpu(NamedTuple):
    uuid: str
    name: str


class Discovery(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    cuda: str | None = None  # the newest version that the driver supports
    problem: str | None = None  # why there is no GPU


def has_driver() -> bool:
    try:
        driver.load()
    except OSError:
        return False
    return True


def discover() -> Discovery:
    """Return the GPUs that CUDA would show this process, in its order."""
    return _discover(os.environ.get(VISIBLE))


@functools.cache
def _discover(visible: str | None) -> Discovery:
    if not has_driver():
        return Discovery(problem="no NVIDIA driver is installed")
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py")), driver.NAME]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE, check=True)
        answer = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return Discovery(problem=f"the NVIDIA driver did not answer: {error}")
    if not answer.get("gpus"):
        problem = answer.get("problem", "the driver shows no GPU")
        return Discovery(problem=problem + ("" if visible is None else f", {VISIBLE}={visible!r}"))
    return Discovery(tuple(Gpu(*gpu) for gpu in answer["gpus"]), answer["cuda"])


def visible_from(worker: int) -> str | None:
    """Return a CUDA_VISIBLE_DEVICES with the same GPUs, in which the worker's home is `cuda:0`."""
    count = len(discover().gpus)
    if count < 2:
        return None
    given = os.environ.get(VISIBLE)
    # The user's own spelling is kept, for conftests that parse it.
    entries = given.split(",")[:count] if given else [str(index) for index in range(count)]
    home = worker % count
    return ",".join(entry.strip() for entry in entries[home:] + entries[:home])
