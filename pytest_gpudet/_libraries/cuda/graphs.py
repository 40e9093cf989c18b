"""CUDA graph captures, which any library's wait for the device would break."""

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Unreadable


def require_no_capture() -> None:
    """Before reading an array on a GPU."""
    if registry.capturing():
        raise Unreadable(
            "a CUDA graph is being captured, so its kernels have not run. Take the value after "
            "the graph has been launched"
        )
