"""The `gpudet` fixture's value."""

import importlib
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from pytest_gpudet._assertions import record
from pytest_gpudet._devices.device import Device, current_device, gpu_number, synchronize
from pytest_gpudet._harness.config import marker
from pytest_gpudet._harness.session.state import Session
from pytest_gpudet._values import active

if TYPE_CHECKING:
    import numpy as np

_Value = TypeVar("_Value")


class Gpudet:
    """The `gpudet` fixture: the seed and the devices of one run of a test."""

    def __init__(self, seed: int, devices: tuple[Device, ...]) -> None:
        self.seed = seed
        self.devices = devices
        """The locked devices, with the current one first."""

    @cached_property
    def rng(self) -> "np.random.Generator":
        import numpy as np

        return np.random.default_rng(self.seed)

    @property
    def device(self) -> Device:
        """The current device."""
        return current_device() or (self.devices[0] if self.devices else Device(0))

    @property
    def xp(self) -> Any:
        """`cupy` on a GPU, `numpy` on a CPU device."""
        __tracebackhide__ = True
        try:
            return importlib.import_module("numpy" if gpu_number(self.device) is None else "cupy")
        except ModuleNotFoundError as error:
            error.add_note(
                f"gpudet.xp on {self.device} needs CuPy. Install the extra cuda12 or cuda13 of "
                "pytest-gpudet, or run with --gpudet-devices=cpu."
            )
            raise

    def record(self, name: str, value: _Value) -> _Value:
        """Record a value that must have the same bits in every run, and return it."""
        __tracebackhide__ = True
        return record(name, value)

    def __repr__(self) -> str:
        return f"<gpudet seed={self.seed} devices={list(self.devices)}>"


def lease_late(stack: ExitStack, session: Session, item: pytest.Item) -> Gpudet:
    """Lock a device for a test that requests the fixture dynamically, while it runs."""
    run = active.run
    if run is not None and (run.devices or item.get_closest_marker(marker.NAME)):
        return Gpudet(run.seed, run.devices)
    devices = session.devices.choose(1)
    stack.enter_context(session.devices.lease(devices, item.nodeid, lambda status: None))
    stack.enter_context(devices[0])
    stack.callback(synchronize, devices)
    return Gpudet(run.seed if run else session.seed_for(session.names.of(item)), tuple(devices))
