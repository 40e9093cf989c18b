"""Record the commonest kind of call in few steps, since a run may make millions of them.

In such a call, one of PyTorch's own ops reads tensors on the host that have not changed since we
last saw them, and returns new floats. It gets the same nodes that `GraphRecorder` would give it.
If any check here fails, nothing has been recorded, and `GraphRecorder` takes the call.
"""

from typing import Any

import torch

from pytest_gpudet._libraries.nodes import INEXACT, Argument, Edge, NodeLog, Role, Site
from pytest_gpudet._libraries.sketches import digest_of_bytes, summarize_bytes
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES, is_on_host
from pytest_gpudet._libraries.torch.layouts import byte_array, dtype_name, layout_of, view_digest
from pytest_gpudet._libraries.torch.ops.calls import BATCH_NORMS, Call
from pytest_gpudet._libraries.torch.ops.graph import equivalents
from pytest_gpudet._libraries.torch.ops.graph.arguments import shown
from pytest_gpudet._libraries.torch.ops.graph.memories import SEALED_SHARE, SMALL, Memories, Memory
from pytest_gpudet._libraries.torch.ops.graph.shadows import Shadow, widened
from pytest_gpudet._libraries.torch.ops.table import Kind

_ROUNDED = frozenset({torch.float16, torch.bfloat16, torch.float32})
_WIDE, _PARAMETER = torch.float64, torch.nn.Parameter


def is_pure(kind: Kind) -> bool:
    """Whether an op is PyTorch's own, writes to no argument, and runs in float64 as it stands."""
    has_effects = kind.idle or kind.writes != () or kind.name in BATCH_NORMS
    has_scratch = kind.scratch or kind.scratch_arguments
    is_special = equivalents.is_special(kind.name, dict(kind.parameters))
    return kind.is_aten and not (has_effects or has_scratch or is_special)


class Shortcut:
    def __init__(self, log: NodeLog, memories: Memories) -> None:
        self._log, self._plan, self._memories = log, log.plan, memories
        self._lack_float64: set[tuple[str, Any]] = set()

    def suits(self, call: Call) -> bool:
        """Whether a call of a pure op may be tried. No other mode may see the ops that we run."""
        plan, tensors = self._plan, call.tensors
        if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
            return False
        if plan.widened or (plan.opens and plan.opens(call.place)):
            return False
        return all(map(is_on_host, tensors)) and bool(tensors) and tensors[0].dtype in _ROUNDED

    def add(self, call: Call, result: Any, role: Role, bits: int) -> bool:
        """Add a node for each output of a call that has run, or else return False."""
        log, plan, known = self._log, self._plan, self._memories.known
        outputs = result if type(result) is tuple else (result,)
        for node, tensor in enumerate(outputs, log.count):
            if not (is_on_host(tensor) and tensor.dtype in _ROUNDED and tensor.is_contiguous()):
                return False
            storage = tensor.untyped_storage()
            if id(storage) in known or not 0 < tensor.nbytes == storage.nbytes():
                return False
            if node in plan.given or node in plan.wanted:
                return False
        if (found := self._read(call)) is None:
            return False
        edges, names, on, arguments, shadows = found
        is_exact, noise, values = self._memories.is_exact, INEXACT, (None,) * len(outputs)
        if is_exact:
            noise, values = 0.0, self._in_float64(call, shadows)
            if len(values) != len(outputs):
                return False
        prepared = []
        for tensor, exact in zip(outputs, values, strict=True):
            layout, dtype, wide = layout_of(tensor), tensor.dtype, None
            if exact is not None:
                if exact.dtype is not _WIDE or layout_of(exact) != layout:
                    return False
                wide = byte_array(exact.nbytes).from_address(exact.data_ptr())
            real = byte_array(tensor.nbytes).from_address(tensor.data_ptr())
            try:
                summary = summarize_bytes(dtype_name(dtype), tuple(layout[1]), real, wide, is_exact)
            except MemoryError:
                return False
            prepared.append((tensor, exact, layout, dtype, summary))
        for number, (tensor, exact, layout, dtype, summary) in enumerate(prepared):
            site = Site(call.place, role, number, names, on, bits)
            memory = self._memories.of(tensor)
            memory.node = log.add(site, summary, edges, arguments, noise)
            memory.layout, memory.dtype, memory.seal = layout, dtype, summary.digest
            if exact is not None:
                memory.shadow = Shadow(tensor, exact, layout=layout)
        return True

    def _read(self, call: Call) -> Any:
        """Return the edges, their names, the parameter, the other arguments, and the shadows.

        Each shadow comes with its tensor's layout. Return None if any input needs the general way.
        """
        edges: list[Edge] = []
        names: list[str] = []
        arguments: list[Argument] = []
        on, known, place, shadows = "", self._memories.known, call.place, {}
        for name, value in call.named_arguments().items():
            kind = type(value)
            if kind in PLAIN_TYPES:
                tensors = (value,)
            elif kind is list and value and type(value[0]) in PLAIN_TYPES:
                tensors = value
            else:
                if kind is float and self._log.number_behind(value, place) is not None:
                    return None
                arguments += shown(name, value, True)
                continue
            for tensor in tensors:
                if tensor is None or (memory := known.get(id(tensor.untyped_storage()))) is None:
                    return None
                if not _is_unchanged(tensor, memory):
                    return None
                may_be_unnamed = tensor.requires_grad and not memory.is_weight and place.module
                if may_be_unnamed and _PARAMETER in (type(tensor), type(tensor._base)):
                    return None
                layout = layout_of(tensor)
                view = 0 if layout == memory.layout else view_digest(memory.layout, layout)
                edges.append((memory.node, view))
                names.append(memory.name or name)
                on = on or memory.owner
                shadows[id(tensor)] = memory.shadow, layout
        if len(edges) != len(call.tensors):  # as in a list that begins with None
            return None
        return edges, tuple(names), on, tuple(arguments), shadows

    def _in_float64(self, call: Call, shadows: dict[int, Any]) -> tuple[Any, ...]:
        """Run the op on exact values. Return no outputs if it fails."""
        if self._lack_float64 and (call.kind.name, call.tensors[0].dtype) in self._lack_float64:
            return ()
        try:
            if kwargs := call.kwargs:
                kwargs = dict(zip(kwargs, _lifted(kwargs.values(), shadows), strict=True))
            result = call.function(*_lifted(call.args, shadows), **kwargs)
        except Exception:  # the general way finds out why
            self._lack_float64.add((call.kind.name, call.tensors[0].dtype))
            return ()
        return result if type(result) is tuple else (result,)


def _is_unchanged(tensor: Any, memory: Memory) -> bool:
    """Whether a tensor's memory still holds its node, and is read as the dtype that was written."""
    storage, dtype, shadow = tensor.untyped_storage(), tensor.dtype, memory.shadow
    size = storage.nbytes()
    if memory.node < 0 or memory.arrival or not memory.is_summarized or dtype is not memory.dtype:
        return False
    if shadow is not None and (shadow.dtype is not dtype or shadow.size != size):
        return False
    if not storage.resizable() or (size > SMALL and size > SEALED_SHARE * tensor.nbytes):
        return False
    contents = byte_array(size).from_address(storage.data_ptr())
    return memory.seal == digest_of_bytes(dtype_name(dtype), contents)


def _lifted(values: Any, shadows: dict[int, Any]) -> list[Any]:
    """Replace each tensor by its exact value, and each dtype by the wide one."""
    found = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            shadow, layout = shadows[id(value)]
            if shadow is None:
                value = value.to(widened(value.dtype))
            else:
                value = shadow.contents if shadow.layout == layout else shadow.view(value)
        elif kind is list:
            value = _lifted(value, shadows)
        elif kind is torch.dtype:
            value = widened(value)
        found.append(value)
    return found
