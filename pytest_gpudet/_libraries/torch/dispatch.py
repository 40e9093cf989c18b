"""See each op that PyTorch runs, and each Triton kernel, through a dispatch mode."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._libraries.torch import switches
from pytest_gpudet._libraries.torch.calls import Call, Kind, kind_of
from pytest_gpudet._libraries.torch.digests import is_plain
from pytest_gpudet._libraries.torch.graph import GraphRecorder, is_noted
from pytest_gpudet._libraries.torch.modes import Mode
from pytest_gpudet._libraries.torch.places import Places
from pytest_gpudet._libraries.torch.replay import Holder, Replayer
from pytest_gpudet._libraries.torch.steps import Steps
from pytest_gpudet._libraries.torch.support import COMPILED_OPS, Support
from pytest_gpudet._patching.attributes import Undo
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.importlib_bootstrap import hook_imports

_KNOWN: dict[int, tuple[Any, Kind, Any]] = {}  # by id: the op, its kind, and what runs it
_requires_grad = attrgetter("requires_grad")
_DYNAMO = "torch._dynamo"
_TRITON = {  # the method that launches a kernel, on a GPU and in the interpreter
    "triton.runtime.jit": ("JITFunction", "run"),
    "triton.runtime.interpreter": ("GridExecutor", "__call__"),
}


def watch(task: OpTask, support: Support) -> Undo:
    watcher = _Watcher(task)
    with ExitStack() as stack:
        # On a GPU, backward would run on another thread, where autograd counts its nodes apart.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(_run_eagerly(support))
        for module, (name, method) in _TRITON.items():
            if module in sys.modules:
                stack.callback(patch(getattr(sys.modules[module], name), method, watcher.launch))
        stack.callback(patch(torch.cuda.CUDAGraph, "replay", watcher.replay_graph))
        if task.switch is not None:
            stack.enter_context(switches.trying(task.switch))
        if watcher.needs_places:
            stack.callback(watcher.places.follow_functions())
        if watcher.graph is not None:
            stack.callback(watcher.graph.start())
        stack.callback(_Mode(watcher, bool(task.log or task.nodes)).start())
        return stack.pop_all().close


def _run_eagerly(support: Support) -> Undo:
    """Dynamo would compile our handler. It takes seconds to import, so that is left to the test."""
    stack = ExitStack()

    def set_stance() -> None:
        with problems.contained("turn torch.compile off"):
            if support.has(COMPILED_OPS):
                stack.enter_context(torch.compiler.set_stance("force_eager"))

    @contextmanager
    def importing(name: str) -> Iterator[None]:
        __tracebackhide__ = True
        yield
        if name == _DYNAMO:
            set_stance()

    if _DYNAMO in sys.modules:
        set_stance()
    else:
        stack.callback(hook_imports(importing))
    return stack.close


class _Mode(Mode):
    def __init__(self, watcher: "_Watcher", beside_line_tracer: bool) -> None:
        super().__init__()
        self._watcher = watcher
        # Our own work is twice as fast with no trace function. From 3.12 on, switching costs more.
        self._untraced = beside_line_tracer and sys.version_info < (3, 12)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under this mode, and importing Dynamo takes seconds

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op, kind, function = _KNOWN.get(id(op)) or _learn(op)
        if kind.reshapes:
            return function(*args, **kwargs or {})
        tracer = sys.gettrace() if self._untraced else None
        if tracer is None or not kind.is_aten:
            return self._watcher.run(kind, sys._getframe(1), function, args, kwargs or {})
        sys.settrace(None)
        try:
            return self._watcher.run(kind, sys._getframe(1), function, args, kwargs or {})
        finally:
            sys.settrace(tracer)


def _learn(op: Any) -> tuple[Any, Kind, Any]:
    """An op's `__hash__` and `__call__` are in Python, and so worth passing by."""
    function = op.op if type(op) is torch._ops.OpOverload else op
    return _KNOWN.setdefault(id(op), (op, kind_of(op), function))


class _Watcher:
    def __init__(self, task: OpTask) -> None:
        self._task = task
        self.places = Places(task.hidden_by)
        self._replayer = Replayer(task, task.on_varying) if task.on_varying else None
        self._holder = Holder(task) if task.held else None
        self.graph = GraphRecorder(task.nodes) if task.nodes else None
        self._steps: Any = Steps(task.log) if task.log else self.graph
        self.needs_places = bool(self._steps or task.on_varying or task.held)
        self._failed = self._launching = False

    def launch(self, frame: FrameType, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("warmup") or self._launching:
            return real(kernel, *args, **kwargs)
        kind = Kind(f"triton.{kernel.fn.__name__}")
        self._launching = True
        try:
            with torch._C._DisableTorchDispatch():
                return self.run(kind, frame, lambda *a, **k: real(kernel, *a, **k), args, kwargs)
        finally:
            self._launching = False

    def replay_graph(self, frame: FrameType, real: Callable[[Any], None], graph: Any) -> None:
        self._task.hidden_by.add("a CUDA graph")
        if self._steps:
            self._steps.forget()
        real(graph)

    def run(self, kind: Kind, frame: FrameType, function: Any, args: Any, kwargs: Any) -> Any:
        """The op runs once whatever goes wrong in our own work, which is then given up."""
        __tracebackhide__ = True
        task, before = self._task, None
        call: Call | None = None

        def note_refusal(variable: str | None) -> None:
            if variable is not None:
                task.lacking.add(variable)
            elif call is not None:
                task.refused.add(call.place)

        try:
            if task.switch is not None:  # again, since the test may have set the opposite
                switches.turn_on(task.switch)
                function = partial(switches.run_even_if_refused, function, note_refusal)
            if not self._failed and not task.is_paused():
                call = self._call(kind, frame, function, args, kwargs)
            if call is not None and not kind.idle:
                if self._replayer is not None:
                    self._replayer.check(call)
                before = self._steps and self._steps.inputs(call)
        except Exception as error:
            call = self._give_up(error)
        if call is None:
            return function(*args, **kwargs)
        result = self._holder.run(call) if self._holder and not kind.idle else call.run()
        try:
            if kind.is_empty and task.fill is not None:
                _fill(result, task.fill() if callable(task.fill) else task.fill)
            if kind.is_empty and self._holder:
                self._holder.note_empty(result)
            if self._steps and before:
                self._steps.add(call, before, result)
            elif self.graph is not None and kind.idle:
                self.graph.note_idle(call, result)
        except Exception as error:
            self._give_up(error)
        return result

    def _give_up(self, error: Exception) -> Call | None:
        self._failed = True
        if not problems.is_cuda_error(error):
            problems.note("follow PyTorch's ops", error)
        return None

    def _call(
        self, kind: Kind, frame: FrameType, function: Any, args: Any, kwargs: Any
    ) -> Call | None:
        if not self.needs_places:
            return Call(kind, function, args, kwargs) if kind.is_empty else None
        call = Call(kind, function, args, kwargs)
        makes_node = torch.is_grad_enabled() and any(map(_requires_grad, call.tensors))
        if kind.idle and not (makes_node or kind.is_empty or (self.graph and is_noted(kind.name))):
            return None
        if (place := self.places.of(kind.name, frame, makes_node)) is None:
            return None
        call.place = place
        return call


def _fill(tensor: Any, byte: int) -> None:
    if is_plain(tensor) and tensor.numel() and (tensor.is_cpu or not registry.capturing()):
        tensor.untyped_storage().fill_(byte)
