"""Calls into the simulator, with PyTorch's errors."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import Status
from ..machine import machine

_MESSAGES = {
    Status.ASSERT: "device-side assert triggered",
    Status.DEVICES_UNAVAILABLE: "CUDA-capable device(s) is/are busy or unavailable",
    Status.NOT_WHILE_CAPTURING: "operation not permitted when stream is capturing",
    Status.CAPTURE_INVALIDATED: "operation failed due to a previous error during capture",
}


@contextmanager
def device_guard(index: int) -> Iterator[None]:
    previous, machine.current.device = machine.current.device, index
    try:
        yield
    finally:
        machine.current.device = previous


def cuda_call(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with machine.lock:
                return function(*args, **kwargs)
        except RuntimeError as error:
            if (status := getattr(error, "status", None)) is None:
                raise
            message = f"CUDA error: {_MESSAGES.get(status, status)}"
            raise sys.modules["torch"].AcceleratorError(message) from error

    return call
