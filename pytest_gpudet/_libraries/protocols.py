"""Arrays of any library, through `__cuda_array_interface__` or `__dlpack__`."""

import ctypes
import sys
from typing import Any

from pytest_gpudet._libraries.adapter import Parts, Unreadable
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._libraries.cuda.graphs import require_no_capture

_HOST_DEVICES = (1, 3)  # DLPack's ordinary and pinned host memory


def unpack(value: Any) -> Parts | None:
    """Read an array that no adapter has taken, through DLPack or the CUDA array interface."""
    if hasattr(type(value), "__dlpack__") and _is_on_host(value):
        import numpy as np

        array = np.from_dlpack(value)
    elif (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        require_no_capture()
        cupy = sys.modules.get("cupy")  # PyTorch would abort the process on a negative stride
        array = _through_the_driver(interface) if cupy is None else cupy.asarray(value)
    elif hasattr(type(value), "__dlpack__"):
        if (array := _through_a_library(value)) is None:
            raise Unreadable("it is on a GPU, and reading it there takes CuPy or PyTorch")
    else:
        return None
    return Parts([("", array)])


def _is_on_host(value: Any) -> bool:
    return not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _HOST_DEVICES


def _through_a_library(value: object) -> Any:
    """Read it through a GPU library that the suite has already imported."""
    if (cupy := sys.modules.get("cupy")) is not None:
        return cupy.from_dlpack(value)
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        return torch.from_dlpack(value)
    return None


def _through_the_driver(interface: dict[str, Any]) -> Any:
    import numpy as np

    from pytest_gpudet._libraries.numpy.views import reach

    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if 0 in shape:
        return np.empty(shape, dtype)
    dense = np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, [0] * len(shape))
    strides = interface.get("strides") or np.empty_like(dense, order="C").strides
    low, high = reach(shape, strides, dtype.itemsize)
    memory = ctypes.create_string_buffer(high - low)
    driver.read(memory, interface["data"][0] + low)
    return np.ndarray(shape, dtype, memoryview(memory), -low, strides)
