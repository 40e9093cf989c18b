"""Follow tensors out of PyTorch: as results, as Python numbers, and as NumPy arrays."""

import struct
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from pytest_gpudet._libraries import problems, sketches
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.nodes import Edge, NodeLog, Site
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._libraries.torch import checks, values
from pytest_gpudet._libraries.torch.layouts import dtype_name, plain, raw_of
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.shadows import is_float, widened
from pytest_gpudet._libraries.torch.ops.graph.shards import Placement, placement_of
from pytest_gpudet._libraries.torch.ops.graph.summaries import (
    digest_of,
    is_readable,
    summary_of,
    to_numpy,
)
from pytest_gpudet._libraries.torch.ops.places import module_of, outermost_forward
from pytest_gpudet._patching.attributes import Undo, replace, together
from pytest_gpudet._patching.callers import Place, call_for_user, frame_owner, own_stack
from pytest_gpudet._patching.following import on_return
from pytest_gpudet._patching.functions import patch
from pytest_gpudet._patching.ownership import Owner

_MOST_NUMBERS = 256  # of a tensor that becomes a list, each of which then gets a node


class Unobserved:
    """Keeps our own ops from dispatch modes, from subclasses and from autograd."""

    __slots__ = ("_dispatch", "_function", "_had_grad")

    def __enter__(self) -> None:
        self._dispatch = torch._C._DisableTorchDispatch()
        self._function = torch._C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._function.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._function.__exit__(None, None, None)
        self._dispatch.__exit__(None, None, None)


def caller_place() -> Place:
    stack = own_stack(sys._getframe())
    return Place(stack[-1] if stack else None, stack)


class Escapes:
    def __init__(self, log: NodeLog, memories: Memories, is_paused: Callable[[], bool]) -> None:
        self._log, self._memories, self._is_paused = log, memories, is_paused
        self._is_busy = False
        self._is_in_model = False

    def watch(self) -> Undo:
        self._log.lookups.append(self._look_up)
        return together(
            replace(values, "on_read", lambda tensor: self.aside(self._take, tensor)),
            patch(torch.Tensor, "tolist", self._tolist),
            patch(torch.Tensor, "numpy", self._numpy),
            patch(torch.Tensor, "detach", self._detach),
        )

    def aside(self, work: Callable[..., Any], *arguments: object) -> Any:
        """Does some of our own work outside any op. If that fails, the trace is incomplete."""
        if self._is_busy or self._is_paused():
            return None
        self._is_busy = True
        if script_tracer := torch._C._get_tracing_state():
            torch._C._set_tracing_state(None)  # `torch.jit.trace` would record our work too
        try:
            with Unobserved():
                return work(*arguments)
        except Exception as error:
            self._log.hidden_by.add(UNFOLLOWED)
            problems.note("follow PyTorch's tensors", error)
            return None
        finally:
            if script_tracer:
                torch._C._set_tracing_state(script_tracer)
            self._is_busy = False

    def node_of(self, given: Any, place: Place) -> int:
        """Returns a node that has just this tensor's elements, in their order."""
        if (placement := placement_of(given)) and len(placement.ranks) > 1:
            return self._add_shard(plain(given), placement, place)[0]
        (node, view), memory = self._memories.read(given, place)
        if memory is None or (not view and memory.is_summarized):
            return node
        return self._log.add(
            Site(place, "view"), self._memories.summary(plain(given)), [(node, view)]
        )

    def _add_shard(
        self, local: Any, placement: Placement, place: Place
    ) -> tuple[int, Any, Any, Any]:
        """Returns the new node, its summary, and its real and exact tensors."""
        edge, _ = self._memories.read(local, place)
        real, exact = placement.embedded(local), self._memories.exact(local)
        exact = None if exact is None else placement.embedded(exact)
        summary = summary_of(real, exact, is_wide=self._log.plan.is_exact)
        node = self._log.add(Site(place, "shard"), summary, [edge], placement.arguments)
        return node, summary, real, exact

    def _take_shard(self, local: Any, placement: Placement) -> None:
        node, summary, real, exact = self._add_shard(local, placement, Place(None))
        elements = None
        if self._log.plan.is_at_hand:
            elements = raw_of(real.clone()), _elements(real if exact is None else exact)
        self._log.note_whole(digest_of(local.cpu()) or 0, node, summary, elements)

    def _look_up(self, value: Any, place: Place) -> int | None:
        is_tensor = isinstance(value, torch.Tensor)
        node: int | None = self.aside(self._find, value, place) if is_tensor else None
        return node

    def _find(self, given: Any, place: Place) -> int | None:
        """Returns the node that a tensor's memory holds, if it is complete."""
        if (tensor := plain(given)) is None or torch.nn.parameter.is_lazy(given):
            return None
        if self._memories.of(tensor).arrival or self._memories.is_unwritten(given):
            return None
        return self._memories.read(given, place)[0][0]

    def _take(self, given: Any) -> None:
        """Notes a tensor that is taken as a value, so that its bits lead back to its node."""
        if (tensor := plain(given)) is None or not is_readable(tensor):
            return
        if tensor.numel() * tensor.element_size() > 2 * tensor.untyped_storage().nbytes() + 2**20:
            return  # it is expanded, and may stand for more than memory holds
        if placement := placement_of(given):
            self._take_shard(tensor, placement)
            return
        (node, view), memory = self._memories.read(tensor, Place(None))
        if (summary := self._memories.summary(tensor, on_host=True)) is None or memory is None:
            return
        if view or memory.seal != summary.digest or not memory.is_summarized:
            places = self._memories.views.get(id(given), ()) if view else ()
            node = self._log.add(Site((Place(None), *places)[-1], "view"), summary, [(node, view)])

        def exact() -> Any:
            found = self._memories.exact(tensor)
            return _elements(tensor if found is None else found)

        self._log.note_taken(node, summary, exact)

    def _numpy(self, frame: FrameType, real: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = real(tensor, *args, **kwargs)
        place = caller_place()
        steers = self._log.plan.steers and tensor.is_floating_point()
        if steers and (exact := self.aside(self._leave, tensor, place)) is not None:
            self.aside(self._steer_array, found, tensor, exact, place)
        else:
            self.aside(self._take, tensor)
            self.aside(self._leave, tensor, place)
        return found

    def _steer_array(self, array: Any, tensor: Any, exact: Any, place: Place) -> None:
        """Gives NumPy the exact value, rounded only once. The array may share a tensor's memory."""
        edge, _ = self._memories.read(tensor, place)
        if self._memories.of(tensor).as_input is None:  # the user's own input must keep its bits
            array[...] = _elements(exact).reshape(array.shape)
        summary = summary_of(torch.from_numpy(array.copy()), exact.cpu(), is_wide=True)
        assert summary is not None
        node = self._log.add(Site(place, "number"), summary, [edge])
        self._log.note_taken(node, summary, partial(_elements, exact))
        if array.ctypes.data == tensor.data_ptr():
            self._memories.note_written(tensor, node, summary, place, is_new=False)

    def _detach(self, frame: FrameType, real: Any, tensor: Any) -> Any:
        """Notes where the user cuts the way back, since a run then lacks a part of its backward."""
        __tracebackhide__ = True
        if tensor.requires_grad and torch.is_grad_enabled() and frame_owner(frame) is Owner.USER:
            if (place := caller_place()).where == self._log.plan.attaches:
                return tensor
            self.aside(self._add_detach, tensor, place)
        return call_for_user(real, (tensor,))

    def _add_detach(self, tensor: Any, place: Place) -> None:
        if (node := self._find(tensor, place)) is not None:
            site = Site(place._replace(op="aten.detach", phase="forward"), "detach")
            self._log.add(site, None, [(node, 0)])

    def _tolist(self, frame: FrameType, real: Any, tensor: Any) -> Any:
        __tracebackhide__ = True
        found = real(tensor)
        exact = self.aside(self._leave, tensor, place := caller_place())
        if exact is not None and self._log.plan.steers:
            with Unobserved():
                return real(exact)
        if tensor.is_floating_point():
            self.aside(self._add_numbers, tensor, exact, place)
        return found

    def _leave(self, given: Any, place: Place) -> Any:
        """Notes that Python is about to read a tensor. Returns its exact value, if it has one."""
        if (tensor := plain(given)) is None or not is_readable(tensor):
            return None
        if self._memories.of(tensor).shadow is None:
            return None
        edge, _ = self._memories.read(tensor, place)
        if (exact := self._memories.exact(tensor)) is None or torch.equal(exact, tensor):
            return exact
        self._log.plan.has_escapes = True
        if not is_float(tensor.dtype):
            self.note_tie(place, [edge])
        elif not self._log.plan.steers:
            self._log.add(Site(place, "number", bits=_bits(tensor)), None, [edge])
        return exact

    def note_tie(self, place: Place, edges: list[Edge]) -> None:
        """From here on the real choices hold, since shapes or Python's numbers follow them."""
        self._log.add(Site(place, "tie"), None, edges)
        self._log.plan.has_escapes = True
        self._memories.drop_shadows(floats=False)

    def _add_numbers(self, tensor: Any, exact: Any, place: Place) -> None:
        if (own := plain(tensor)) is None or not is_readable(own) or own.numel() > _MOST_NUMBERS:
            return
        edge, _ = self._memories.read(tensor, place)
        pairs = zip(to_numpy(own), to_numpy(own if exact is None else exact), strict=True)
        for position, (number, exact_number) in enumerate(pairs):
            self._add_number(tensor, float(number), exact_number, place, (edge[0], position + 1))

    def enter_item(self, call: Call) -> Finish | None:
        """Sees `item`, or a conversion to `bool` or `float`."""
        tensor = call.args[0]
        if plain(tensor) is None or not tensor.is_floating_point():
            self._leave(tensor, call.place)
            return None
        edge, _ = self._memories.read(tensor, call.place)
        exact = self._memories.exact(tensor)
        number = None if exact is None else float(exact)
        if number is not None and self._log.plan.steers:
            call.function = lambda _: number
        return lambda real: self._add_number(tensor, real, number, call.place, edge)

    def enter_decision(self, call: Call) -> Finish | None:
        """Sees an op that compares two tensors for Python, which may then end a loop."""
        plan, function = self._log.plan, call.function
        if not plan.is_at_hand:  # only a rerun can follow the exact answer
            return None

        def exact_answer(real: bool) -> bool:
            answer: bool | None = self.aside(self._decide, function, call)
            plan.has_escapes |= answer not in (None, real)
            return real if answer is None else answer

        if not plan.steers:
            return exact_answer
        call.function = lambda *args, **kwargs: exact_answer(function(*args, **kwargs))
        return None

    def _decide(self, function: Callable[..., bool], call: Call) -> bool | None:
        if not all(plain(each) is each and is_readable(each) for each in call.tensors):
            return None
        given = []
        for tensor in call.tensors:
            self._memories.read(tensor, call.place)  # which drops an exact value that is stale
            exact = self._memories.exact(tensor)
            given.append(tensor.to(widened(tensor.dtype)) if exact is None else exact)
        with checks.unheard():
            return function(*given, *call.args[len(given) :], **call.kwargs)

    def _add_number(self, tensor: Any, real: float, exact: Any, place: Place, edge: Edge) -> None:
        wide = np.array([real if exact is None else exact], np.float64)
        summary = sketches.summarize(Raw("float64", (), struct.pack("<d", real)), wide)
        assert summary is not None
        bits = 0 if self._log.plan.steers and exact is not None else _bits(tensor)
        node = self._log.add(Site(place, "number", bits=bits), summary, [edge])
        self._log.note_taken(node, summary, lambda: wide)
        if sketches.has_error(summary):
            self._log.plan.has_escapes = True
            self._log.note_number(real, node)

    def watch_model(self) -> None:
        """Takes what the outermost module that is running will return.

        A trace function on its frame does that, since a global hook would make Dynamo warn.
        """
        if self._is_in_model or (outermost := outermost_forward(sys._getframe())) is None:
            return
        self._is_in_model, name = True, f"the output of {type(module_of(outermost)).__name__}"

        def take(returned: object) -> None:
            self._is_in_model = False
            self.aside(self._add_model_output, name, returned)

        on_return(outermost, take)

    def _add_model_output(self, name: str, returned: Any) -> None:
        parts: Any = returned.items() if isinstance(returned, dict) else ()
        parts = enumerate(returned) if isinstance(returned, list | tuple) else parts
        for path, each in [(name, returned), *((f"{name}[{key!r}]", x) for key, x in parts)]:
            if isinstance(each, torch.Tensor) and (tensor := plain(each)) is not None:
                node = self.node_of(tensor, Place(None))
                self._log.add_model_output(path, node, dtype_name(tensor.dtype), tuple(each.shape))


def _elements(tensor: Any) -> Any:
    """Returns a flat copy for NumPy, in float64 unless it holds integers."""
    if is_float(tensor.dtype):
        return to_numpy(tensor.to(widened(tensor.dtype))).copy()
    return np.from_dlpack(tensor.cpu().contiguous()).flatten()


def _bits(tensor: Any) -> int:
    return sketches.significand_bits(dtype_name(tensor.dtype))
