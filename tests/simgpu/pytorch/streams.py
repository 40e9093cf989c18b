"""The C classes under `torch.cuda.Stream`, `Event` and `CUDAGraph`."""

import functools
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..api import runtime
from ..capture import GLOBAL, RELAXED, THREAD_LOCAL
from ..machine import machine
from .calls import cuda_call, device_guard

CUDA = 1  # c10::DeviceType
_POOL_SIZE = 32  # kStreamsPerPool, in c10/cuda/CUDAStream.cpp


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}


current = _Current()


def current_stream() -> int:
    return current.streams.get(machine.current.device, 0)


@cuda_call
def capturing() -> bool:
    return runtime.streamIsCapturing(current_stream())


@functools.cache
def _pool(device: int, priority: int) -> Iterator[int]:
    """`Stream()` makes no stream. It takes the next of these."""
    return itertools.cycle([runtime.streamCreateWithFlags(1) for _ in range(_POOL_SIZE)])


def stream_base(bindings: Any) -> type:
    class StreamBase(bindings.Stream):
        def __new__(cls, priority: int = 0, **given: int) -> Any:
            sys.modules["torch"].cuda.init()
            index = given.get("device_index", machine.current.device)
            handle = given.get("stream_id", given.get("stream_ptr"))
            if handle is None:
                handle = next(_pool(index, priority))
            return super().__new__(cls, stream_id=handle, device_index=index, device_type=CUDA)

        def __init__(self, *args: object, **kwargs: object) -> None:
            pass

        @property
        def cuda_stream(self) -> int:
            return self.stream_id

        @cuda_call
        def synchronize(self) -> None:
            with device_guard(self.device_index):
                runtime.streamSynchronize(self.stream_id)

        @cuda_call
        def query(self) -> bool:
            with device_guard(self.device_index):
                return runtime.streamQuery(self.stream_id) == 0

    return StreamBase


class EventBase:
    def __new__(cls, **options: object) -> Any:
        self = super().__new__(cls)
        self.cuda_event = runtime.eventCreate()
        return self

    @cuda_call
    def record(self, stream: Any) -> None:
        with device_guard(stream.device_index):
            runtime.eventRecord(self.cuda_event, stream.cuda_stream)

    @cuda_call
    def wait(self, stream: Any) -> None:
        with device_guard(stream.device_index):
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
