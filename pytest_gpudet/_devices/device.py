"""One GPU or CPU device, as a test is given it."""

import threading
from collections.abc import Sequence

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.loading import Overlay


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Device, Overlay | None]] = []


_entered = _Entered()


class Device:
    """`str()` gives `cuda:0` or `cpu:0`, and `with device:` makes it current."""

    def __init__(self, index: int, uuid: str | None = None) -> None:
        self._name = f"{'cuda' if uuid else 'cpu'}:{index}"
        self._gpu = index if uuid else None
        self._key = uuid or f"cpu-{index}"

    def __repr__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __enter__(self) -> "Device":
        gpu, overlay = self._gpu, None
        if gpu is not None:
            overlay = registry.overlay(f"make {self} current in", lambda each: each.use_gpu(gpu))
        _entered.stack.append((self, overlay))
        return self

    def __exit__(self, *exception: object) -> None:
        if overlay := _entered.stack.pop()[1]:
            overlay.close()


# These are functions because every attribute of `Device` is public.


def current_device() -> Device | None:
    return _entered.stack[-1][0] if _entered.stack else None


def gpu_number(device: Device) -> int | None:
    return device._gpu


def lock_key(device: Device) -> str:
    return device._key


def gpu_numbers(devices: Sequence[Device]) -> list[int]:
    return [device._gpu for device in devices if device._gpu is not None]


def synchronize(devices: Sequence[Device]) -> None:
    """Wait for the devices, so that an asynchronous error is raised in the test that caused it."""
    __tracebackhide__ = True
    gpus = gpu_numbers(devices) if devices else ()
    for library in registry.loaded():
        try:
            library.synchronize(gpus)
        except Exception as error:
            if not problems.is_cuda_error(error):
                problems.note(f"wait for {library}", error)
            elif not problems.is_shortage(error):  # else it has no context there, and so no work
                raise


def release_memory(devices: Sequence[Device]) -> None:
    """Free the libraries' cached GPU memory, so that another process can use it."""
    gpus = gpu_numbers(devices)
    registry.each("free the memory cached by", lambda library: library.release_memory(gpus))
