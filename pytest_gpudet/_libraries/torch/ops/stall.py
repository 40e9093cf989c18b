"""Delay a stream with a kernel that only waits, before an op is queued on it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_gpudet._libraries.cuda.stalls import Stalls
from pytest_gpudet._libraries.torch.ops.calls import Call, Stage, gpus_of
from pytest_gpudet._libraries.torch.ops.table import Kind


class Stall(Stage):
    """Lets `stalls` delay a stream before each op that is queued on it."""

    needs_eager, always = False, True

    def __init__(self, stalls: Stalls) -> None:
        self._stalls = stalls
        stalls.sees_ops = True

    def sees(self, kind: Kind) -> bool:
        return not (kind.is_view or kind.name.startswith("triton."))

    def enter(self, call: Call) -> None:
        for gpu in gpus_of(call.tensors, call.kwargs):
            if call.kwargs.get("non_blocking") or call.may_be_unfinished:
                self._stalls.note_overlap()
            stream = torch.cuda.current_stream(gpu)
            self._stalls.before_work(gpu, stream.cuda_stream, functools.partial(_spin, gpu))


def _spin(gpu: int, cycles: int) -> Callable[[], bool]:
    with torch.cuda.device(gpu):
        torch.cuda._sleep(cycles)
        end: Any = torch.cuda.current_stream().record_event()
    return lambda: bool(end.query())
