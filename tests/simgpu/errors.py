"""What the simulator raises."""

import sys
from enum import IntEnum
from typing import Any


class Unsupported(Exception):
    """Not a RuntimeError, which code under test might take for one of CUDA's."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the GPU simulator cannot run {what}")


class Status(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    DEVICES_UNAVAILABLE = 46
    INVALID_DEVICE = 101
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ASSERT = 710
    NOT_WHILE_CAPTURING = 900
    CAPTURE_INVALIDATED = 901


class CudaError(RuntimeError):
    """What is raised where CuPy is not loaded."""

    def __init__(self, status: int) -> None:
        super().__init__(f"CUDA error {status}")
        self.status = status


def cupy_runtime() -> Any:
    """Looked up, not imported: the simulator loads while this module is being imported."""
    return sys.modules["cupy_backends.cuda.api.runtime"]


def cuda_error(status: int, note: str = "") -> Exception:
    """The exception that CuPy raises for this status."""
    kind = cupy_runtime().CUDARuntimeError if "cupy" in sys.modules else CudaError
    error: Exception = kind(int(status))
    if note:
        error.add_note(f"simulator: {note}")
    return error
