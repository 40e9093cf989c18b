"""Write each op's outputs down as nodes, with the nodes and numbers that they were made from."""

import itertools
import re
import struct
import sys
import weakref
import zlib
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.adapter import Raw
from pytest_gpudet._libraries.nodes import GENERATOR, Argument, Edge, NodeLog, Site, Update
from pytest_gpudet._libraries.torch import values
from pytest_gpudet._libraries.torch.layouts import plain, raw_of
from pytest_gpudet._libraries.torch.ops.calls import Call, Finish, Stage, tensors
from pytest_gpudet._libraries.torch.ops.memories import Memories
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._libraries.torch.optimizers import steps_in_progress
from pytest_gpudet._patching.attributes import replace, together
from pytest_gpudet._patching.callers import Place

_TENSOR = torch._C.TensorBase
_ITEM = "aten._local_scalar_dense"
_COLLECTIVE = re.compile(r"c10d\.(?!barrier|send|monitored)")
_FOR_EACH = re.compile(r"aten\._(foreach_|fused_(adam|sgd|adagrad))")
_ONLY_SHAPE = re.compile(r"aten\.(\w+_like|new_\w+|copy_)$")  # of its first argument is used
_PRODUCT = re.compile(r"aten\.(\w*mm|\w*convolution\w*|_cudnn_rnn\w*)$")
_BATCH_NORM = re.compile(r"aten\.(native|cudnn|miopen)_batch_norm$")
_BITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24}
_PRECISIONS = {"tf32": 11, "bf16": 8}
_MOST_LISTED = 8  # items of a list that is an argument


class _Part(NamedTuple):
    """What one op was given. An op on lists of tensors has a part for each position."""

    edges: list[Edge]
    names: tuple[str, ...]
    on: str
    arguments: tuple[Argument, ...]


class _Habits(NamedTuple):
    """What follows from an op's name and schema."""

    is_for_each: bool
    is_product: bool
    unread: frozenset[str]  # the arguments whose elements it does not read


class GraphRecorder(Stage):
    needs_place = True

    def __init__(self, log: NodeLog) -> None:
        self._log, self._memories = log, Memories(log)
        self._habits: dict[str, dict[object, _Habits]] = {}
        self._modules: set[str | None] = {None}  # whose weights have been named
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._stepping: Any = None  # the outermost optimizer whose step is in progress
        self._update: Update | None = None
        self._states_named = 0

    def forget(self) -> None:
        self._memories.forget()

    def sees(self, kind: Kind) -> bool:
        is_noted = kind.is_empty or kind.name == _ITEM or bool(_COLLECTIVE.match(kind.name))
        return is_noted or not kind.idle

    def enter(self, call: Call) -> Finish:
        if call.kind.idle:
            return partial(self.note_idle, call)
        return partial(self.add, call, self.inputs(call))

    def start(self, stack: ExitStack) -> None:
        """Sees optimizers' steps, and the tensors that are taken as values."""
        before = optimizers.register_optimizer_step_pre_hook(self._before_step)
        after = optimizers.register_optimizer_step_post_hook(self._after_step)
        reads = replace(values, "on_read", self._note_view)
        stack.callback(together(before.remove, after.remove, reads))

    def inputs(self, call: Call) -> list[_Part]:
        """Reads what an op is given, before it runs."""
        kind, place, args = call.kind, call.place, call.args
        if place.module not in self._modules:
            self._modules.add(place.module)
            self._memories.name_running_model(sys._getframe())
        if self._stepping is not None and place.module is None and not torch.is_grad_enabled():
            call.place = place = place._replace(phase="optimizer")
            self._name_state()
        if kind.parameters:
            rest = kind.parameters[len(args) :]
            given = [(name, x) for (name, _), x in zip(kind.parameters, args, strict=False)]
            given += [(name, call.kwargs.get(name, default)) for name, default in rest]
        else:  # a Triton kernel
            given = [(f"argument {n}", x) for n, x in enumerate(args)] + [*call.kwargs.items()]
        habits = self._habits_of(call)
        for name, _ in given if kind.writes else ():
            if name in habits.unread:
                for tensor in tensors(dict(given)[name]):
                    self._memories.prepare_write(tensor, place)
        given = [each for each in given if each[0] not in habits.unread]
        if not habits.is_for_each:
            return [self._part(call, given)]
        count = len(args[0])
        return [
            self._part(call, [(name, _item(x, position, count)) for name, x in given])
            for position in range(count)
        ]

    def _habits_of(self, call: Call) -> _Habits:
        kind = call.kind
        known = self._habits.setdefault(kind.name, {})
        if (habits := known.get(key := id(kind.parameters))) is None:
            unread = {name for _, name in kind.scratch_arguments}
            # An `out=` argument is given by keyword, and the first one is written in place.
            unread |= {name for n, name in kind.writes or () if n and name in call.kwargs}
            if kind.parameters and (kind.overwrites or _ONLY_SHAPE.match(kind.name)):
                unread.add(kind.parameters[0][0])
            is_for_each, is_product = _FOR_EACH.match(kind.name), _PRODUCT.match(kind.name)
            habits = known[key] = _Habits(bool(is_for_each), bool(is_product), frozenset(unread))
        return habits

    def _part(self, call: Call, given: list[tuple[str, Any]]) -> _Part:
        edges: list[Edge] = []
        names: list[str] = []
        arguments: list[Argument] = []
        on = ""
        for name, value in given:
            kind = type(value)
            if kind is float or kind is int or kind is bool or value is None:
                arguments.append((name, value))
            elif found := tensors(value):
                for tensor in found:
                    if tensor.requires_grad and call.place.module and call.place.phase == "forward":
                        self._name_if_new(tensor)
                    edge, memory = self._memories.read(tensor, call.place)
                    if edge is not None:
                        edges.append(edge)
                        names.append((memory and memory.name) or name)
                        on = on or (memory.owner if memory else "")
            elif kind is str:  # another's op may be given any text, and a secret too
                arguments.append((name, value if call.kind.is_aten else _hidden(value)))
            elif kind in (list, tuple, complex):
                is_short = kind is complex or len(value) <= _MOST_LISTED
                if kind is complex or all(type(each) in (int, bool, float) for each in value):
                    arguments.append((name, repr(value) if is_short else _hidden(repr(value))))
        if call.kind.draws and dict(arguments).get("dropout_p") != 0:
            arguments = [each for each in arguments if each[0] != GENERATOR]
            arguments.append((GENERATOR, call.generator_state()))
        return _Part(edges, tuple(names), on, tuple(arguments))

    def _name_if_new(self, tensor: Any) -> None:
        """Names the weights of a model that has the same paths as an earlier one."""
        base = tensor if tensor._base is None else tensor._base
        is_weight = type(base) is torch.nn.Parameter and base.layout == torch.strided
        if is_weight and not (memory := self._memories.of(base)).is_weight:
            self._memories.name_running_model(sys._getframe())
            memory.is_weight = True

    def add(self, call: Call, parts: list[_Part], result: Any) -> None:
        """Adds a node for each tensor that an op has written or returned."""
        kind, place, outputs = call.kind, call.place, call.outputs(result)
        habits, is_finished = self._habits_of(call), not call.may_be_unfinished
        bits = _working_bits(call) if habits.is_product else 0
        is_split = habits.is_for_each and parts and len(outputs) % len(parts) == 0
        if len(parts) != 1 and not is_split:
            edges = [edge for part in parts for edge in part.edges]
            parts = [_Part(edges, ("self",) * len(edges), "", ())]
        made = len(outputs) if kind.writes == () else 0
        if _BATCH_NORM.match(kind.name) and call.args[5]:  # its schema hides that it writes these
            outputs += tensors(call.args[3:5])
        for number, given in enumerate(outputs):
            output, position = divmod(number, len(parts))
            edges, names, on, arguments = parts[position]
            tensor = plain(given) if is_finished else None
            raw = None if tensor is None else raw_of(tensor, is_new=number < made and kind.is_aten)
            node = self._log.add(Site(place, "op", output, names, on, bits), raw, edges, arguments)
            if tensor is not None and number < made:
                self._memories.note_new(tensor, node)
            else:
                self._memories.note_written(given, node, place, is_new=number < made)
        if kind.scratch:
            for each in tensors(result):
                if not any(each is output for output in outputs):
                    self._memories.note_unwritten(each)

    def note_idle(self, call: Call, result: Any) -> None:
        """Sees an op that computes nothing: an allocation, an `item`, or a collective."""
        name = call.kind.name
        if call.kind.is_empty:
            self._memories.note_unwritten(result)
        elif name == _ITEM and type(result) is float:
            edge, _ = self._memories.read(tensor := call.args[0], call.place)
            site = Site(call.place, "number", bits=_BITS.get(tensor.dtype, 0))
            raw = Raw("float64", (), struct.pack("<d", result))
            self._log.add(site, raw, [edge] if edge else [], ())
        elif _COLLECTIVE.match(name):
            for tensor in filter(lambda each: each is not None, map(plain, tensors(call.args[0]))):
                self._memories.of(tensor).sender = call.place

    def _note_view(self, tensor: Any) -> None:
        """Adds a node for a view that is taken as a value, so that its digest leads to its op."""
        with problems.contained("follow a tensor to its op"):
            place = Place(None)  # views are no ops, so its line is not known
            if (local := plain(tensor)) is not None and self._memories.of(local).node >= 0:
                edge, _ = self._memories.read(local, place)
                if edge is not None and edge[1]:
                    self._log.find_or_add(Site(place, "view"), raw_of(local), [edge])

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if self._stepping is not None and steps_in_progress(sys._getframe()) > 1:
            return
        with problems.contained("see a step of PyTorch"):
            self._stepping, self._states_named = optimizer, -1
            self._name_state()
            state = {
                f"{key} of {name}": value
                for name, parameter in self._parameters().items()
                for key, value in optimizer.state.get(parameter, {}).items()
                if isinstance(value, _TENSOR)
            }
            if optimizer not in self._optimizers:
                self._optimizers[optimizer] = next(self._numbers)
            with torch._C._DisableTorchDispatch():
                rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            before, held = self._nodes(self._parameters()), self._nodes(state)
            self._update = Update(self._optimizers[optimizer], before, held, {}, rates)

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if optimizer is self._stepping:
            with problems.contained("see a step of PyTorch"):
                if self._update is not None:
                    after = self._nodes(self._parameters())
                    self._log.add_update(self._update._replace(after=after))
            self._stepping = self._update = None

    def _parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        groups = self._stepping.param_groups
        for number, each in enumerate(x for group in groups for x in group["params"]):
            if not torch.nn.parameter.is_lazy(each) and (tensor := plain(each)) is not None:
                memory = self._memories.of(tensor)
                name = memory.owner
                if not name or name in found:
                    name = f"parameter {number}"
                    self._memories.name(each, memory.name or "param", memory.owner or name)
                memory.is_weight = True
                found[name] = each
        return found

    def _name_state(self) -> None:
        """Names what the optimizer holds. It makes that within its first step."""
        state = self._stepping.state
        if len(state) == self._states_named:
            return
        self._states_named = len(state) if all(state.values()) else -1
        for name, parameter in self._parameters().items():
            for key, value in (("grad", parameter.grad), *state.get(parameter, {}).items()):
                if isinstance(value, _TENSOR):
                    self._memories.name(value, str(key), name)

    def _nodes(self, named: dict[str, Any]) -> dict[str, int]:
        place, found = Place(None, phase="optimizer"), {}
        for name, tensor in named.items():
            edge, _ = self._memories.read(tensor, place)
            if edge is not None and edge[1]:  # a part of one flat buffer
                found[name] = self._log.find_or_add(Site(place, "view"), raw_of(tensor), [edge])
            elif edge is not None:
                found[name] = edge[0]
        return found


def _item(value: Any, position: int, count: int) -> Any:
    return value[position] if type(value) in (list, tuple) and len(value) == count else value


def _hidden(text: str) -> str:
    return f"<{zlib.crc32(text.encode('utf-8', 'replace')) % 2**16:04x}>"


def _working_bits(call: Call) -> int:
    """Returns the precision of a product of float32 tensors, if a setting has lowered it."""
    if not call.tensors or call.tensors[0].dtype != torch.float32:
        return 0
    backends, is_matmul = torch.backends, call.kind.name.endswith("mm")
    if not hasattr(backends, "fp32_precision"):  # before 2.9
        allows = (backends.cuda.matmul if is_matmul else backends.cudnn).allow_tf32
        if call.tensors[0].is_cuda:
            return 11 if allows else 0
        return 8 if is_matmul and torch.get_float32_matmul_precision() == "medium" else 0
    if call.tensors[0].is_cuda:
        setting = backends.cuda.matmul if is_matmul else backends.cudnn.conv
    else:
        setting = backends.mkldnn.matmul if is_matmul else backends.mkldnn.conv
    return _PRECISIONS.get(setting.fp32_precision, 0)
