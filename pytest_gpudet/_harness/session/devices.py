"""The devices of this process: which there are, which a test gets, and whether they still work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from pytest_gpudet._devices.device import Device, lock_key, release_memory, synchronize
from pytest_gpudet._devices.discovery import Discovery, discover
from pytest_gpudet._harness.config.home import home_is_first, worker_number
from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._values.phrases import counted

if TYPE_CHECKING:
    from pytest_gpudet._devices.leases import Leases


class TooFewDevices(Exception):
    pass


class Devices:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.broken: str | None = None  # why the GPU can no longer be used

    @cached_property
    def discovery(self) -> Discovery:
        """Discover the GPUs as late as possible, since a conftest may set CUDA_VISIBLE_DEVICES."""
        return Discovery() if self._options.devices.startswith("cpu") else discover()

    @cached_property
    def pool(self) -> list[Device]:
        """The devices that tests lock. If it is empty, tests get any number of CPU devices."""
        if gpus := self.discovery.gpus:
            return [Device(index, gpu.uuid) for index, gpu in enumerate(gpus)]
        return [Device(index) for index in range(int(self._options.devices[4:] or 0))]

    def describe(self) -> str:
        if gpus := self.discovery.gpus:
            names = ", ".join(dict.fromkeys(gpu.name for gpu in gpus))
            return f"{counted(len(gpus), 'GPU')} ({names})"
        why = self.discovery.problem or f"--gpudet-devices={self._options.devices}"
        return f"CPU devices, not a GPU ({why})"

    def choose(self, count: int) -> list[Device]:
        """Return the worker's home device, and those after it."""
        if count == 0 or not self.pool:
            return [Device(index) for index in range(count)]
        pool, on_gpus = self.pool, bool(self.discovery.gpus)
        if count > len(pool):
            kind = "GPUs" if on_gpus else "CPU devices"
            raise TooFewDevices(f"needs {count} {kind}, found {len(pool)}")
        home = 0 if on_gpus and home_is_first() else worker_number() % len(pool)
        ordered = pool[home:] + pool[:home]
        # A pytest that a lock holder started would otherwise wait while that holder's device is
        # idle.
        lent = self._leases.lent_keys()
        return sorted(ordered, key=lambda device: lock_key(device) not in lent)[:count]

    @contextmanager
    def lease(
        self, devices: Sequence[Device], holder: str, waiting: Callable[[str], None]
    ) -> Iterator[None]:
        if not devices or not self.pool or self._options.lock == ("none",):
            yield
            return
        names = {lock_key(device): str(device) for device in devices}
        if worker := os.environ.get("PYTEST_XDIST_WORKER"):
            holder += f" on {worker}"

        def hand_over() -> None:
            if not self.broken:
                release_memory(devices)

        with self._leases.hold(names, holder, waiting, hand_over):
            yield

    @cached_property
    def _leases(self) -> "Leases":
        from pytest_gpudet._devices.leases import Leases

        return Leases(self._options.lock_dir, self._options.lock_timeout)

    def check(self, devices: Sequence[Device], blame: str) -> None:
        """Check for a sticky CUDA error, as after an illegal address."""
        if self.broken:
            return
        for _ in range(2):  # an error that does not stick is raised only once
            try:
                synchronize(devices)
                return
            except RuntimeError as error:
                problem = str(error).partition("\n")[0]
        self.broken = (
            f"CUDA is unusable in this process since {blame} ({problem}). "
            "Only a new process can use the GPU again."
        )

    def close(self) -> None:
        if "_leases" in vars(self):
            self._leases.close()
