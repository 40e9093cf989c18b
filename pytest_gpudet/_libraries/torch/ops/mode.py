"""The dispatch mode, under which `torch.compile` and higher-order ops work on every version."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.torch.ops.pipeline import Pipeline
from pytest_gpudet._libraries.torch.ops.table import Kind, kind_of
from pytest_gpudet._libraries.torch.support import COMPILED_OPS, Support
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.importlib_bootstrap import hook_imports

_KNOWN: dict[int, tuple[Any, Kind, Any]] = {}  # by id: the op, its kind, and what runs it
_DYNAMO = "torch._dynamo"


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """Hands each op to a pipeline. Nothing may be compiled meanwhile: see `run_eagerly`."""

    supports_higher_order_operators = True

    def __init__(self, pipeline: Pipeline, *, beside_line_tracer: bool) -> None:
        super().__init__()
        self._run = pipeline.run
        # Our own work is twice as fast with no trace function. From 3.12 on, switching costs more.
        self._untraced = beside_line_tracer and sys.version_info < (3, 12)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports Dynamo, which takes seconds

    def start(self, stack: ExitStack) -> None:
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            stack.callback(patch(torch._ops.HigherOrderOperator, "dispatch", self._with_rule))
        stack.enter_context(self)

    def _with_rule(self, frame: object, real: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Gives an op such as `flex_attention` a rule for this mode, without which it raises."""
        __tracebackhide__ = True

        def rule(mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
            return mode.__torch_dispatch__(op, (), args, kwargs)

        op.python_key_table.setdefault(type(self), rule)
        return real(op, *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op, kind, function = _KNOWN.get(id(op)) or _learn(op)
        if kind.reshapes:
            return function(*args, **kwargs or {})
        tracer = sys.gettrace() if self._untraced else None
        if tracer is None or not kind.is_aten:
            return self._run(kind, sys._getframe(1), function, args, kwargs or {})
        sys.settrace(None)
        try:
            return self._run(kind, sys._getframe(1), function, args, kwargs or {})
        finally:
            sys.settrace(tracer)


class ModeThatCompiles(Mode):
    """Leaves compiled functions compiled, since they would give other bits if run eagerly."""

    def start(self, stack: ExitStack) -> None:
        def keep_dynamo_out() -> None:
            self.__dict__["__torch_dispatch__"] = MethodType(_uncompiled_handler, self)

        _once_dynamo_is_loaded(stack, keep_dynamo_out)
        super().start(stack)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Before 2.9, Dynamo skips for good a frame that it meets under any other kind of mode.
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")


_uncompiled_handler = torch._disable_dynamo(Mode.__torch_dispatch__)


def _learn(op: Any) -> tuple[Any, Kind, Any]:
    """Notes an op's kind, and its function in C: its own `__hash__` and `__call__` are slow."""
    function = op.op if type(op) is torch._ops.OpOverload else op
    return _KNOWN.setdefault(id(op), (op, kind_of(op), function))


def run_eagerly(stack: ExitStack, support: Support) -> None:
    """Turn `torch.compile` off until `stack` closes."""
    stance = stack.enter_context(ExitStack())

    def set_stance() -> None:
        with problems.contained("turn torch.compile off"):
            if support.has(COMPILED_OPS):
                stance.enter_context(torch.compiler.set_stance("force_eager"))

    _once_dynamo_is_loaded(stack, set_stance)


def _once_dynamo_is_loaded(stack: ExitStack, action: Callable[[], None]) -> None:
    """Act now or when the test imports Dynamo. That takes seconds, so we do not."""

    @contextmanager
    def importing(name: str) -> Iterator[None]:
        __tracebackhide__ = True
        yield
        if name == _DYNAMO:
            action()

    if _DYNAMO in sys.modules:
        action()
    else:
        stack.callback(hook_imports(importing))
