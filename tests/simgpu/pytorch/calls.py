"""Calls into the simulator, with PyTorch's errors."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..errors import Status
from ..machine import machine

_MESSAGES = {
    Status.ASSERT: "device-side assert triggered",
    Status.DEVICES_UNAVAILABLE: "CUDA-capable device(s) is/are busy or unavailable",
    Status.NOT_WHILE_CAPTURING: "operation not permitted when stream is capturing",
    Status.CAPTURE_INVALIDATED: "operation failed due to a previous error during capture",
}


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
