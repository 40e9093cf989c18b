"""The dispatch mode, under which `torch.compile` and higher-order ops work on every version."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import MethodType
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES
from pytest_gpudet._libraries.torch.ops.calls import tensors
from pytest_gpudet._libraries.torch.ops.pipeline import Pipeline
from pytest_gpudet._libraries.torch.ops.table import Kind, kind_of
from pytest_gpudet._libraries.torch.support import COMPILED_OPS, Support
from pytest_gpudet._libraries.torch.values import NUMBERS, as_tensor
from pytest_gpudet._patching.attributes import replace
from pytest_gpudet._patching.callers import call_for_user
from pytest_gpudet._patching.following import TRACING_SLOWS_ALL
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.importlib_bootstrap import hook_imports
from pytest_gpudet._patching.ownership import Owner, owner

_Known: TypeAlias = tuple[Any, Kind, Any, Any, tuple[int, ...]]
_KNOWN: dict[int, _Known] = {}  # by id; see `_learn`
_USER = Owner.USER
_DYNAMO, _BIAS = "torch._dynamo", "torch.nn.attention.bias"
_KEYS, _exclude = torch._C.DispatchKey, torch._C._dispatch_tls_set_dispatch_key_excluded
_is_script_tracing = torch._C._is_tracing
_CONJUGATE, _NEGATIVE = _KEYS.Conjugate, _KEYS.Negative


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """Hands each op to a pipeline. Nothing may be compiled meanwhile: see `run_eagerly`."""

    supports_higher_order_operators = True

    def __init__(self, pipeline: Pipeline, *, beside_line_tracer: bool) -> None:
        super().__init__()
        self._run, self._opens_wrappers = pipeline.run, pipeline.opens_wrappers
        self._opens_all, self._views = pipeline.opens_all, pipeline.views
        self._untraced = beside_line_tracer and TRACING_SLOWS_ALL

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports Dynamo, which takes seconds

    def start(self, stack: ExitStack) -> None:
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            stack.callback(patch(torch._ops.HigherOrderOperator, "dispatch", self._with_rule))
        once_loaded(_BIAS, stack, partial(_allow_causal_bias, stack.enter_context(ExitStack())))
        if self._untraced:
            _hasten_rules(stack.enter_context(ExitStack()))
        stack.enter_context(self)

    def _with_rule(self, frame: object, real: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give an op such as `flex_attention` a rule for this mode, without which it raises."""
        __tracebackhide__ = True

        def rule(mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
            return mode.__torch_dispatch__(op, (), args, kwargs)

        op.python_key_table.setdefault(type(self), rule)
        return real(op, *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op, kind, function, opening, positions = _KNOWN.get(id(op)) or _learn(op)
        if _is_script_tracing():  # `torch.jit.trace` must see the ops within it, and none of ours
            _exclude("Tracer", False)
            return function(*args, **kwargs or {})
        if kind.is_view and (views := self._views) and type(args[0]) in PLAIN_TYPES:
            frame = sys._getframe(1)
            if owner(frame.f_code.co_filename) is _USER or id(args[0]) in views.known:
                function = partial(views.run, kind.name, frame, function)
        if kind.reshapes and type(args[0]) in PLAIN_TYPES:  # as nearly half of a model's ops do
            return function(*args, **kwargs or {})
        if tracer := self._untraced and kind.is_aten and sys.gettrace():
            sys.settrace(None)
        try:
            for n in positions:
                if type(args[n]) in NUMBERS:
                    args = *args[:n], as_tensor(args[n]), *args[n + 1 :]
            if self._opens_all and types and any(hasattr(x, "__tensor_flatten__") for x in types):
                return NotImplemented  # a wrapper such as a DTensor then runs its ops in this mode
            if kind.reshapes:
                return function(*args, **kwargs or {})
            is_opened = kind.is_wrapper and self._opens_wrappers
            is_opened |= opening is not None and self._opens_all
            # An op that only calls other ops may have a kernel of its own for nested tensors.
            if is_opened and not any(each.is_nested for each in tensors(args)):
                with self:
                    key = _KEYS.CompositeImplicitAutograd if opening is None else opening
                    return call_for_user(partial(op._op_dk, key, **kwargs or {}), args)
            if not kind.elementwise:
                # PyTorch turns these off around a mode, and a kernel such as `pinv`'s goes wrong.
                _exclude(_CONJUGATE, False)
                _exclude(_NEGATIVE, False)
            return self._run(kind, sys._getframe(1), function, args, kwargs or {})
        finally:
            if tracer:
                sys.settrace(tracer)


class ModeThatCompiles(Mode):
    """Leaves compiled functions compiled, since they would give other bits if run eagerly."""

    def start(self, stack: ExitStack) -> None:
        def keep_dynamo_out() -> None:
            self.__dict__["__torch_dispatch__"] = MethodType(_uncompiled_handler, self)

        once_loaded(_DYNAMO, stack, keep_dynamo_out)
        super().start(stack)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Before 2.9, Dynamo skips for good a frame that it meets under any other kind of mode.
        return not hasattr(TorchDispatchMode, "ignore_compile_internals")


_uncompiled_handler = torch._disable_dynamo(Mode.__torch_dispatch__)


def _allow_causal_bias(stack: ExitStack) -> None:
    """Under any dispatch mode, `causal_lower_right` raises as it makes its subclass of `Tensor`."""

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return torch.Tensor.__new__(kind, *args, **kwargs)

    stack.callback(replace(sys.modules[_BIAS].CausalBias, "__new__", staticmethod(new)))


def _hasten_rules(stack: ExitStack) -> None:
    """Look up an op's rule for a mode without calling Python functions, which tracing slows.

    PyTorch does that before every op. The answers stay the same, even for rules that come later.
    """
    registry = torch._library.simple_registry.singleton
    find = registry.find

    @cache
    def entry_of(name: str) -> Any:
        entry = find(name)
        with suppress(AttributeError):
            rules = entry.torch_dispatch_rules
            stack.callback(replace(rules, "find", rules._data.get))
        return entry

    stack.callback(replace(registry, "find", entry_of))


def _learn(op: Any) -> _Known:
    """Note an op's kind, and its function in C: its own `__hash__` and `__call__` are slow.

    Also note the dispatch key of a kernel that only calls other ops. Of ATen's, such an op comes
    whole only under `inference_mode`.
    """
    if type(op) is not torch._ops.OpOverload:
        return _KNOWN.setdefault(id(op), (op, kind_of(op), op, None, ()))
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    # The dispatcher lacks TorchScript's ops, by which a nested tensor is asked for its size.
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    is_composite = is_dispatched and has_kernel(_KEYS.CompositeImplicitAutograd)
    is_composite = is_composite and not (has_kernel(_KEYS.CPU) or has_kernel(_KEYS.CUDA))
    opening = _KEYS.CompositeImplicitAutograd if is_composite else None
    if op.namespace == "fsdp" and has_kernel(_KEYS.CPU):  # one Python function serves all devices
        opening = _KEYS.CPU
    found = op, kind_of(op), op.op, opening, _tensor_positions(op)
    return _KNOWN.setdefault(id(op), found)


def _tensor_positions(op: Any) -> tuple[int, ...]:
    """Return the positions of the arguments that must be tensors, and cannot be numbers."""
    name = op.overloadpacket.__name__
    if op.namespace == "prims" or torch._C._should_allow_numbers_as_tensors(name):
        return ()
    required = (x for x in op._schema.arguments if not (x.kwarg_only or x.has_default_value()))
    return tuple(n for n, each in enumerate(required) if each.type.kind() == "TensorType")


def run_eagerly(stack: ExitStack, support: Support) -> None:
    """Turn `torch.compile` off until `stack` closes."""
    stance = stack.enter_context(ExitStack())

    def set_stance() -> None:
        with problems.contained("turn torch.compile off"):
            if support.has(COMPILED_OPS):
                stance.enter_context(torch.compiler.set_stance("force_eager"))

    once_loaded(_DYNAMO, stack, set_stance)


def once_loaded(module: str, stack: ExitStack, action: Callable[[], None]) -> None:
    """Act now or when the test imports a module. That may take seconds, so we do not."""

    @contextmanager
    def importing(name: str) -> Iterator[None]:
        __tracebackhide__ = True
        yield
        if name == module:
            action()

    if module in sys.modules:
        action()
    else:
        stack.callback(hook_imports(importing))
