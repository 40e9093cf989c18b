"""The stage that gives ops on the CPU an order, or a refusal, that they could have on CUDA."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.ops import Emulation, OpTask
from pytest_gpudet._libraries.torch.digests import is_plain
from pytest_gpudet._libraries.torch.ops.atomics import unfused
from pytest_gpudet._libraries.torch.ops.atomics.order import Op, Order
from pytest_gpudet._libraries.torch.ops.atomics.table import RETURNED_INDICES, Row, Switch, rows_of
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, Stage, tensors
from pytest_gpudet._libraries.torch.ops.mode import Mode
from pytest_gpudet._libraries.torch.ops.pipeline import Pipeline
from pytest_gpudet._libraries.torch.ops.places import DYNAMO, enters_compiled_code
from pytest_gpudet._libraries.torch.ops.switches import is_strict
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._patching.callers import Place, is_pytests, own_stack, walk_stack

_WITH_INDICES = torch.nn.functional.max_pool3d_with_indices.__code__
_REFUSAL = (
    "{op} does not have a deterministic implementation on CUDA, but you set "
    "'torch.use_deterministic_algorithms(True{warn_only})'. This refusal was emulated by "
    "--gpudet-shake=atomics. gpuops.torch.enforce(), or --gpudet-enforce, replaces the op."
)


class Reorder(Stage):
    needs_eager = False  # compiled code would give other bits

    def __init__(self, task: OpTask, emulation: Emulation) -> None:
        self._task, self._emulation, self._order = task, emulation, Order(emulation)
        self._compiled_nodes: set[int] = set()  # autograd's numbers for those made in compiled code
        self._convolutions: dict[object, str | None] = {}  # the line of each, by its tensors
        self._within = Pipeline(task, [self])  # a replacement, which other stages see as one op

    def start(self, stack: ExitStack) -> None:
        stack.callback(self._note_compilation)

    def _note_compilation(self) -> None:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        self._emulation.has_compiled |= bool(counters.get("stats", {}).get("unique_graphs"))

    def enter(self, call: Call) -> Finish | None:
        self._reorder(call)
        if call.kind.name == "aten.max_pool3d_with_indices" and _is_within(_WITH_INDICES):
            return lambda result: RETURNED_INDICES.add(result[1].untyped_storage())
        return None

    def _reorder(self, call: Call) -> None:
        rows = rows_of(call.kind.name)
        makes_node = torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
        if (rows or makes_node) and self._is_compiled():
            if makes_node:
                self._compiled_nodes.add(torch.autograd._get_sequence_nr() - 1)
            return
        if makes_node and call.kind.name == unfused.SOFTMAX and call.args[0].is_cpu:
            unfused.mark(call.args[0])
        if not rows or not all(each.is_cpu for each in call.tensors):
            return
        if (kernel := _replacement(call)) is not None:
            if not any(map(is_traceable_wrapper_subclass, call.tensors)):
                call.function = partial(self._run_replacement, kernel)
            return
        op = Op(call.kind, call.function, call.args, call.kwargs)
        if makes_node and call.kind.name == "aten.convolution":
            self._convolutions[_tensors_of(op)] = _own_line()
        if (row := next((each for each in rows if each.covers(op)), None)) is None:
            return
        is_open = bool(row.is_open(op)) and call.place.key not in self._task.frozen
        if is_open and row.way is None:
            self._list(op, row)
        is_open = is_open and row.way is not None and _can_be_reordered(call)
        if is_open:
            call.emulated = row.basis
            if call.place.op is not None:
                self._emulation.places[call.place] = row.basis
        if is_open or row.switch is Switch.REFUSES:
            call.function = partial(self._run, call.kind, call.place, call.function, row, is_open)

    def _run_replacement(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a kernel of `gpuops.torch.enforce`, with each op within it treated as on CUDA."""
        __tracebackhide__ = True
        with torch._C.DisableTorchFunction(), Mode(self._within, beside_line_tracer=False):
            return kernel.run(args, kwargs)

    def _is_compiled(self) -> bool:
        """Tell whether the op is within a function given to `torch.compile`, or its backward."""
        if "torch._dynamo" not in sys.modules:
            return False
        node = torch._C._current_autograd_node()
        if node is not None and (
            node._sequence_nr() in self._compiled_nodes or node.name() == "CompiledFunctionBackward"
        ):
            return True
        frame: FrameType | None = sys._getframe(4)
        while frame is not None and not is_pytests((code := frame.f_code).co_filename):
            if code.co_filename == DYNAMO and enters_compiled_code(code):
                self._emulation.has_compiled = True
                return True
            frame = frame.f_back
        return False

    def _list(self, op: Op, row: Row) -> None:
        """Record a call whose kernel cuDNN or cuSPARSE would choose."""
        if _is_cured(row) or (op.kind.uses_cudnn and torch._C._get_cudnn_deterministic()):
            return
        if op.kind.name == "aten.convolution_backward":
            place = Place(self._convolutions.get(_tensors_of(op)), (), op.kind.name, "backward")
        elif torch._C._current_autograd_node() is None:
            place = Place(_own_line(), (), op.kind.name, "forward")
        else:  # the product's own line has been listed
            return
        self._emulation.left_to_libraries[place] = None

    def _run(
        self,
        kind: Kind,
        place: Place,
        function: Callable[..., Any],
        row: Row,
        is_open: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run the op as CUDA may. The mode is read only now, since a later stage may set it."""
        __tracebackhide__ = True
        if row.switch is Switch.REFUSES and torch._C._get_deterministic_algorithms():
            self._refuse(kind, place)
        op = Op(kind, function, args, kwargs)
        if row.way is None or not is_open or _is_cured(row):
            return op.plain()
        self._emulation.reordered[kind.name] = None
        try:
            with torch._C.DisableTorchFunction():
                return row.way(op, self._order)
        except Exception as error:
            if op.is_spent:
                raise
            ours = error
        result = op.plain()  # which raises, if the fault lay in its arguments
        problems.note(f"reorder {kind.name}", ours)
        return result

    def _refuse(self, kind: Kind, place: Place) -> None:
        __tracebackhide__ = True
        if not is_strict():
            warnings.warn(_REFUSAL.format(op=kind.name, warn_only=", warn_only=True"), stacklevel=2)
            return
        if place.op is not None:
            self._task.refused.add(place)
        raise RuntimeError(_REFUSAL.format(op=kind.name, warn_only=""))


def _replacement(call: Call) -> Any:
    """Return the kernel that `gpuops.torch.enforce` has put in place for this call, if any."""
    kernels = getattr(sys.modules.get("gpuops.torch._enforce.kernels"), "registered", {})
    kernel = kernels.get(call.function)
    return kernel if kernel is not None and kernel.applies(call.args, call.kwargs) else None


def _is_within(code: CodeType) -> bool:
    return any(frame.f_code is code for frame, _ in walk_stack(sys._getframe()))


def _is_cured(row: Row) -> bool:
    if row.switch is Switch.CURES_IF_STRICT:
        return is_strict()
    return row.switch is Switch.CURES and bool(torch._C._get_deterministic_algorithms())


def _can_be_reordered(call: Call) -> bool:
    """Tell whether its tensors are ordinary ones, and it writes none that it also reads."""
    if not all(map(is_plain, call.tensors)):
        return False
    memories = [each.untyped_storage()._cdata for each in call.tensors]
    # Our copies would hide such an overlap, which most of these ops refuse.
    written = tensors(call.given(call.kind.writes or ()))
    return all(memories.count(each.untyped_storage()._cdata) == 1 for each in written)


def _own_line() -> str | None:
    return next(reversed(own_stack(sys._getframe())), None)


def _tensors_of(convolution: Op) -> object:
    return tuple(x.data_ptr() for x in (convolution["input"], convolution["weight"]) if is_plain(x))
