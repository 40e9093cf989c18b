"""What must happen before the first conftest is imported."""

import os
import sys
from typing import TYPE_CHECKING

import pytest

from pytest_gpudet._harness import compat
from pytest_gpudet._harness.config.options import read_options
from pytest_gpudet._libraries import registry
from pytest_gpudet._seeding.generators import WatchedStreams
from pytest_gpudet._seeding.seeds import fresh_seed

if TYPE_CHECKING:
    from pytest_gpudet._harness.runners.child import Child

REQUEST = "GPUDET_REQUEST"  # the folder through which a parent talks to its fresh process
_HOME = "GPUDET_HOME"  # which worker turned CUDA_VISIBLE_DEVICES round, and to what
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_KEY = pytest.StashKey["Startup"]()


class Startup:
    def __init__(self, config: pytest.Config) -> None:
        self.child: Child | None = None
        if folder := os.environ.pop(REQUEST, None):
            from pytest_gpudet._harness.runners import child

            self.child = child.Child(config, folder)
        elif "PYTEST_XDIST_WORKER" in os.environ:
            _move_home(config)
        # Fresh processes start from these, and not from what tests have made of them.
        self.environ = dict(os.environ)
        self.path = list(sys.path)
        self.flag_groups = compat.flag_groups(config)  # as yet without the conftests' flags
        self.streams = WatchedStreams(registry, fresh_seed(), importing=True)
        """Until the first test, to learn which generators the conftests seed."""
        config.add_cleanup(self.streams.close)


def startup(config: pytest.Config) -> Startup:
    if _KEY not in config.stash:
        config.stash[_KEY] = Startup(config)
    return config.stash[_KEY]


def worker_number() -> int:
    digits = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    return int(digits) if digits.isdecimal() else 0


def home_is_first() -> bool:
    """Whether `cuda:0` is this worker's home. A conftest may have set the variable since."""
    return _VISIBLE in os.environ and os.environ.get(_HOME) == _home_note()


def _home_note() -> str:
    names = ("PYTEST_XDIST_TESTRUNUID", "PYTEST_XDIST_WORKER", _VISIBLE)
    return " ".join(os.environ.get(name, "") for name in names)


def _move_home(config: pytest.Config) -> None:
    """CUDA reads the variable once, as it starts, which a conftest may make it do."""
    from pytest_gpudet._devices.discovery import visible_from

    mode = read_options(config, config.known_args_namespace).devices
    if mode.startswith("cpu") or home_is_first():
        return
    if visible := visible_from(worker_number()):
        os.environ[_VISIBLE] = visible
        os.environ[_HOME] = _home_note()
