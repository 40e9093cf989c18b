"""Record each op's outputs as nodes, with the nodes and the numbers that they were made from."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.nodes import (
    GENERATOR,
    INEXACT,
    OWN_GENERATOR,
    Argument,
    Edge,
    NodeLog,
    Role,
    Site,
)
from pytest_gpudet._libraries.sketches import Summary
from pytest_gpudet._libraries.torch.layouts import plain
from pytest_gpudet._libraries.torch.ops.arguments import shown
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, Stage, tensors
from pytest_gpudet._libraries.torch.ops.graph import summaries
from pytest_gpudet._libraries.torch.ops.graph.collectives import Collectives
from pytest_gpudet._libraries.torch.ops.graph.escapes import Escapes, Unobserved
from pytest_gpudet._libraries.torch.ops.graph.exact import Exact, Outcome, Ran
from pytest_gpudet._libraries.torch.ops.graph.exact.equivalents import large_factor
from pytest_gpudet._libraries.torch.ops.graph.exact.kernels import working_bits
from pytest_gpudet._libraries.torch.ops.graph.memories import Memories
from pytest_gpudet._libraries.torch.ops.graph.names import Names
from pytest_gpudet._libraries.torch.ops.graph.shadows import is_float, widened
from pytest_gpudet._libraries.torch.ops.graph.shortcut import Shortcut, is_pure
from pytest_gpudet._libraries.torch.ops.graph.steps import Steps
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._patching.callers import Place

_ITEM, _LIFT = "aten._local_scalar_dense", "aten.lift_fresh"
_DECISIONS = frozenset({"aten.equal", "aten.allclose"})  # they give Python a boolean
_FOR_EACH = re.compile(r"aten\._(foreach_|fused_(adam|sgd|adagrad)|amp_foreach)")
# These ops read only the shape of their first argument.
_ONLY_SHAPE = re.compile(r"aten\.(\w+_like|new_\w+|(_foreach_)?copy_)$")
_PRODUCT = re.compile(r"aten\.(\w*mm|\w*convolution\w*|_cudnn_rnn\w*)$")
_COPIES = frozenset({"aten._to_copy", "aten.clone", "aten.copy_", "aten._foreach_copy_"})
_COPIES |= {"aten.split_with_sizes_copy"}  # FSDP copies its parameters out of a buffer with it


class _Part(NamedTuple):
    """What one op was given. An op on lists of tensors has a part for each position."""

    edges: list[Edge]
    names: tuple[str, ...]
    on: str
    arguments: tuple[Argument, ...]
    takes_rounded_number: bool = False
    views: tuple[tuple[int, Place], ...] = ()


class _Habits(NamedTuple):
    """What follows from an op's name and schema."""

    is_for_each: bool
    is_product: bool
    unread: frozenset[str]  # the arguments whose elements it does not read
    reads_all: bool  # each output comes from all of its tensors
    is_pure: bool  # it may take the shortcut


class _Before(NamedTuple):
    """What is noted of a call before it runs."""

    parts: list[_Part]
    compute: Callable[[Ran], Outcome]
    generator_state: str | None
    digests: dict[int, int | None]  # by id, of each tensor that a custom kernel may write


class GraphRecorder(Stage):
    needs_place = True

    def __init__(self, log: NodeLog, is_paused: Callable[[], bool]) -> None:
        self._log, self._memories = log, Memories(log)
        self._exact = Exact(log, self._memories)
        self._shortcut = Shortcut(log, self._memories)
        self._escapes = Escapes(log, self._memories, is_paused)
        self._names = Names(self._memories, log.plan)
        self._steps = Steps(log, self._memories, self._escapes, self._names)
        self._collectives = Collectives(log, self._memories)
        self._habits: dict[tuple[str, int], _Habits] = {}
        self._measure = log.plan.measure
        self.views = self._memories.views if log.plan.is_at_hand else None

    def start(self, stack: ExitStack) -> None:
        stack.callback(self._memories.close)
        if self._measure is None:
            stack.callback(self._note_changes)
            stack.callback(self._steps.watch())
            stack.callback(self._escapes.watch())
            stack.callback(self._collectives.watch())
        if self._log.plan.is_at_hand:
            stack.callback(self._memories.given.watch(self._memories.is_lasting))

    def _note_changes(self) -> None:
        with problems.contained("check the function's inputs"), Unobserved():
            self._memories.given.note_changes()

    def forget(self) -> None:
        if self._measure is not None:  # otherwise the memories' seals show what was written
            self._memories.close()

    def sees(self, kind: Kind) -> bool:
        if self._measure is not None:
            return kind.is_empty or not kind.idle
        is_noted = kind.is_empty or kind.name in (_ITEM, _LIFT) or kind.communicates
        return is_noted or not kind.idle or _is_higher_order(kind)

    def enter(self, call: Call) -> Finish | None:
        kind = call.kind
        if kind.is_empty:
            return partial(self._memories.note_unwritten, place=call.place)
        if self._measure is not None:
            return partial(
                self._add_digests, call, self._measure, *self._read(call, call.written())
            )
        if kind.name == _LIFT:
            return partial(self._memories.note_lifted, place=call.place)
        if kind.name in _DECISIONS:
            return self._escapes.enter_decision(call)
        is_in_step = self._steps.stepping is not None and not torch.is_grad_enabled()
        if is_in_step and call.place.module is None:
            call.place = call.place._replace(phase="optimizer")
        if (habits := self._habits_of(call)).is_pure and self._shortcut.suits(call):
            state = call.generator_state() if call.may_draw() else None
            return partial(self._add_pure, call, habits, state)
        with Unobserved():
            if kind.name == _ITEM:
                return self._escapes.enter_item(call)
            if kind.name == "aten.copy_" and self._memories.copies_bytes(*call.args[:2]):
                return None
            if kind.communicates:
                return self._collectives.enter(call)
            return partial(self._add, call, self._before(call))

    def _before(self, call: Call) -> _Before:
        kind, place = call.kind, call.place
        written, digests = call.written(), {}
        self._note_model(place)
        if kind.writes is None and not kind.idle:
            digests = {id(x): _digest(x) or None for x in written}
        parts, state = self._read(call, written)
        return _Before(parts, self._exact.prepare(call, written), state, digests)

    def _read(self, call: Call, written: list[Any]) -> tuple[list[_Part], str | None]:
        """Return what an op is given, and the state of any generator that it may draw from."""
        kind = call.kind
        parts = self._parts(call, written if kind.collides else [])  # it may write only a part
        for each in () if kind.idle else written:
            self._memories.prepare_write(each, call.place)
        return parts, call.generator_state() if kind.draws or not kind.is_aten else None

    def _note_model(self, place: Place) -> None:
        self._names.note_module(place.module)
        if place.phase == "optimizer":
            self._steps.name_state()
        elif place.module and place.phase == "forward" and not self._log.plan.is_at_hand:
            self._escapes.watch_model()

    def _parts(self, call: Call, buffers: list[Any]) -> list[_Part]:
        """Read an op's inputs, leaving out any of `buffers` that nothing has written yet."""
        habits = self._habits_of(call)
        if self._measure is not None and habits.reads_all and not buffers:
            # Diagnosis pairs an op with itself, so it needs no names for the arguments.
            edges = [self._memories.read(each, call.place)[0] for each in call.tensors]
            return [_Part(edges, (), "", (("numbers", repr(call.numbers)),))]
        given = [x for x in call.named_arguments().items() if x[0] not in habits.unread]
        if buffers and (unwritten := {id(x) for x in buffers if self._memories.is_unwritten(x)}):
            given = [(name, x) for name, x in given if id(x) not in unwritten]
        if not habits.is_for_each:
            return [self._part(call, given)]
        count = next(len(x) for _, x in given if type(x) in (list, tuple))
        return [
            self._part(call, [(name, _item(x, position, count)) for name, x in given])
            for position in range(count)
        ]

    def _habits_of(self, call: Call) -> _Habits:
        kind = call.kind
        if (habits := self._habits.get(key := (kind.name, id(kind.parameters)))) is None:
            unread = {name for _, name in kind.scratch_arguments}
            # An `out=` argument is given by keyword, and the first one is written in place.
            unread |= {name for n, name in kind.writes or () if n and name in call.kwargs}
            if kind.parameters and (kind.overwrites or _ONLY_SHAPE.match(kind.name)):
                unread.add(kind.parameters[0][0])
            is_for_each, is_product = _FOR_EACH.match(kind.name), _PRODUCT.match(kind.name)
            reads_all = not (unread or is_for_each)
            habits = self._habits[key] = _Habits(
                is_for_each=bool(is_for_each),
                is_product=bool(is_product),
                unread=frozenset(unread),
                reads_all=reads_all,
                is_pure=reads_all and is_pure(kind),
            )
        return habits

    def _part(self, call: Call, given: list[tuple[str, Any]]) -> _Part:
        edges: list[Edge] = []
        names: list[str] = []
        arguments: list[Argument] = []
        read: list[Any] = []  # what each edge stands for
        on, place, takes_number = "", call.place, False
        is_in_model = self._measure is None and place.module and place.phase == "forward"
        for name, value in given:
            kind = type(value)
            if kind is float and (node := self._log.number_behind(value, place)) is not None:
                edges.append((node, 0))
                names.append(name)
                read.append(value)
                takes_number = True
            if found := ((value,) if kind is torch.Tensor else tensors(value)):
                for tensor in found:
                    if is_in_model and tensor.requires_grad:
                        self._names.note_trained(tensor)
                    edge, memory = self._memories.read(tensor, place)
                    edges.append(edge)
                    read.append(tensor)
                    own_name, owner = memory.names_of(tensor) if memory else ("", "")
                    names.append(own_name or name)
                    on = on or owner
            else:
                arguments += shown(name, value, call.kind.is_aten)
        views = self._memories.viewed(read)
        return _Part(edges, tuple(names), on, tuple(arguments), takes_number, views)

    def _add_pure(self, call: Call, habits: _Habits, state: str | None, result: Any) -> None:
        """A pure op leaves its inputs as they were, so they can be read after it has run."""
        self._note_model(call.place)
        role: Role = "copy" if call.kind.name in _COPIES else "op"
        bits, large = (working_bits(call), large_factor(call)) if habits.is_product else (0, None)
        has_drawn = state is not None and state != call.generator_state()
        if has_drawn or not self._shortcut.add(call, result, role, bits, large):
            with Unobserved():
                before = self._before(call)._replace(generator_state=state)
            self._add(call, before, result)

    def _add(self, call: Call, before: _Before, result: Any) -> None:
        """Add a node for each tensor that an op has written or returned."""
        kind, state = call.kind, before.generator_state
        with Unobserved():
            outputs = tensors(result) if kind.idle else call.outputs(result)
            has_drawn = state is not None and state != call.generator_state()
            bits = working_bits(call) if self._habits_of(call).is_product else 0
            outcome = before.compute(ran := Ran(result, outputs, has_drawn, bits))
            if call.may_be_unfinished:
                _wait(call)
            parts = self._by_output(call, before.parts, len(outputs))
            if outcome.is_tie:
                self._escapes.note_tie(call.place, parts[0].edges)
            if (plan := self._log.plan).inspects and self._log.count in plan.wanted:
                plan.operands[self._log.count] = [*map(_on_host, self._exact.operands(call, ran))]
            nodes = _nodes(call, outputs, parts, state if has_drawn else None, bits)
            for number, (given, site, part) in enumerate(nodes):
                if id(given) in before.digests and before.digests[id(given)] == _digest(given):
                    continue  # the kernel has only read it
                exact = outcome.values and outcome.values[number]
                self._add_output(call, site, part, given, exact, outcome.noise)
            if plan.opens and plan.opens(call.place):
                for each in self._exact.parts(call, ran):
                    summary = summaries.summary_of(each, None, is_wide=True)
                    if self._log.count in plan.wanted:
                        plan.values[self._log.count] = _on_host(each)
                    self._log.add(Site(call.place, "part"), summary, parts[0].edges)
            self._keep_scratch(call, result, outputs)

    def _add_digests(
        self,
        call: Call,
        measure: Callable[[Any], Summary | None],
        parts: list[_Part],
        state: str | None,
        result: Any,
    ) -> None:
        """Do what `_add` does, for diagnosis, with no exact value and no wait for a GPU."""
        outputs, is_finished = call.outputs(result), not call.may_be_unfinished
        drawn_from = state if state is not None and state != call.generator_state() else None
        parts = self._by_output(call, parts, len(outputs))
        for given, site, part in _nodes(call, outputs, parts, drawn_from):
            summary = measure(given) if is_finished else None
            node = self._log.add(site, summary, part.edges, part.arguments)
            self._memories.note_written(
                given, node, summary, call.place, is_new=_is_new(call, given)
            )
        self._keep_scratch(call, result, outputs)

    def _by_output(self, call: Call, parts: list[_Part], count: int) -> list[_Part]:
        """Return the inputs for `count` outputs, which cycle through the list."""
        if len(parts) == 1 or (parts and count % len(parts) == 0):
            return parts
        if count == len(parts) + 1:  # one more output, such as the overflow flag of unscaling
            return [*parts, _Part([], (), "", ())]
        edges = [edge for part in parts for edge in part.edges]
        return [_Part(edges, ("self",) * len(edges), "", ())]

    def _add_output(
        self, call: Call, site: Site, part: _Part, given: Any, exact: Any, noise: float
    ) -> None:
        plan, node, summary = self._log.plan, self._log.count, None
        if (tensor := plain(given)) is not None and summaries.is_readable(tensor):
            if node in plan.given and math.prod(plan.given[node].shape) == tensor.numel():
                exact, noise = (
                    torch.as_tensor(plan.given[node])
                    .reshape(tensor.shape)
                    .to(tensor.device, copy=True),
                    0,
                )
            if plan.rounds and summaries.digest_of(tensor, on_host=plan.on_host) in plan.rounds:
                exact, site, part = None, Site(site.place, "weight"), _Part([], (), "", ())
            self._exact.store(call, tensor, exact, noise)
            summary = self._memories.summary(tensor)
            if node in plan.wanted:
                plan.values[node] = _on_host(tensor if exact is None else exact)
        if part.takes_rounded_number:
            noise = noise or INEXACT
        node = self._log.add(site, summary, part.edges, part.arguments, noise)
        self._memories.note_written(given, node, summary, call.place, is_new=_is_new(call, given))

    def _keep_scratch(self, call: Call, result: Any, outputs: list[Any]) -> None:
        """Give scratch memory a node with no value, since it may hold garbage."""
        for each in tensors(result) if call.kind.scratch else ():
            if not any(each is output for output in outputs):
                self._memories.note_scratch(each, self._log.add(Site(call.place, "write"), None))


def _nodes(
    call: Call, outputs: list[Any], parts: list[_Part], drawn_from: str | None, bits: int = 0
) -> Iterator[tuple[Any, Site, _Part]]:
    """Yield each output with its site and its inputs. `drawn_from` is a generator's state."""
    role, generator = _role(call, outputs), "" if drawn_from is None else _generator(call)
    for number, given in enumerate(outputs):
        output, position = divmod(number, len(parts))
        part = parts[position]
        if generator:
            others = (each for each in part.arguments if each[0] != GENERATOR)
            part = part._replace(arguments=(*others, (GENERATOR, drawn_from)))
        site = Site(call.place, role, output, part.names, part.on, bits, 0, generator)
        yield given, site._replace(views=part.views) if part.views else site, part


def _is_new(call: Call, output: Any) -> bool:
    return not call.kind.writes and not any(output is each for each in call.tensors)


def _role(call: Call, outputs: list[Any]) -> Role:
    if call.kind.name in _COPIES:
        kinds = {is_float(each.dtype) or each.dtype for each in (*call.tensors, *outputs)}
        return "copy" if len(kinds) == 1 else "op"
    return "op" if call.kind.is_aten else "kernel"


def _is_higher_order(kind: Kind) -> bool:
    """Whether an op takes functions, as `flex_attention` does. We cannot see the ops within it."""
    return kind.idle and kind.writes is None


def _digest(tensor: Any) -> int | None:
    return summaries.digest_of(tensor) if plain(tensor) is tensor else 0


def _on_host(tensor: Any) -> Any:
    copy = tensor.detach().to("cpu", widened(tensor.dtype), copy=True).resolve_conj()
    return torch._C.TensorBase.numpy(copy)  # `Tensor.numpy` is patched, and would add nodes


def _wait(call: Call) -> None:
    for each in call.tensors:
        if each.is_cuda and summaries.is_readable(each):
            torch.cuda.current_stream(each.device).synchronize()


def _generator(call: Call) -> str:
    is_own = any(each is not torch.default_generator for each in call.generators)
    return OWN_GENERATOR if is_own else "PyTorch's global generator"


def _item(value: Any, position: int, count: int) -> Any:
    return value[position] if type(value) in (list, tuple) and len(value) == count else value
