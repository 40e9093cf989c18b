"""Make each xdist worker's assigned ("home") GPU its `cuda:0`, by rotating CUDA_VISIBLE_DEVICES.

CUDA reads that variable once as it starts, which a conftest may trigger. So this is decided before
collection, and must not disturb a suite that assigns GPUs to its workers by itself.
"""

import os
import re
from pathlib import Path

import pytest

from pytest_gpudet._harness.config.options import Options

_HOME = "GPUDET_HOME"  # which worker rotated the variable, and to what
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ASKS = rb"gpudet|mark\.deterministic"


def worker_number() -> int:
    digits = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    return int(digits) if digits.isdecimal() else 0


def home_is_first() -> bool:
    """Whether `cuda:0` is this worker's home. A conftest may have set the variable since."""
    return _VISIBLE in os.environ and os.environ.get(_HOME) == _note(os.environ[_VISIBLE])


def _note(visible: str) -> str:
    names = ("PYTEST_XDIST_TESTRUNUID", "PYTEST_XDIST_WORKER")
    return " ".join([*(os.environ.get(name, "") for name in names), visible])


def move_home(config: pytest.Config, options: Options) -> str | None:
    """Make the worker's home GPU its first. Returns CUDA_VISIBLE_DEVICES, if that was rotated."""
    from pytest_gpudet._devices.discovery import visible_from

    if options.devices.startswith("cpu") or home_is_first():
        return None
    visible = visible_from(worker_number())
    if visible is None or not (options.lock or _mentions_us(config)):
        return None
    if _VISIBLE in os.environ:
        os.environ[_VISIBLE] = visible
    else:  # CUDA sees this and `os.environ` does not, so a conftest's `setdefault` still wins
        os.putenv(_VISIBLE, visible)
    return visible


def settle_home(visible: str) -> dict[str, str]:
    """Settle the home GPU, once the conftests have run. Returns the variables that were set."""
    if os.environ.get(_VISIBLE, visible) != visible:
        return {}
    settled = {_VISIBLE: visible, _HOME: _note(visible)}
    os.environ.update(settled)
    return settled


def _mentions_us(config: pytest.Config) -> bool:
    """Return True if the text of the suite's files suggests that a test may lock a device."""
    given = config.known_args_namespace
    if getattr(given, "pyargs", False):
        return True
    start = config.invocation_params.dir
    # Until the conftests have added their flags, a flag's value may be mistaken for a path.
    named = [start / each.partition("::")[0] for each in given.file_or_dir or ()]
    roots = {each if each.is_dir() else each.parent for each in named if each.exists()} or {start}
    files = [folder / "conftest.py" for root in roots for folder in root.parents]
    return any(map(_may_ask, files)) or any(_asks_within(root) for root in roots)


def _asks_within(root: Path) -> bool:
    for folder, folders, files in os.walk(root):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [] if is_environment else [each for each in folders if each[0] != "."]
        if any(_may_ask(Path(folder, name)) for name in files if name.endswith(".py")):
            return True
    return False


def _may_ask(file: Path) -> bool:
    try:
        return re.search(_ASKS, file.read_bytes()) is not None
    except OSError:
        return False
