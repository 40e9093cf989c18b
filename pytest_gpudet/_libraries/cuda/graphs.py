"""Track CUDA graph captures, which any synchronization would break."""

from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.adapter import Unreadable


def require_no_capture() -> None:
    """Raises if a graph is being captured, during which no array on a GPU can be read."""
    if registry.capturing():
        raise Unreadable(
            "a CUDA graph is being captured, so its kernels have not run. Take the value after "
            "the graph has been launched"
        )
