"""Record each primitive's outputs as nodes, with their exact values.

A jitted function runs as it always does. Its jaxpr is then interpreted beside it, one equation at a
time, so that the arrays within it get nodes and lines too.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.inputs import PROBED, Input, Inputs
from pytest_gpudet._libraries.jax import constants, exact
from pytest_gpudet._libraries.jax.arrays import (
    ById,
    flat,
    holds_floats,
    is_array,
    on_host,
    summary_of,
)
from pytest_gpudet._libraries.jax.places import place_of
from pytest_gpudet._libraries.nodes import INEXACT, TIE, Argument, NodeLog, Role, Site, rounded
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._libraries.sketches import Summary, significand_bits
from pytest_gpudet._patching.callers import Place

_CALLS = frozenset({"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"})
_COPIES = frozenset({"convert_element_type", "copy", "device_put", "stage", "reduce_precision"})
_STEPS = frozenset({"round", "floor", "ceil"})  # they choose among whole numbers
_MOST_TURNS = 128  # of a loop that are interpreted. A longer one is compiled, and is one node
_TF32 = 11  # bits of the significand, in which a GPU multiplies float32 by default


class Value(NamedTuple):
    """An array of the run. A constant has no node, and is an argument of the ops that read it."""

    real: Any
    exact: Any = None  # a NumPy array, or None where it equals the real one
    node: int | None = None

    @property
    def best(self) -> Any:
        return self.real if self.exact is None else self.exact


class Op(NamedTuple):
    primitive: Any
    parameters: dict[str, Any]
    inputs: Sequence[Value]
    place: Place
    has_effects: bool = False


class Graph:
    def __init__(self, log: NodeLog) -> None:
        self._log, self._plan = log, log.plan
        self._inputs = Inputs(log.plan)
        self._known: ById[Value] = ById()  # without the real array, which would never be freed
        self.given: set[int | None] = set()  # the nodes of the function's inputs, if it is at hand

    def known(self, array: Any) -> Value | None:
        found = self._known.get(array)
        return found and found._replace(real=array)

    def hold(self, value: Value) -> None:
        if is_array(value.real):
            self._known.set(value.real, value._replace(real=None))

    def read(self, real: Any, place: Place) -> Value:
        if found := self.known(real):
            return found
        if isinstance(real, np.ndarray | int | float | complex) and not np.ndim(real):
            return self._constant(real, place)
        exact, bits = self._finer(real)
        site, value = Site(place._replace(op=None), "given", bits=bits), Value(real, exact)
        value = value._replace(node=self._log.add_input(site, self.summary(value)))
        if self._plan.is_at_hand:
            self.given.add(value.node)
        self.hold(value)
        return value

    def _finer(self, real: Any) -> tuple[Any, int]:
        """Returns what `Inputs` gives as an input's exact value, if anything, and its `bits`."""
        array = on_host(real) if self._plan.is_at_hand else None
        if array is None or not holds_floats(array) or array.dtype.kind == "c":
            return None, 0
        array = np.array(array, order="C")  # a copy, since the run may donate it
        start = flat(array.reshape(-1)[:PROBED]).tolist()
        own = Input(array, array.size, jax.numpy.finfo(array.dtype), start, flat)
        finer = self._inputs.add(own)
        return finer and finer.elements().reshape(array.shape).copy(), self._inputs.bits(own)

    def _constant(self, real: Any, place: Place) -> Value:
        if not holds_floats(real):
            return Value(real)
        number, is_known = constants.original(real)
        if is_known:
            return Value(real, np.asarray(number))
        self._plan.has_escapes = True  # a steered run traces anew, and sees it being rounded
        site, noise = Site(place._replace(op=None), "given"), _unit(real)
        return Value(real, None, self._log.add(site, self.summary(Value(real)), noise=noise))

    def summary(self, value: Value) -> Summary | None:
        is_exact = self._plan.is_exact
        return summary_of(value.real, value.exact if is_exact else None, is_wide=is_exact)

    def node_of(self, value: Value, place: Place) -> int:
        """Returns a value's node, which a constant gets only now."""
        if value.node is not None:
            return value.node
        return self._log.add(Site(place, "given"), self.summary(value))

    def record(self, op: Op, reals: Sequence[Any]) -> list[Value]:
        """Records a primitive that has run, and given `reals`."""
        try:
            types = [core.typeof(each.real) for each in op.inputs]
            _, effects = op.primitive.abstract_eval(*types, **op.parameters)
            found = self._apply(op._replace(has_effects=_are_visible(effects)), reals)
        except Exception as error:  # such as an effect, which must not happen twice
            _note_if_ours(error, self._log)
            return self.record_opaque(op.inputs, op.place, reals)
        return [
            value if value.real is real else self._as_compiled(value, real, op.place)
            for value, real in zip(found, reals, strict=True)
        ]

    def record_opaque(
        self, inputs: Sequence[Value], place: Place, reals: Sequence[Any]
    ) -> list[Value]:
        return self._add(Site(place, "kernel"), inputs, (), list(map(Value, reals)), INEXACT)

    def _as_compiled(self, value: Value, real: Any, place: Place) -> Value:
        """The compiler may round otherwise than the interpreter, and its result counts."""
        compiled, interpreted = on_host(real), on_host(value.real)
        if compiled is None or np.array_equal(compiled, interpreted):
            return value._replace(real=real)
        wide = np.array(exact.widen(value.best))
        return self._add(Site(place, "copy"), [value], (), [Value(real, wide)])[0]

    def _apply(self, op: Op, reals: Sequence[Any] | None = None) -> list[Value]:
        name, parameters = op.primitive.name, op.parameters
        if name in _CALLS:
            jaxpr = parameters["jaxpr" if "jaxpr" in parameters else "call_jaxpr"]
            return self._call(jaxpr, op.inputs, op.place, reals)
        if name == "cond":
            index, *inputs = op.inputs
            return self._call(parameters["branches"][int(index.best)], inputs, op.place)
        if name == "while":
            return self._while(op)
        if name == "scan" and 0 < parameters["length"] <= _MOST_TURNS:
            return self._scan(op)
        return self._leaf(op, reals)

    def _call(
        self, jaxpr: Any, inputs: Sequence[Value], place: Place, reals: Sequence[Any] | None = None
    ) -> list[Value]:
        outputs = dict(zip(map(id, jaxpr.outvars), reals or (), strict=False))

        def apply(equation: Any, given: list[Value]) -> list[Value]:
            if not equation.outvars:  # it is there for its effect, which the run has had
                return []
            inner = place_of(equation.source_info, equation.primitive, place)
            # If it is the only one, the call's own results save compiling it again.
            known = [outputs[id(x)] for x in equation.outvars if id(x) in outputs]
            is_known = len(jaxpr.eqns) == 1 and len(known) == len(equation.outvars)
            op = Op(
                equation.primitive, equation.params, given, inner, _are_visible(equation.effects)
            )
            return self._apply(op, known if is_known else None)

        return exact.evaluate(jaxpr, inputs, lambda real: self.read(real, place), apply)

    def _while(self, op: Op) -> list[Value]:
        parameters, inputs = op.parameters, list(op.inputs)
        middle = parameters["cond_nconsts"]
        end = middle + parameters["body_nconsts"]
        for _ in range(_MOST_TURNS):
            given = [*inputs[:middle], *inputs[end:]]
            (goes_on,) = self._call(parameters["cond_jaxpr"], given, op.place)
            if np.ndim(goes_on.best):  # under `vmap`, each member stops at its own turn
                break
            if not goes_on.best:
                return inputs[end:]
            inputs[end:] = self._call(parameters["body_jaxpr"], inputs[middle:], op.place)
        return self._leaf(op._replace(inputs=inputs))

    def _scan(self, op: Op) -> list[Value]:
        parameters, place = op.parameters, op.place
        if "ft_in" in parameters:  # from JAX 0.11
            start, count, _ = (len(list(each)) for each in parameters["ft_in"].unpack())
        else:
            start, count = parameters["num_consts"], parameters["num_carry"]
        fixed, carry = op.inputs[:start], op.inputs[start : start + count]
        order = slice(None, None, -1 if parameters["reverse"] else 1)
        turns = []
        for turn in range(parameters["length"])[order]:
            rows = [self._row(each, turn, place) for each in op.inputs[start + count :]]
            outputs = self._call(parameters["jaxpr"], [*fixed, *carry, *rows], place)
            carry = outputs[:count]
            turns.append(outputs[count:])
        return [*carry, *(self._stacked(x, place) for x in zip(*turns[order], strict=True))]

    def _row(self, value: Value, index: int, place: Place) -> Value:
        real = jax.lax.dynamic_index_in_dim(value.real, index, keepdims=False)
        row = Value(real, None if value.exact is None else np.asarray(value.exact[index]))
        return self._add(Site(place, "view"), [value], (("index", index),), [row])[0]

    def _stacked(self, rows: Sequence[Value], place: Place) -> Value:
        real = jax.numpy.stack([each.real for each in rows])
        is_rounded = any(each.exact is not None for each in rows)
        wide = np.stack([exact.widen(each.best) for each in rows]) if is_rounded else None
        return self._add(Site(place, "view"), rows, (), [Value(real, wide)])[0]

    def _leaf(self, op: Op, reals: Sequence[Any] | None = None) -> list[Value]:
        primitive, parameters, inputs, place, has_effects = op
        if has_effects:
            raise NotImplementedError(f"{primitive.name} has effects")
        if reals is None:
            reals = exact.bind(primitive, parameters, [each.real for each in inputs])
        is_copy = primitive.name in _COPIES and all(
            holds_floats(x.real) == holds_floats(y) for x, y in zip(inputs, reals, strict=True)
        )
        if primitive.name in _COPIES and len(inputs) == 1 and inputs[0].node is None:
            if is_copy:
                return [inputs[0]._replace(real=reals[0])]
            if holds_floats(reals[0]):  # as for the 3 of `x / 3`
                return [Value(reals[0], np.asarray(inputs[0].real, np.float64))]
        wide, noise = self._exact(op, reals)
        if place in self._plan.skips:
            wide[0] = self._skipped(op, np.shape(reals[0]), wide[0])
        role: Role = "copy" if is_copy else "kernel" if primitive.name in exact.FOREIGN else "op"
        site = Site(place, role, bits=_working_bits(op, reals[0]))
        arguments = tuple((name, _shown(x)) for name, x in parameters.items() if _is_plain(x))
        return self._add(site, inputs, arguments, list(map(Value, reals, wide)), noise)

    def _exact(self, op: Op, reals: Sequence[Any]) -> tuple[list[Any], float]:
        """Returns the exact value of each output, and the noise that is left in them."""
        nothing = [None] * len(reals)
        is_rounded = any(x.exact is not None or holds_floats(x.real) for x in op.inputs)
        if not (is_rounded or any(map(holds_floats, reals))):
            return nothing, 0.0
        lost = nothing, INEXACT if is_rounded else 0.0  # random bits that become floats are exact
        if not self._plan.is_exact:
            return lost
        given = [each.real for each in op.inputs]
        try:
            unit = self._plan.narrowed or TIE * _is_choice(op, reals)
            inputs = [_narrowed(each.best, unit) for each in op.inputs]
            outputs = exact.in_float64(op.primitive, op.parameters, inputs, given)
            found = list(map(np.asarray, outputs))
        except Exception as error:
            _note_if_ours(error, self._log)
            return lost
        if [np.shape(each) for each in found] != [np.shape(each) for each in reals]:
            return lost
        pairs = zip(reals, found, strict=True)
        is_same = (not holds_floats(x) and np.array_equal(x, y) for x, y in pairs)
        return [None if same else x for same, x in zip(is_same, found, strict=True)], 0.0

    def _skipped(self, op: Op, shape: tuple[int, ...], computed: Any) -> Any:
        """Gives an input in place of the first output, if one has its shape."""
        alike = [x.best for x in op.inputs if holds_floats(x.real) and np.shape(x.real) == shape]
        return np.array(exact.widen(alike[self._plan.skips[op.place]])) if alike else computed

    def _add(
        self,
        site: Site,
        inputs: Sequence[Value],
        arguments: tuple[Argument, ...],
        outputs: Sequence[Value],
        noise: float = 0.0,
    ) -> list[Value]:
        named = [(f"operand {n}", x) for n, x in enumerate(inputs)]
        edges = [(x.node, 0) for x in inputs if x.node is not None]
        names = tuple(name for name, x in named if x.node is not None)
        numbers = ((name, np.asarray(x.best).item()) for name, x in named if x.node is None)
        arguments += tuple((name, _shown(number)) for name, number in numbers)
        found = []
        for number, output in enumerate(outputs):
            value, left = self._as_planned(output, noise)
            own = site._replace(output=number, names=names)
            node = self._log.add(own, self.summary(value), edges, arguments, left)
            found.append(value._replace(node=node))
        return found

    def _as_planned(self, value: Value, noise: float) -> tuple[Value, float]:
        """Alters the next node's exact value as an experiment asks."""
        plan, node = self._plan, self._log.count
        if node in plan.given and plan.given[node].size == np.size(value.real):
            given = np.asarray(plan.given[node]).reshape(np.shape(value.real))
            value, noise = value._replace(exact=given), 0.0
        if plan.nudges and noise and holds_floats(value.real):
            steps = np.random.default_rng(node).uniform(-1, 1, np.shape(value.real))
            value = value._replace(exact=exact.widen(value.best) * (1 + _unit(value.real) * steps))
        if node in plan.wanted:
            plan.values[node] = np.array(on_host(exact.widen(value.best)))
        return value, noise


def _note_if_ours(error: Exception, log: NodeLog) -> None:
    """A primitive may lack float64. If a module lacks a name, this version of JAX has changed."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        problems.note("compute JAX's exact values", error)
        log.hidden_by.add(UNFOLLOWED)


def _is_choice(op: Op, outputs: Sequence[Any]) -> bool:
    """Tells whether an op chooses by floats that are less precise than their exact values."""
    chooses = op.primitive.name in _STEPS or not any(map(holds_floats, outputs))
    return chooses and not any(is_array(x.real) and x.real.dtype == np.float64 for x in op.inputs)


def _narrowed(array: Any, unit: float) -> Any:
    if not (unit and holds_floats(array)):
        return array
    with np.errstate(all="ignore"):
        return rounded(exact.widen(array), unit, np)


def _are_visible(effects: Any) -> bool:
    return any(not isinstance(each, core.NamedAxisEffect) for each in effects)


def _unit(array: Any) -> float:
    return 2.0 ** -significand_bits(array.dtype.name)


def _is_plain(value: Any) -> bool:
    """Tells whether a parameter says what is computed, and not in which dtype or where."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | np.integer)


def _shown(value: Any) -> float | int | str:
    return value if type(value) in (bool, int, float) else str(value)


def _working_bits(op: Op, output: Any) -> int:
    is_product = op.primitive.name in ("dot_general", "conv_general_dilated")
    if not is_product or output.dtype != np.float32 or jax.default_backend() == "cpu":
        return 0
    return 0 if "HIGHEST" in str(op.parameters["precision"]) else _TF32
