"""Pass each call of an op or a Triton kernel through the stages, and give it its place."""

from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.ops import UNFOLLOWED, OpTask
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES
from pytest_gpudet._libraries.torch.ops.calls import Call, Stage
from pytest_gpudet._libraries.torch.ops.places import Places
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._libraries.torch.ops.views import Views

_requires_grad = attrgetter("requires_grad")


def _is_constant(viewed: Any) -> bool:
    """Tell whether a view of this gets no node from autograd, and so needs no place."""
    return type(viewed) in PLAIN_TYPES and not (viewed.requires_grad and is_grad_enabled())


class Pipeline:
    def __init__(self, task: OpTask, stages: list[Stage]) -> None:
        self._task, self._stages = task, stages
        self.places = Places(task.hidden_by) if any(x.needs_place for x in stages) else None
        self._by_op: dict[tuple[str, bool], list[Stage]] = {}  # the stages that see it
        self._failed = self._launching = False
        self.opens_wrappers = task.emulation is not None  # see `Kind.is_wrapper`
        # Two different runs must have the same ops in any grad mode.
        self.opens_all = task.nodes is not None and task.nodes.plan.measure is None
        known = next((each.views for each in stages if each.views is not None), None)
        self.views = Views(self.places, known) if self.places and known is not None else None

    def run(self, kind: Kind, frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
        """Run the op once, whatever goes wrong in our own work, which is then given up."""
        __tracebackhide__ = True
        if (stages := self._by_op.get(key := (kind.name, kind.idle))) is None:
            stages = self._by_op[key] = [each for each in self._stages if each.sees(kind)]
        if not stages and (self.places is None or (kind.is_view and _is_constant(args[0]))):
            return function(*args, **kwargs)
        call, finishes = Call(kind, function, args, kwargs), []
        try:
            is_tests = not (self._failed or self._task.is_paused())
            is_tests = is_tests and self._place(call, frame, is_seen=bool(stages))
            for stage in stages:
                if (is_tests or stage.always) and (finish := stage.enter(call)):
                    finishes.append(finish)
        except Exception as error:
            finishes.clear()
            self._give_up(error)
        result = call.function(*args, **kwargs)
        try:
            while finishes:
                finishes.pop()(result)
        except Exception as error:
            self._give_up(error)
        return result

    def _place(self, call: Call, frame: FrameType, is_seen: bool) -> bool:
        """Give the call its place. Return False if it is pytest's or ours, or needs none."""
        if self.places is None:
            return True
        makes_node = is_grad_enabled() and any(map(_requires_grad, call.tensors))
        if not (is_seen or makes_node):
            return False
        if (place := self.places.of(call.kind.name, frame, makes_node)) is not None:
            call.place = place
        return place is not None

    def _give_up(self, error: Exception) -> None:
        self._failed = True
        if self._task.nodes is not None:
            self._task.hidden_by.add(UNFOLLOWED)
        if not problems.is_cuda_error(error):
            problems.note("follow PyTorch's ops", error)

    def launch(self, frame: FrameType, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the launch of a Triton kernel, and treat it as an op."""
        __tracebackhide__ = True
        if kwargs.get("warmup") or self._launching:
            return real(kernel, *args, **kwargs)
        kind = Kind(f"triton.{kernel.fn.__name__}", collides=True)
        self._launching = True
        try:
            with torch._C._DisableTorchDispatch():
                return self.run(kind, frame, lambda *a, **k: real(kernel, *a, **k), args, kwargs)
        finally:
            self._launching = False

    def replay_graph(self, frame: FrameType, real: Callable[[Any], None], graph: Any) -> None:
        """Stand in for the launch of a CUDA graph, whose ops cannot be seen."""
        self._task.hidden_by.add("a CUDA graph")
        for stage in self._stages:
            stage.forget()
        real(graph)
