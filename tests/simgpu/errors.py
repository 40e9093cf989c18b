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
    INVALID_DEVICE = 101
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    NOT_WHILE_CAPTURING = 900


def cupy_runtime() -> Any:
    """Looked up, not imported: the simulator loads while this module is being imported."""
    return sys.modules["cupy_backends.cuda.api.runtime"]


def cuda_error(status: int, note: str = "") -> Exception:
    """The exception that CuPy raises for this status."""
    error: Exception = cupy_runtime().CUDARuntimeError(int(status))
    if note:
        error.add_note(f"simulator: {note}")
    return error
