"""Record the commonest kind of call in few steps, since a run may make millions of them.

In such a call, one of PyTorch's own ops reads tensors on the host that have not changed since we
last saw them, and returns new floats. It gets the same nodes that `GraphRecorder` would give it.
If any check here fails, nothing has been recorded, and `GraphRecorder` takes the call.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._C import _is_torch_function_mode_enabled, _len_torch_dispatch_stack

from pytest_gpudet._libraries.digests import digest_of_bytes
from pytest_gpudet._libraries.nodes import INEXACT, Argument, Edge, NodeLog, Role, Site
from pytest_gpudet._libraries.sketches import Summary, summarize_bytes
from pytest_gpudet._libraries.torch.digests import PLAIN_TYPES, is_on_host
from pytest_gpudet._libraries.torch.layouts import (
    Layout,
    byte_array,
    dtype_name,
    layout_of,
    view_digest,
)
from pytest_gpudet._libraries.torch.ops.arguments import shown
from pytest_gpudet._libraries.torch.ops.calls import BATCH_NORMS, Call, tensors
from pytest_gpudet._libraries.torch.ops.graph.exact import equivalents
from pytest_gpudet._libraries.torch.ops.graph.memories import SEALED_SHARE, SMALL, Memories, Memory
from pytest_gpudet._libraries.torch.ops.graph.shadows import Shadow, widened
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._patching.callers import Place

_ROUNDED = frozenset({torch.float16, torch.bfloat16, torch.float32})
_WIDE, _DTYPE, _PARAMETER = torch.float64, torch.dtype, torch.nn.Parameter
_MOST_PATTERNS = 2**14


def is_pure(kind: Kind) -> bool:
    """Whether an op is PyTorch's own, writes to no argument, and runs in float64 as it stands."""
    has_effects = kind.idle or kind.writes != () or kind.name in BATCH_NORMS
    has_scratch = kind.scratch or kind.scratch_arguments
    is_special = equivalents.is_special(kind.name, dict(kind.parameters))
    return kind.is_aten and not (has_effects or has_scratch or is_special)


class _Pattern(NamedTuple):
    """What is the same for each call of an op at one place, with the same names and numbers."""

    sites: list[Site]  # of each output
    arguments: tuple[Argument, ...]
    floats: list[float]  # among those. Each may have come from a tensor


class _Unsuited(Exception):
    """The call needs the general way."""


class Shortcut:
    def __init__(self, log: NodeLog, memories: Memories) -> None:
        self._log, self._plan, self._memories = log, log.plan, memories
        self._patterns: dict[tuple[object, ...], _Pattern] = {}
        self._lack_float64: set[tuple[str, Any]] = set()

    def suits(self, call: Call) -> bool:
        """Whether a call of a pure op may be tried. No other mode may see the ops that we run."""
        plan, given = self._plan, call.tensors
        if _len_torch_dispatch_stack() or _is_torch_function_mode_enabled():
            return False
        if plan.widened or plan.narrowed or (plan.opens and plan.opens(call.place)):
            return False
        if plan.rounds or (plan.skips and call.place in plan.skips):
            return False
        for tensor in given:
            if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
                return False
        return bool(given) and given[0].dtype in _ROUNDED

    def add(self, call: Call, result: Any, role: Role, bits: int, large: Any) -> bool:
        """Add a node for each output of a call that has run, or else return False.

        `large` is the call's `large_factor`, or None.
        """
        log, kwargs, place = self._log, call.kwargs, call.place
        outputs = result if type(result) is tuple else (result,)
        edges: list[Edge] = []
        views = self._memories.viewed(call.tensors)
        key = [place, id(call.kind), bits, len(outputs), views, *kwargs]
        try:
            args = self._read(call.args, place, edges, key, large)
            if kwargs:
                values = self._read(kwargs.values(), place, edges, key)
                kwargs = dict(zip(kwargs, values, strict=True))
            if (pattern := self._patterns.get(found := tuple(key))) is None:
                pattern = self._learn(found, call, outputs, role, bits)
            for number in pattern.floats:
                if log.number_behind(number, place) is not None:
                    return False
            is_exact = self._memories.is_exact
            exacts: tuple[Any, ...] = (None,) * len(outputs)
            if is_exact and large is not None:
                exacts = (equivalents.product_in_tiles(call.function, *args, **kwargs),)
            elif is_exact:
                exacts = self._in_float64(call, args, kwargs)
            if len(exacts) != len(outputs):
                return False
            nodes = range(log.count, log.count + len(outputs))
            prepared = list(map(self._prepared, nodes, outputs, exacts))
        except Exception:  # as for a sparse tensor, which has no storage. The general way copes
            return False
        noise = 0.0 if is_exact else INEXACT
        for number, (storage, layout, dtype, summary, shadow) in enumerate(prepared):
            memory = self._memories.of_new(storage)
            memory.node = log.add(pattern.sites[number], summary, edges, pattern.arguments, noise)
            memory.layout, memory.dtype, memory.seal = layout, dtype, summary.digest
            memory.shadow = shadow
        return True

    def _read(
        self,
        values: Iterable[Any],
        place: Place,
        edges: list[Edge],
        key: list[Any],
        large: Any = None,
    ) -> list[Any]:
        """Return some arguments with each tensor's exact value, and with each dtype widened.

        Their edges are added to `edges`, and all that decides the call's pattern to `key`.
        """
        found, memories = [], self._memories
        for value in values:
            kind = type(value)
            if kind in PLAIN_TYPES:
                memory, layout = _unchanged(value, memories), layout_of(value)
                if value.requires_grad and place.module and _is_unnamed_weight(value, memory):
                    raise _Unsuited
                view = 0 if layout == memory.layout else view_digest(memory.layout, layout)
                edges.append((memory.node, view))
                key += Memory, memory.name, memory.owner
                if memory.shadow is not None:
                    value = memory.shadow.in_layout(layout)
                elif memories.is_exact and value is not large:
                    value = (
                        value.double()
                        if memory.dtype in _ROUNDED
                        else value.to(widened(memory.dtype))
                    )
            elif kind is list:
                key += kind, len(value)
                value = self._read(value, place, edges, key)
            else:
                key += kind, value
                if kind is _DTYPE:
                    value = widened(value)
            found.append(value)
        return found

    def _learn(
        self, key: tuple[object, ...], call: Call, outputs: tuple[Any, ...], role: Role, bits: int
    ) -> _Pattern:
        if not all(map(is_on_host, outputs)):  # the op and its arguments decide that
            raise _Unsuited
        names: list[str] = []
        arguments: list[Argument] = []
        on = ""
        for name, value in call.named_arguments().items():
            for memory in (memories := list(map(self._memories.of, tensors(value)))):
                names.append(memory.name or name)
                on = on or memory.owner
            arguments += () if memories else shown(name, value, True)
        site = Site(call.place, role, 0, tuple(names), on, bits)
        views = self._memories.viewed(call.tensors)
        sites = [site._replace(output=n, views=views) for n in range(len(outputs))]
        floats = [value for _, value in arguments if type(value) is float]
        if len(self._patterns) >= _MOST_PATTERNS:  # a number may change at every call
            self._patterns.clear()
        return self._patterns.setdefault(key, _Pattern(sites, tuple(arguments), floats))

    def _in_float64(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Run the op on exact values. Return no outputs if it fails."""
        if self._lack_float64 and (call.kind.name, call.tensors[0].dtype) in self._lack_float64:
            return ()
        try:
            result = call.function(*args, **kwargs)
        except Exception:  # the general way finds out why
            self._lack_float64.add((call.kind.name, call.tensors[0].dtype))
            return ()
        return result if type(result) is tuple else (result,)

    def _prepared(
        self, node: int, tensor: Any, exact: Any
    ) -> tuple[Any, Layout, Any, Summary, Shadow | None]:
        """Return an output's storage, layout, dtype, summary and shadow."""
        if tensor is None or (dtype := tensor.dtype) not in _ROUNDED or not tensor.is_contiguous():
            raise _Unsuited
        storage, size, layout = tensor.untyped_storage(), tensor.nbytes, layout_of(tensor)
        if id(storage) in self._memories.known or not 0 < size == storage.nbytes():
            raise _Unsuited
        if node in self._plan.given or node in self._plan.wanted:
            raise _Unsuited
        real, wide, shadow = byte_array(size).from_address(storage.data_ptr()), None, None
        if exact is not None:
            if exact.dtype is not _WIDE or layout_of(exact) != layout:
                raise _Unsuited
            wide = byte_array(exact.nbytes).from_address(exact.data_ptr())
            shadow = Shadow(exact, dtype, size, layout)
        summary = summarize_bytes(
            dtype_name(dtype), tuple(layout[1]), real, wide, exact is not None
        )
        return storage, layout, dtype, summary, shadow


def _unchanged(tensor: Any, memories: Memories) -> Memory:
    """Return a tensor's memory, which must still hold its node, in the dtype that it is read as."""
    storage = tensor.untyped_storage()
    if (memory := memories.known.get(id(storage))) is None or tensor.is_neg():
        raise _Unsuited
    dtype, shadow, size = tensor.dtype, memory.shadow, storage.nbytes()
    if memory.sharers:
        raise _Unsuited
    if memory.node < 0 or memory.arrival or not memory.is_summarized or dtype is not memory.dtype:
        raise _Unsuited
    if shadow is not None and (shadow.dtype is not dtype or shadow.size != size):
        raise _Unsuited
    if not storage.resizable() or (size > SMALL and size > SEALED_SHARE * tensor.nbytes):
        raise _Unsuited
    contents = byte_array(size).from_address(storage.data_ptr())
    if memory.seal != digest_of_bytes(dtype_name(dtype), contents):
        raise _Unsuited
    return memory


def _is_unnamed_weight(tensor: Any, memory: Memory) -> bool:
    return not memory.is_weight and _PARAMETER in (type(tensor), type(tensor._base))
