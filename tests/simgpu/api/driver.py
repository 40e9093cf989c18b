"""The functions of `cupy_backends.cuda.api.driver`, under CuPy's names."""

import ctypes

from ..errors import Status, Unsupported, cuda_error
from ..kernels import Kernel, Module
from ..machine import Activity, machine


def moduleLoadData(image: bytes) -> int:
    if image.startswith(b"\x7fELF"):
        raise Unsupported("a cubin")
    return machine.add(Module(image.rstrip(b"\0").decode(), machine.enter()))


moduleUnload = machine.remove


def moduleGetFunction(module: int, name: str) -> int:
    return machine.add(Kernel(machine.get(module, Module), name))


def moduleGetGlobal(module: int, name: str) -> int:
    loaded = machine.get(module, Module)
    if name not in loaded.offsets:
        raise cuda_error(Status.NOT_FOUND, f"no variable is named {name}")
    return loaded.globals + loaded.offsets[name]


def launchKernel(function: int, *launch: int) -> None:
    grid, block, (shared, stream, parameters, _) = launch[:3], launch[3:6], launch[6:]
    kernel, device = machine.get(function, Kernel), machine.enter()
    if not kernel.module.device == machine.stream(stream).device == device:
        note = f"{kernel.name} or its stream does not belong to device {device}"
        raise cuda_error(Status.INVALID_HANDLE, note)
    kernel.check(grid, block, shared)
    pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
    arguments = [ctypes.string_at(pointers[n], size) for n, size in enumerate(kernel.sizes)]
    machine.note(Activity("launch", kernel.name, device, stream))
    machine.submit(stream, lambda: kernel.run(grid, block, shared, arguments), slow=kernel.slow)
