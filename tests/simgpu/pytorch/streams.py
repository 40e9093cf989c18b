"""The C classes under `torch.cuda.Stream`, `Event` and `CUDAGraph`."""

import sys
import threading
from typing import Any

from .. import runtime
from ..capture import GLOBAL, RELAXED, THREAD_LOCAL
from ..machine import machine
from .calls import cuda_call

CUDA = 1  # c10::DeviceType


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}


current = _Current()


def current_stream() -> int:
    return current.streams.get(machine.current.device, 0)


@cuda_call
def capturing() -> bool:
    return runtime.streamIsCapturing(current_stream())


def stream_base(bindings: Any) -> type:
    class StreamBase(bindings.Stream):
        def __new__(cls, priority: int = 0, **given: int) -> Any:
            sys.modules["torch"].cuda.init()
            handle = given["stream_id"] if given else runtime.streamCreateWithFlags(1)
            index = given.get("device_index", machine.current.device)
            return super().__new__(cls, stream_id=handle, device_index=index, device_type=CUDA)

        def __init__(self, *args: object, **kwargs: object) -> None:
            pass

        @property
        def cuda_stream(self) -> int:
            return self.stream_id

        @cuda_call
        def synchronize(self) -> None:
            runtime.streamSynchronize(self.stream_id)

        @cuda_call
        def query(self) -> bool:
            return runtime.streamQuery(self.stream_id) == 0

    return StreamBase


class EventBase:
    def __new__(cls, **options: object) -> Any:
        self = super().__new__(cls)
        self.cuda_event = runtime.eventCreate()
        return self

    @cuda_call
    def record(self, stream: Any) -> None:
        runtime.eventRecord(self.cuda_event, stream.cuda_stream)

    @cuda_call
    def wait(self, stream: Any) -> None:
        runtime.streamWaitEvent(stream.cuda_stream, self.cuda_event)

    @cuda_call
    def synchronize(self) -> None:
        runtime.eventSynchronize(self.cuda_event)

    @cuda_call
    def query(self) -> bool:
        return runtime.eventQuery(self.cuda_event) == 0

    @cuda_call
    def elapsed_time(self, end: Any) -> float:
        return runtime.eventElapsedTime(self.cuda_event, end.cuda_event)


class GraphBase:
    def __new__(cls, keep_graph: bool = False) -> Any:
        return super().__new__(cls)

    @cuda_call
    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        modes = {"global": GLOBAL, "thread_local": THREAD_LOCAL, "relaxed": RELAXED}
        runtime.streamBeginCapture(current_stream(), modes[capture_error_mode])

    @cuda_call
    def capture_end(self) -> None:
        self._graph = runtime.streamEndCapture(current_stream())

    @cuda_call
    def replay(self) -> None:
        runtime.graphLaunch(self._graph, current_stream())
