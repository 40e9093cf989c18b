"""The functions of `cupy_backends.cuda.api.runtime`, under CuPy's names."""

import ctypes
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..capture import GLOBAL, Capture
from ..errors import Status, Unsupported, cuda_error, cupy_runtime
from ..kernels import MAX_SHARED, MAX_THREADS
from ..machine import Activity, machine
from ..memory import CAPACITY, HOST
from ..streams import Mark, Stream

CLOCK_KHZ = 1_000_000
_NON_BLOCKING = 1
_UNREGISTERED, _PINNED, _DEVICE = range(3)
_WARP, _PROCESSORS, _MAJOR, _MINOR = 32, 4, 8, 0
_ATTRIBUTES = {  # by cudaDeviceAttr
    1: MAX_THREADS,
    8: MAX_SHARED,
    10: _WARP,
    13: CLOCK_KHZ,
    16: _PROCESSORS,
    75: _MAJOR,
    76: _MINOR,
    88: False,  # pageable memory access
    100: False,  # ...through the host's page tables
    115: False,  # memory pools
}


# Devices


def driverGetVersion() -> int:
    version = ctypes.c_int()
    machine.libcuda.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def getDeviceCount() -> int:
    count = ctypes.c_int()
    machine.ask("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def getDevice() -> int:
    getDeviceCount()
    return machine.current.device


def setDevice(device: int) -> None:
    machine.current.device = machine.enter(device)


def _ensure_context() -> None:
    machine.enter()


def deviceGetAttribute(attribute: int, device: int) -> int:
    machine.ask("cuDeviceGet", ctypes.byref(ctypes.c_int()), device)
    if attribute not in _ATTRIBUTES:
        raise cuda_error(Status.INVALID_VALUE, f"device attribute {attribute} is not simulated")
    return _ATTRIBUTES[attribute]


def getDeviceProperties(device: int) -> dict[str, object]:
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    machine.ask("cuDeviceGetName", name, len(name), device)
    machine.ask("cuDeviceGetUuid_v2", uuid, device)
    return {
        "name": name.value,
        "uuid": uuid.raw,
        "totalGlobalMem": CAPACITY,
        "major": _MAJOR,
        "minor": _MINOR,
        "warpSize": _WARP,
        "multiProcessorCount": _PROCESSORS,
    }


def deviceGetPCIBusId(device: int) -> str:
    uuid = ctypes.create_string_buffer(16)
    machine.ask("cuDeviceGetUuid_v2", uuid, device)
    return f"0000:{uuid.raw[0]:02X}:00.0"


def deviceCanAccessPeer(device: int, peer: int) -> int:
    return 0


def deviceSynchronize() -> None:
    machine.wait_for_device("deviceSynchronize")


# Memory


def memGetInfo() -> tuple[int, int]:
    return machine.memory.available(machine.enter()), CAPACITY


def malloc(size: int) -> int:
    machine.unsafe_call("malloc")
    return machine.memory.allocate(size, machine.enter())


def hostAlloc(size: int, flags: int) -> int:
    machine.enter()
    return machine.memory.allocate(size, HOST)


def free(pointer: int) -> None:
    found = machine.memory.find(pointer)
    machine.wait_for_device("free", found.owner if found and found.owner != HOST else None)
    machine.memory.free(pointer)


freeHost = free


def pointerGetMemoryType(pointer: int) -> int:
    found = machine.memory.find(pointer)
    return _UNREGISTERED if found is None else _PINNED if found.owner == HOST else _DEVICE


def pointerGetAttributes(pointer: int) -> Any:
    found = machine.memory.find(pointer)
    device = max(found.owner, 0) if found else -2
    return cupy_runtime().PointerAttributes(device, pointer, 0, pointerGetMemoryType(pointer))


def memsetAsync(pointer: int, byte: int, size: int, stream: int) -> None:
    if size and not machine.memory.check(pointer, size):
        raise cuda_error(Status.INVALID_VALUE, f"{pointer:#x} is not device memory")
    machine.submit(stream, lambda: ctypes.memset(pointer, byte, size))


def memset(pointer: int, byte: int, size: int) -> None:
    memsetAsync(pointer, byte, size, 0)


def memcpyAsync(target: int, source: int, size: int, kind: int, stream: int) -> None:
    into, out_of = machine.memory.check(target, size), machine.memory.check(source, size)
    if into is None or into.owner == HOST:
        machine.note(Activity("copy to host", "memcpy", machine.enter(), stream))
    # Pageable memory is read before the call returns, and written before it returns too.
    data = source if out_of else ctypes.string_at(source, size)
    machine.submit(stream, lambda: ctypes.memmove(target, data, size))
    if into is None:
        machine.wait("memcpy", stream)


def memcpy(target: int, source: int, size: int, kind: int) -> None:
    memcpyAsync(target, source, size, kind, 0)
    if pointerGetMemoryType(target) != _DEVICE or pointerGetMemoryType(source) != _DEVICE:
        machine.wait("memcpy", 0)


def memcpyPeerAsync(target: int, to: int, source: int, from_: int, size: int, stream: int) -> None:
    memcpyAsync(target, source, size, 0, stream)


def memcpyPeer(target: int, to: int, source: int, from_: int, size: int) -> None:
    machine.streams.finish_device(from_)
    machine.streams.finish_device(to)
    memcpyAsync(target, source, size, 0, 0)


# Streams


def streamCreateWithFlags(flags: int = 0) -> int:
    return machine.add(Stream(machine.enter(), non_blocking=bool(flags & _NON_BLOCKING)))


def streamCreateWithPriority(flags: int, priority: int) -> int:
    return streamCreateWithFlags(flags)


def streamGetFlags(stream: int) -> int:
    return _NON_BLOCKING * machine.stream(stream).non_blocking


def streamGetPriority(stream: int) -> int:
    return 0


def streamSynchronize(stream: int) -> None:
    machine.wait("streamSynchronize", stream)


def streamQuery(stream: int) -> int:
    """Each query lets the work advance a step, so that a loop of them ends."""
    queried = machine.stream(stream)
    machine.unsafe_call("streamQuery", queried)
    machine.report_fault(queried.device)
    for each in [queried, *(machine.streams.ahead_of(queried) if queried.default else ())]:
        if each.queue:
            if not each.outlasts_query():
                each.step()
            return Status.NOT_READY
    return 0


streamCreate = streamCreateWithFlags
streamDestroy = eventDestroy = graphDestroy = graphExecDestroy = machine.remove


# Events


@dataclass
class _Event:
    device: int
    mark: Mark | None = None
    time: float | None = 0.0  # None while its stream has not got that far


def eventCreateWithFlags(flags: int = 0) -> int:
    return machine.add(_Event(machine.enter()))


eventCreate = eventCreateWithFlags


def eventRecord(event: int, stream: int) -> None:
    if streamIsCapturing(stream):
        raise Unsupported("an event in a captured graph")
    recorded = machine.get(event, _Event)
    recorded.time = None
    machine.submit(stream, lambda: setattr(recorded, "time", perf_counter()))
    recorded.mark = machine.stream(stream).mark()


def eventQuery(event: int) -> int:
    queried = machine.get(event, _Event)
    ready, mark = queried.time is not None, queried.mark
    if not (mark and mark.stalled and mark.stream.outlasts_query()):
        _reach(event)  # by the next query
    return 0 if ready else Status.NOT_READY


def eventSynchronize(event: int) -> None:
    machine.unsafe_call("eventSynchronize")
    machine.note(Activity("wait", "eventSynchronize", device := _reach(event).device))
    machine.report_fault(device)


def _reach(event: int) -> _Event:
    reached = machine.get(event, _Event)
    if reached.mark:
        reached.mark.finish()
    return reached


def eventElapsedTime(start: int, end: int) -> float:
    first, last = machine.get(start, _Event).time, machine.get(end, _Event).time
    if first is None or last is None:
        raise cuda_error(Status.NOT_READY)
    return 1000 * (last - first)


def streamWaitEvent(stream: int, event: int, flags: int = 0) -> None:
    if mark := machine.get(event, _Event).mark:
        machine.submit(stream, mark.finish, slow=mark.stalled)


# Graphs, each a list of work


def streamBeginCapture(stream: int, mode: int = GLOBAL) -> None:
    capturing = machine.stream(stream)
    capturing.capture = Capture(mode)
    machine.capturing.append(capturing)


def streamIsCapturing(stream: int) -> bool:
    return machine.stream(stream).capture is not None


def streamEndCapture(stream: int) -> int:
    capturing = machine.stream(stream)
    if (capture := capturing.capture) is None:
        raise cuda_error(Status.INVALID_VALUE, "the stream is not being captured")
    capturing.capture = None
    machine.capturing.remove(capturing)
    capture.check()
    return machine.add(capture.graph)


def graphInstantiate(graph: int) -> int:
    return machine.add(machine.get(graph, list))


def graphLaunch(graph: int, stream: int) -> None:
    for work in machine.get(graph, list):
        machine.submit(stream, work)
