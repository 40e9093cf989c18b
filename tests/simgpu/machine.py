"""The state of the simulated GPUs in this process."""

import ctypes
import itertools
import os
import threading
from typing import Any, NamedTuple, TypeVar

from . import schedule
from .capture import Capture, refuse
from .errors import Status, cuda_error
from .memory import Memory
from .streams import Stream, Streams, Work

_T = TypeVar("_T")
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread, which are all one here
_STREAM_MAKER = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_uint)


class Activity(NamedTuple):
    kind: str  # "launch", "wait" or "copy to host"
    name: str  # the kernel's, or the CUDA function's
    device: int
    stream: int = 0


class Fault(NamedTuple):
    status: int
    note: str


class _PerThread(threading.local):
    device = 0


class Machine:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.memory = Memory()
        self.streams = Streams()
        self.libcuda = ctypes.CDLL("libcuda.so.1")  # knows the devices and their contexts
        self.observers: list[list[Activity]] = []
        self.current = _PerThread()
        self.capturing: list[Stream] = []
        self.faults: dict[int, Fault] = {}  # each device's first; see `report_fault`
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(len(_DEFAULT_STREAMS))
        self._default_streams: dict[int, Stream] = {}
        self._sticky: Fault | None = None
        self._stream_maker = _STREAM_MAKER(
            lambda device, flags: self.add(Stream(device, non_blocking=bool(flags)))
        )
        self.libcuda.simSetStreamMaker(self._stream_maker)

    def ask(self, function: str, *arguments: Any) -> None:
        """Call the driver. The first call starts CUDA, which reads CUDA_VISIBLE_DEVICES then."""
        if status := self.libcuda.cuInit(0) or getattr(self.libcuda, function)(*arguments):
            raise cuda_error(status)

    def enter(self, device: int | None = None) -> int:
        """Begin a call that needs a working context, by default the current device's."""
        device = self.current.device if device is None else device
        if os.environ.get("SIMGPU_TAKEN"):  # as when another process has it in exclusive mode
            raise cuda_error(Status.DEVICES_UNAVAILABLE)
        self.ask("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), device)
        if self._sticky:
            raise cuda_error(*self._sticky)
        return device

    def report_fault(self, device: int) -> None:
        """Nobody learns of a fault before they wait. Then every call fails, on every device."""
        self._sticky = self._sticky or self.faults.get(device)
        self.enter(device)

    def add(self, thing: object) -> int:
        self.enter()
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def get(self, handle: int, kind: type[_T]) -> _T:
        self.enter()
        if not isinstance(thing := self._objects.get(handle), kind):
            raise cuda_error(Status.INVALID_HANDLE, f"{handle} is not a live {kind.__name__}")
        return thing

    def remove(self, handle: int) -> None:
        self.enter()
        del self._objects[handle]

    def stream(self, handle: int) -> Stream:
        if handle not in _DEFAULT_STREAMS:
            return self.get(handle, Stream)
        device = self.enter()
        return self._default_streams.setdefault(device, Stream(device, default=True))

    def submit(self, handle: int, work: Work, *, slow: bool = False) -> None:
        stream = self.stream(handle)
        self.streams.submit(stream, work, slow=slow)
        if schedule.blocking():
            self.report_fault(stream.device)

    def wait(self, caller: str, handle: int) -> None:
        stream = self.stream(handle)
        self.unsafe_call(caller, stream)
        self.note(Activity("wait", caller, stream.device, handle))
        self.streams.finish(stream)
        self.report_fault(stream.device)

    def wait_for_device(self, caller: str, device: int | None = None) -> None:
        device = self.enter(device)
        refuse(caller, self._captures(device))
        self.note(Activity("wait", caller, device))
        self.streams.finish_device(device)
        self.report_fault(device)

    def unsafe_call(self, caller: str, stream: Stream | None = None) -> None:
        """Begin a call that breaks a capture of `stream`, and strict captures of other streams."""
        refuse(caller, filter(None, [stream and stream.capture]))
        if self.capturing:
            mode = self.libcuda.simThreadCaptureMode()
            refuse(caller, (each for each in self._captures() if each.forbids_unsafe_calls(mode)))

    def _captures(self, device: int | None = None) -> list[Capture]:
        return [s.capture for s in self.capturing if s.capture and device in (None, s.device)]

    def note(self, activity: Activity) -> None:
        for seen in self.observers:
            seen.append(activity)


machine = Machine()
