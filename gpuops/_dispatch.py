"""Choose the backend that computes on a device."""

import functools

from gpuops import _numpy
from gpuops._backend import Backend


@functools.cache
def backend_for(device: str) -> Backend:
    """Return the backend of "cpu" or "cuda:N". Only a GPU's imports CuPy."""
    if device == "cpu":
        return _numpy
    try:
        from gpuops import _cuda
    except ModuleNotFoundError as error:
        error.add_note(f"{device} needs CuPy: install pytest-gpudet[cuda12] or [cuda13]")
        raise
    return _cuda
