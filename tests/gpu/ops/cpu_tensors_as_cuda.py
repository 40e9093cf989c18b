"""Send PyTorch's CPU tensors through the CUDA code of `gpuops.torch`, on the simulator.

PyTorch cannot use a simulated GPU. But that GPU's memory is the host's, so it can work on real
tensors, from PyTorch's real allocator, through real DLPack capsules. What stays untested is
PyTorch's CUDA side: its streams, its caching allocator and its autograd threads.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import cupy
import pytest
import torch

from gpuops.torch import _bridge, _gpu
from tests import simgpu
from tests.simgpu.memory import Allocation

_DL_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextlib.contextmanager
def cpu_tensors_as_cuda(stream=0):
    """`stream` is the handle that PyTorch's current stream seems to have."""
    number, memory = cupy.cuda.Device().id, simgpu.running_machine().memory
    everything = Allocation(0, 2**63, number)

    def to_dlpack(tensor):
        capsule = torch.utils.dlpack.to_dlpack(tensor)
        device = _capsule_pointer(capsule, b"dltensor") + 8  # after the data pointer
        (ctypes.c_int32 * 2).from_address(device)[:] = _DL_CUDA, number
        return capsule

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "reachable_from", lambda device: [everything])
        patch.setattr(memory, "find", lambda address: everything)
        patch.setattr(_gpu, "to_dlpack", to_dlpack)
        patch.setattr(_bridge, "device_of", lambda tensor: f"cuda:{number}")
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream))
        yield "cpu"
