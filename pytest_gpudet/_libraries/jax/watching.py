"""See each primitive that JAX runs on this thread, and each array that leaves it."""

import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax._src import core, source_info_util
from jax._src.array import ArrayImpl

from pytest_gpudet._libraries import problems, sketches
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.jax import constants, exact
from pytest_gpudet._libraries.jax.arrays import flat, holds_floats, is_array, on_host
from pytest_gpudet._libraries.jax.graph import Graph, Op, Value
from pytest_gpudet._libraries.jax.places import current_source, place_of
from pytest_gpudet._libraries.nodes import NodeLog, Site
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._patching.callers import Place, own_stack
from pytest_gpudet._patching.following import TRACING_SLOWS_ALL
from pytest_gpudet._patching.functions import patch

_TO_PYTHON = "__float__", "__int__", "__index__", "__bool__", "item", "tolist"
_SHORTCUTS = "_run_python_pjit", "device_put"  # they bind no primitive if nothing is being traced
_MOST_NUMBERS = 256  # of an array that becomes a list, each of which then gets a node


class Watcher(core.EvalTrace):  # type: ignore[misc]
    """Takes the place of JAX's own outermost interpreter, and runs each primitive as that does."""

    def __init__(self, log: NodeLog, is_paused: Callable[[], bool]) -> None:
        super().__init__()
        self._log, self._is_paused, self._graph = log, is_paused, Graph(log)
        self._is_busy = False

    def start(self, stack: ExitStack) -> None:
        stack.callback(constants.watch())
        if self._log.plan.steers:
            stack.enter_context(constants.tracing_anew())
        stack.callback(patch(core.OpaqueTraceState, "__init__", self._opaque_state))
        stack.callback(patch(core, "trace_state_clean", self._is_clean))
        stack.callback(patch(source_info_util, "current", current_source))
        stack.callback(patch(jax.stages.Compiled, "__call__", self._call_compiled))
        for name in _TO_PYTHON:
            stack.callback(patch(ArrayImpl, name, self._to_python))
        stack.enter_context(core.set_current_trace(self))
        self._log.lookups.append(self._look_up)

    def _is_clean(self, frame: FrameType, real: Any) -> bool:
        """Hide this trace from JAX's check for a transformation, in which it refuses some calls."""
        if core.trace_ctx.trace is not self or frame.f_code.co_name in _SHORTCUTS:
            return bool(real())
        with core.set_current_trace(core.eval_trace):
            return bool(real())

    def _opaque_state(self, frame: FrameType, real: Any, state: Any, reference: Any) -> None:
        """Hide it from Flax too, which lets only the trace that made a variable change it."""
        real(state, core.eval_trace._weakref if reference() is self else reference)

    def _aside(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work. If that fails, the trace is incomplete."""
        if self._is_busy or self._is_paused():
            return None
        self._is_busy, tracer = True, sys.gettrace() if TRACING_SLOWS_ALL else None
        if tracer:
            sys.settrace(None)
        try:
            with core.set_current_trace(core.eval_trace):
                return work(*args)
        except Exception as error:
            self._log.hidden_by.add(UNFOLLOWED)
            problems.note("follow JAX's arrays", error)
            return None
        finally:
            self._is_busy = False
            if tracer:
                sys.settrace(tracer)

    def process_primitive(self, primitive: Any, args: Any, parameters: Any, /) -> Any:
        __tracebackhide__ = True
        place = place_of(source_info_util.current(), primitive)
        inputs = self._aside(self._read, args, place, parameters.get("donated_invars", ()))
        result = super().process_primitive(primitive, args, parameters)
        if inputs is not None:
            reals = result if primitive.multiple_results else [result]
            op = Op(primitive, parameters, inputs, place)
            self._hold(self._aside(self._graph.record, op, reals))
        return result

    def _read(self, args: Any, place: Place, is_donated: Sequence[bool] = ()) -> list[Value]:
        found = [self._graph.read(each, place) for each in args]
        if not any(is_donated):
            return found
        donated = (each.node for each in compress(found, is_donated))
        self._log.plan.changes_inputs |= not self._graph.given.isdisjoint(donated)
        return [x._replace(real=x.real.copy()) if is_array(x.real) else x for x in found]

    def _hold(self, values: list[Value] | None) -> None:
        for value in values or ():
            self._graph.hold(value)

    def process_call(self, primitive: Any, function: Any, args: Any, parameters: Any, /) -> Any:
        __tracebackhide__ = True
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        __tracebackhide__ = True
        return self.process_call(primitive, function, rest[-1], {})

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, function: Any, args: Any, **parameters: Any) -> Any:
        __tracebackhide__ = True
        run = partial(super().process_shard_map, primitive, function, args, **parameters)
        return self._opaque(run, args, place_of(source_info_util.current(), primitive))

    def _call_compiled(self, frame: FrameType, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = partial(real, *args, **kwargs)
        return self._opaque(run, (args[1:], kwargs), _place(frame, "jax.stages.Compiled"))

    def _opaque(self, run: Callable[[], Any], args: Any, place: Place) -> Any:
        """Run code that has no jaxpr at hand, and so no exact value."""
        __tracebackhide__ = True
        inputs = self._aside(self._read, filter(is_array, jax.tree.leaves(args)), place)
        result = run()
        if inputs is not None:
            reals = [each for each in jax.tree.leaves(result) if is_array(each)]
            self._hold(self._aside(self._graph.record_opaque, inputs, place, reals))
        return result

    def _look_up(self, array: Any, place: Place) -> int | None:
        if not is_array(array) or array.is_deleted():
            return None
        value: Value | None = self._aside(self._graph.read, array, place)
        return None if value is None else value.node

    def take(self, array: Any) -> None:
        """Note an array that is taken as a value, so that its bits lead back to its node."""
        if value := self._graph.known(array):
            self._aside(self._take, value)

    def _take(self, value: Value) -> None:
        if (summary := self._graph.summary(value)) is not None:
            node = self._graph.node_of(value, Place(None))
            self._log.note_taken(node, summary, lambda: flat(_exact_elements(value)).copy())

    def _to_python(self, frame: FrameType, real: Any, array: Any, /, *args: Any) -> Any:
        __tracebackhide__ = True
        found, value = real(array, *args), self._graph.known(array)
        if value is None or not self._aside(self._leave, value, _place(frame)):
            return found
        self._log.plan.has_escapes = True
        return getattr(value.exact, real.__name__)(*args) if self._log.plan.steers else found

    def _leave(self, value: Value, place: Place) -> bool:
        """Note that Python has read an array. Return whether its exact value differs."""
        log, real, wide = self._log, on_host(value.real), _exact_elements(value)
        differs = value.exact is not None and not np.array_equal(real, wide, equal_nan=True)
        edges = [] if value.node is None else [(value.node, 0)]
        if not holds_floats(real):
            if differs and not log.plan.steers:
                log.add(Site(place, "tie"), None, edges)
            return differs
        site = Site(place, "number", bits=sketches.significand_bits(real.dtype.name))
        if wide.dtype.kind == "c" or wide.size > _MOST_NUMBERS:
            log.add(site, None, edges)
            return differs
        numbers, site = (wide, site._replace(bits=0)) if log.plan.steers else (real, site)
        for number, own in zip(map(float, numbers.flat), wide.reshape(-1, 1), strict=True):
            summary = sketches.summarize(Raw("float64", (), struct.pack("<d", number)), own)
            assert summary is not None
            node = log.add(site, summary, edges)
            log.note_taken(node, summary, own.copy)
            if sketches.has_error(summary):
                log.note_number(number, node)
        return differs


def _exact_elements(value: Value) -> Any:
    return on_host(exact.widen(value.best))


def _place(frame: FrameType, op: str | None = None) -> Place:
    stack = own_stack(frame)
    return Place(stack[-1] if stack else None, stack, op)
