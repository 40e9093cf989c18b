"""What a CUDA build has in `torch._C`."""

import sys
from types import SimpleNamespace
from typing import Any

from ..api import runtime
from ..machine import machine
from ..memory import HOST
from . import memory, streams
from .calls import cuda_call


def _start() -> None:
    from .generators import Generator

    generators = tuple(Generator() for _ in range(runtime.getDeviceCount()))
    sys.modules["torch"].cuda.default_generators = generators


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    sys.modules["torch"].cuda.init()
    previous, machine.current.device = machine.current.device, index
    return previous


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    streams.current.streams[device_index] = stream_id
    _exchange_device(device_index)


def _sleep(cycles: int) -> None:
    machine.submit(streams.current_stream(), lambda: None, slow=True)


def properties(device: int) -> Any:
    found = runtime.getDeviceProperties(device)
    return SimpleNamespace(
        name=found["name"].decode(),
        major=found["major"],
        minor=found["minor"],
        multi_processor_count=found["multiProcessorCount"],
    )


BINDINGS = {
    "_CudaStreamBase": streams.stream_base(sys.modules["torch._C"]),
    "_CudaEventBase": streams.EventBase,
    "_CUDAGraph": streams.GraphBase,
    "_graph_pool_handle": lambda: (1, 0),
    "_cuda_init": _start,
    "_cuda_getDeviceCount": runtime.getDeviceCount,
    "_cuda_getDevice": lambda: machine.current.device,
    "_cuda_setDevice": _exchange_device,
    "_cuda_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice": _exchange_device,
    "_cuda_synchronize": cuda_call(runtime.deviceSynchronize),
    "_cuda_getCurrentStream": lambda i: (streams.current.streams.get(i, 0), i, streams.CUDA),
    "_cuda_getCurrentRawStream": lambda index: streams.current.streams.get(index, 0),
    "_cuda_getDefaultStream": lambda index: (0, index, streams.CUDA),
    "_cuda_setStream": _set_stream,
    "_cuda_isCurrentStreamCapturing": streams.capturing,
    "_cuda_sleep": cuda_call(_sleep),
    "_cuda_emptyCache": cuda_call(lambda: memory.empty_cache(pinned=False)),
    "_host_emptyCache": cuda_call(lambda: memory.empty_cache(pinned=True)),
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_memorySnapshot": lambda which: {"segments": list(memory.snapshot())},
    "_cuda_memoryStats": memory.statistics,
    "_cuda_hostMemoryStats": lambda: memory.statistics(HOST),
}
